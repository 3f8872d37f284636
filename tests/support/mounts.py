"""A folder that changes as a mounted ConfigMap or Secret does."""

import os
import shutil
import tempfile
from pathlib import Path


class Mount:
    """Each file is a link through `..data`, which is a link to a folder with one version of them all."""

    def __init__(self, folder, files):
        self.folder, self._version = folder, None
        folder.mkdir(exist_ok=True)
        self.swap(files)

    def swap(self, files):
        version = Path(tempfile.mkdtemp(prefix="..", dir=self.folder))
        for name, content in files.items():
            (version / name).write_bytes(content.encode() if isinstance(content, str) else content)
        (self.folder / "..data_tmp").symlink_to(version.name)
        os.rename(self.folder / "..data_tmp", self.folder / "..data")
        for name in files:
            if not (self.folder / name).is_symlink():
                (self.folder / name).symlink_to(f"..data/{name}")
        if self._version:
            shutil.rmtree(self._version)
        self._version = version
