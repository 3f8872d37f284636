"""Two simulated CUDA devices: the CPU's arithmetic under CUDA's rules.

A tensor is on `cuda:N` when its storage carries that mark (`placement`). Each torch call passes the marks on, and
raises where CUDA would (`operations`). A copy to the host that does not block holds garbage until its event is awaited
(`streams`), and so does an upload of bytes on a side stream. CUDA graphs are recorded and replayed (`graphs`). NCCL's
calls run over gloo (`patches`). It counts the bytes of tensors. It cannot show kernels, most races, or speed.

It changes torch for good, so it belongs in processes of its own: start them with `environment()`.
"""

import os
import sys
from pathlib import Path


def environment():
    """A Python process that has these variables gets the devices as it starts, and so do its children."""
    here = Path(__file__).parent
    paths = [str(here / "startup"), str(here.parents[2]), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "DEVICE": "cuda"}


def is_installed():
    return f"{__name__}.patches" in sys.modules
