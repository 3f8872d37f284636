"""`python -m tests.benchmarks [NAME]...` prints the table in docs/performance.md."""

import importlib
import os
import sys
import traceback

from tests.benchmarks.common import hardware

NAMES = ["loading", "memory", "step_caches", "decode_counts", "expert_traffic"]  # these time nothing
NAMES += ["denoise", "serving", "http", "transfer", "handoff", "text", "scheduling", "prefix", "skipping", "batching"]
NAMES += ["editing", "adapters", "ranks", "int8", "pipelines", "compiled", "stock", "stock_pipelines", "by_hand"]

os.environ["CACHE_DIT_LOG_LEVEL"] = "error"  # its log would go into the table
print(hardware(), "", "| Measure | Ratio | Target | Met | From |", "|---|---|---|---|---|", sep="\n", flush=True)
failed = []
for name in sys.argv[1:] or NAMES:
    try:
        for row in importlib.import_module(f"tests.benchmarks.{name}").measure():
            print(row, flush=True)
    except Exception:  # the other parts' hour is not lost
        traceback.print_exc()
        failed.append(name)
sys.exit(f"these parts failed: {', '.join(failed)}" if failed else 0)
