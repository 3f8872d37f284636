"""Programs that some tests need. `.ci/run` installs them all."""

import os
import shutil
import sysconfig
from pathlib import Path

import pytest

from tests.support.cases import ROOT


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip)(f"{what} is not installed")
    return found


def tool(name):
    path = os.pathsep.join([str(ROOT / "build/tools/bin"), os.environ["PATH"], "/usr/sbin"])
    return require(shutil.which(name, path=path), name)


class Names:
    """A hosts file that stands in for DNS in the processes that get `env`."""

    def __init__(self, folder):
        library = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "", "libnss_wrapper.so")
        require(library.exists(), "libnss-wrapper")
        self._file, self._changes = folder / "hosts", 0
        self.env = {"LD_PRELOAD": str(library), "NSS_WRAPPER_HOSTS": str(self._file)}

    def set(self, **hosts):
        self._changes += 1
        new = self._file.with_suffix(".new")
        new.write_text("".join(f"{ip} {name}\n" for name, ips in hosts.items() for ip in ips))
        os.utime(new, (self._changes, self._changes))  # the library compares whole seconds
        new.replace(self._file)
