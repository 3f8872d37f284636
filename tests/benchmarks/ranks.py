"""A mid-size denoise step on two gloo ranks against one, with a thread for each rank."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise

from baton import Client, Progress
from tests.benchmarks.common import MID_SIZE_PICTURE, Row, mid_size_folder
from tests.support.processes import running

ROUNDS, STEPS = 3, 4
TARGETS = {"tensor": 1.5, "guidance": 1.7, "sequence": 1.5}


def step_seconds(client, replica=0):
    options = {"size": MID_SIZE_PICTURE, "steps": STEPS, "guidance": 5, "seed": 0, "data_parallel_rank": replica}
    events = client.stream("a red teapot in a forest", **options)
    ends = [time.perf_counter() for event in events if isinstance(event, Progress)]
    return [end - start for start, end in pairwise(ends)]


def measure():
    command = ["serve", mid_size_folder(), "--pipeline=hunyuan_image3_dit", "--device=cpu", "--dtype=float32"]
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:

        def serve(flag):
            return stack.enter_context(Client(stack.enter_context(running(*command, "--threads=1", flag)).address))

        lone, pairs = serve("--replicas=dit=2"), [serve(f"--{axis}-parallel=2") for axis in TARGETS]
        rounds = [
            (step_seconds(lone), [*map(max, *pool.map(step_seconds, [lone] * 2, (0, 1)))], *map(step_seconds, pairs))
            for _ in range(ROUNDS)
        ]
    series = [[step for steps in own for step in steps] for own in zip(*rounds, strict=True)]
    alone, beside, *together = map(statistics.median, series)
    for (axis, target), seconds, steps in zip(TARGETS.items(), together, series[2:], strict=True):
        detail = f"{alone:.2f} s against {seconds:.2f} s; {min(series[0]) / min(steps):.2f} from the fastest steps"
        yield Row(f"Denoise step, one rank / two {axis} ranks", alone / seconds, detail, at_least=target)
    yield Row("The same, if two ranks had nothing to share or wait for", 2 * alone / beside, f"{beside:.2f} s")
