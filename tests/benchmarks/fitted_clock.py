"""How much of the fitted solver's gain in passes shows on the clock, on the served mid-size model."""

import statistics
import time

from baton import Client
from baton_services.models import flow
from tests.benchmarks.common import MID_SIZE_PICTURE, Row, mid_size_folder
from tests.support.processes import running
from tests.support.solvers import euler_as_fitted

STEPS, ROUNDS = 50, 3
SHIFT = 3
VISITS = [0, 12, 20, 27, 33, 38, 43, 47]


def measure():
    """Random weights have nothing to fit, and any weights cost the same. So these are Euler's, with all their terms."""
    config = euler_as_fitted(flow.schedule(STEPS, SHIFT), VISITS, directions=2)
    request = {"size": MID_SIZE_PICTURE, "guidance": 5, "steps": STEPS, "shift": SHIFT, "seed": 0}
    with running("serve", mid_size_folder(), "--dtype", "float32", "--device", "cpu") as served:
        client = Client(served.address)

        def seconds(passes, **change):
            started = time.perf_counter()
            assert client.generate("a red teapot", **request | change).steps.computed == passes
            return time.perf_counter() - started

        seconds(1, steps=1)
        pairs = [(seconds(STEPS), seconds(len(VISITS), solver="fitted", solver_config=config)) for _ in range(ROUNDS)]
    gain, in_passes = statistics.median(full / fitted for full, fitted in pairs), STEPS / len(VISITS)
    detail = f"{gain:.2f} against {in_passes:.2f} times"
    yield Row("Wall-clock gain / gain in passes, 8 fitted passes for 50 steps", gain / in_passes, detail, at_least=0.9)
