"""`python -m tests.chaos [NAME]...` prints the table in docs/performance.md, and fails when a target is missed."""

import importlib
import os
import sys

from tests.benchmarks.common import hardware

sys.modules["bitsandbytes"] = None  # or diffusers would import it, and it would ask the hub for a kernel
os.environ["BATON_JOBS"] = "none"  # or the gateways would write to the user's own database
print(hardware(), "", "| Measure | Figure | Target | Met |", "|---|---|---|---|", sep="\n", flush=True)
missed = False
for name in sys.argv[1:] or ["faults", "jobs", "changes", "overload", "floods", "connections", "leaks", "scaling"]:
    for finding in importlib.import_module(f"tests.chaos.{name}").measure():
        print(finding, flush=True)
        missed |= finding.met is False
sys.exit(missed)
