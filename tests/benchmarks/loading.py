"""Each rank's peak memory while it loads the mid-size model, against the weights that it keeps."""

import subprocess
import sys

import torch

from baton.config.checkpoint import Checkpoint
from baton_services.models import hunyuan_image3
from baton_services.parallel.ranks import Ranks
from baton_services.weights.build import BuildConfig
from tests.benchmarks.common import Row, mid_size_folder, peak_memory
from tests.support.processes import running

KINDS = [("ar", "float32", 1, False), ("ar", "bfloat16", 1, False), ("dit", "float32", 1, False)]
KINDS += [("dit", "bfloat16", 1, False), ("dit", "bfloat16", 4, False), ("dit", "float32", 1, True)]


def after_imports(int8):
    modules = ["baton_services.runtime.worker"] + (["baton_services.backends.int8"] if int8 else [])
    program = f"import baton.cli.main, {', '.join(modules)}; print(); input()"
    with subprocess.Popen([sys.executable, "-uc", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as bare:
        bare.stdout.readline()
        peak = peak_memory(bare.pid)
        bare.communicate(b"\n")
    return peak


def measure():
    folder, imports = mid_size_folder(), {int8: after_imports(int8) for int8 in (False, True)}
    for kind, dtype, size, int8 in KINDS:
        flags = ["--dtype", dtype, "--device=cpu", f"--tensor-parallel={size}", *["--quantize=int8"] * int8]
        with running("worker", kind, folder, *flags) as worker:
            worker.wait_for_record("model loaded")
            peaks = [peak_memory(process.pid) - imports[int8] for process in (worker.process, *worker.children()[:1])]
        for rank, peak in enumerate(peaks):
            build = BuildConfig(
                kind,
                False,
                torch.device("cpu"),
                getattr(torch, dtype),
                "int8" if int8 else None,
                ranks=Ranks(rank, size),
            )
            kept = hunyuan_image3.estimate(Checkpoint(str(folder)), build).weight_bytes
            name = f"{kind} in {'int8' if int8 else dtype}" + f", rank {rank} of {size}" * (size > 1)
            detail = f"{peak / 2**20:.0f} MiB above the imports for {kept / 2**20:.0f} MiB"
            yield Row(f"Peak memory while loading / weights, {name}", peak / kept, detail, at_most=1.3)
