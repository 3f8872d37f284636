"""`python -m tests.benchmarks [NAME]...` prints the table in docs/performance.md."""

import importlib
import os
import sys
import traceback
from contextlib import suppress

from baton.errors import BatonError
from baton_services.weights import bnb
from tests.benchmarks.common import hardware

NAMES = ["loading", "memory", "step_caches", "solvers", "decode_counts", "expert_traffic"]  # these time nothing
NAMES += ["small_cards", "formats", "stored_8_bits"]  # nor do these
NAMES += ["denoise", "serving", "http", "transfer", "handoff", "text", "scheduling", "prefix", "skipping", "batching"]
NAMES += ["fitted_clock", "speculation", "editing", "adapters", "adapter_folder", "ranks", "int8"]
NAMES += ["pipelines", "compiled", "stock", "stock_pipelines", "by_hand"]
NAMES += ["resuming", "jobs", "video", "release"]

with suppress(BatonError):  # diffusers' own import of bitsandbytes would ask the hub for a kernel
    bnb.functional()
os.environ["CACHE_DIT_LOG_LEVEL"] = "error"  # its log would go into the table
os.environ["BATON_JOBS"] = "none"  # or the gateways would write to the user's own database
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
