"""Reads deploy/Dockerfile."""

import re
import shlex
from pathlib import PurePosixPath

from tests.support.cases import ROOT


def instructions(name):
    return re.findall(rf"^{name} (.*)", (ROOT / "deploy/Dockerfile").read_text(), re.MULTILINE)


def compiler_folders():
    """Where Triton, Inductor and CUDA's driver keep the code that they build."""
    env = dict(pair.split("=") for line in instructions("ENV") for pair in shlex.split(line))
    return [PurePosixPath(env[name]) for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")]
