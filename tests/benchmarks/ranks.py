"""A mid-size denoise step on two gloo ranks against one, with a thread for each rank."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from baton import Client, Progress
from tests.benchmarks.common import MID_SIZE_PICTURE, Row, mid_size_folder
from tests.support.processes import running

ROUNDS, STEPS = 3, 4


def step_seconds(client, replica=0):
    options = {"size": MID_SIZE_PICTURE, "steps": STEPS, "guidance": 5, "seed": 0, "data_parallel_rank": replica}
    events = client.stream("a red teapot in a forest", **options)
    ends = [time.perf_counter() for event in events if isinstance(event, Progress)]
    return [end - start for start, end in pairwise(ends)]


def measure():
    command = ["serve", mid_size_folder(), "--pipeline=hunyuan_image3_dit", "--device=cpu", "--dtype=float32"]
    with (
        running(*command, "--threads=1", "--replicas=dit=2") as one,
        running(*command, "--threads=1", "--tensor-parallel=2") as two,
        Client(one.address) as lone,
        Client(two.address) as pair,
        ThreadPoolExecutor(2) as pool,
    ):
        rounds = [
            (step_seconds(lone), step_seconds(pair), [*map(max, *pool.map(step_seconds, [lone] * 2, (0, 1)))])
            for _ in range(ROUNDS)
        ]
    series = [[step for steps in own for step in steps] for own in zip(*rounds, strict=True)]
    (alone, together, beside), (best_alone, best_together, _) = map(statistics.median, series), map(min, series)
    yield Row("Denoise step, one rank / two", alone / together, f"{alone:.2f} s against {together:.2f} s", at_least=1.5)
    detail = f"{best_alone:.2f} s against {best_together:.2f} s"
    yield Row("The same, from the fastest step of each", best_alone / best_together, detail)
    yield Row("The same, if two ranks had nothing to share or wait for", 2 * alone / beside, f"{beside:.2f} s")
