"""A worker's peak memory while it loads the mid-size model, against the weights that it keeps."""

import subprocess
import sys

import torch

from baton.checkpoint import Checkpoint
from baton_services.models import load_model
from tests.benchmarks.common import Row, mid_size_folder, peak_memory
from tests.support.processes import running

BARE_IMPORTS = "import baton.cli.main, baton_services.worker; print(flush=True); input()"


def measure():
    folder = mid_size_folder()
    with subprocess.Popen([sys.executable, "-c", BARE_IMPORTS], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as bare:
        bare.stdout.readline()
        imports = peak_memory(bare.pid)
        bare.communicate(b"\n")
    for kind in ("ar", "dit"):
        for dtype in ("float32", "bfloat16"):
            with running("worker", kind, folder, "--dtype", dtype, "--device", "cpu") as worker:
                worker.wait_for_record("model loaded")
                peak = peak_memory(worker.process.pid) - imports
            model = load_model(Checkpoint(str(folder)), kind, False, torch.device("meta"), getattr(torch, dtype)).model
            kept = sum(weight.nbytes for weight in model.parameters())
            detail = f"{peak / 2**20:.0f} MiB above the imports for {kept / 2**20:.0f} MiB"
            yield Row(f"Peak memory while loading / weights, {kind} in {dtype}", peak / kept, detail, at_most=1.3)
