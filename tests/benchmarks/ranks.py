"""A mid-size denoise step on two gloo ranks against one, with a thread for each rank."""

import statistics
import time

from baton import Client, Progress
from tests.benchmarks.common import MID_SIZE_PICTURE, Row, mid_size_folder
from tests.support.processes import running

ROUNDS, STEPS = 3, 3


def step_seconds(client):
    events = client.stream("a red teapot in a forest", size=MID_SIZE_PICTURE, steps=STEPS, guidance=5, seed=0)
    first, *_, last = (time.perf_counter() for event in events if isinstance(event, Progress))
    return (last - first) / (STEPS - 1)


def measure():
    command = ["serve", mid_size_folder(), "--pipeline=hunyuan_image3_dit", "--device=cpu", "--dtype=float32"]
    with (
        running(*command, "--threads=1") as one,
        running(*command, "--threads=1", "--tensor-parallel=2") as two,
        Client(one.address) as lone,
        Client(two.address) as pair,
    ):
        rounds = [(step_seconds(lone), step_seconds(pair)) for _ in range(ROUNDS)]
    alone, together = map(statistics.median, zip(*rounds, strict=True))
    yield Row("Denoise step, one rank / two", alone / together, f"{alone:.2f} s against {together:.2f} s", at_least=1.5)
