"""`python -m tests.benchmarks [NAME]...` prints the table in docs/performance.md."""

import importlib
import sys

from tests.benchmarks.common import hardware

NAMES = ["denoise", "serving", "transfer", "handoff", "loading", "text", "scheduling", "prefix", "memory"]
NAMES += ["step_caches", "skipping", "batching", "editing", "adapters", "ranks", "int8", "pipelines"]


print(hardware(), "", "| Measure | Ratio | Target | Met | From |", "|---|---|---|---|---|", sep="\n", flush=True)
for name in sys.argv[1:] or NAMES:
    for row in importlib.import_module(f"tests.benchmarks.{name}").measure():
        print(row, flush=True)
