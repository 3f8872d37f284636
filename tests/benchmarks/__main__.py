"""`python -m tests.benchmarks [NAME]...` prints the table in docs/performance.md."""

import importlib
import platform
import re
import sys
from pathlib import Path

import psutil
import torch

from baton_services.device import cpu_has_bfloat16

NAMES = ["denoise", "serving", "transfer", "handoff", "loading", "text", "scheduling", "prefix", "memory"]
NAMES += ["step_caches", "skipping", "batching", "editing", "adapters"]


def hardware():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    memory = psutil.virtual_memory().total / 2**30
    cpu = f"{named[1] if named else platform.machine()}, {psutil.cpu_count()} cores, {memory:.0f} GiB"
    instructions = (
        f"{torch.backends.cpu.get_cpu_capability()}, {'with' if cpu_has_bfloat16() else 'no'} bf16 instructions"
    )
    return f"{cpu}; {instructions}; torch {torch.__version__}, {torch.get_num_threads()} threads"


print(hardware(), "", "| Measure | Ratio | Target | Met | From |", "|---|---|---|---|---|", sep="\n", flush=True)
for name in sys.argv[1:] or NAMES:
    for row in importlib.import_module(f"tests.benchmarks.{name}").measure():
        print(row, flush=True)
