"""One key floods a stage, while another sends small requests of the same picture size."""

import asyncio
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from baton import AsyncClient, BatonError, Client
from baton.cli.sample_prompts import prompt_for
from tests.benchmarks.common import serve_miniature
from tests.chaos import Finding
from tests.support.processes import wait_for

KEYS = {"other": {"key": "other"}, "limited": {"key": "limited", "max_requests": 2}, "flood": {"key": "flood"}}
PICTURE = {"mode": "direct", "size": "64x64"}
FLOODS = {  # the key, its requests at once, and their options
    "2 requests of `n=8` in a loop, at priority 1000": ("limited", 2, {"n": 8, "priority": 1000}),
    "one request of `n=8, steps=1000`": ("flood", 1, {"n": 8, "steps": 1000}),
    "264 requests in a loop": ("flood", 264, {}),
}
ROUNDS, TARGET = 25, 3


def send_for_ever(address, key, at_once, options):
    async def loop(client, seed):
        while True:
            with suppress(BatonError):
                await client.generate(prompt_for(seed), seed=seed, **PICTURE, **options)

    async def main():
        async with AsyncClient(address, api_key=key) as client:
            await asyncio.gather(*(loop(client, seed) for seed in range(at_once)))

    asyncio.run(main())


@contextmanager
def flooding(client, address, key, at_once, options):
    """The flood has a process of its own, so that it does not slow the other key's client."""

    def loads():
        return [replica.running + replica.waiting for replica in client.models()[0].replicas]

    process = multiprocessing.get_context("spawn").Process(target=send_for_ever, args=(address, key, at_once, options))
    process.start()
    try:
        wait_for(lambda: loads()[-1] >= 0.95 * at_once, 60)
        yield
    finally:
        process.kill()
        process.join()
    wait_for(lambda: not any(loads()), 60)


def small_requests(client):
    seconds, pauses = [], random.Random(0)
    for seed in range(ROUNDS):
        time.sleep(pauses.uniform(0.05, 0.15))  # so that they arrive at any point of the flood's passes
        started = time.perf_counter()
        client.generate(prompt_for(seed), steps=2, seed=seed, timeout=60, **PICTURE)
        seconds.append(time.perf_counter() - started)
    return seconds


def measure():
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "keys.yaml").write_text(json.dumps({"version": 1, "keys": KEYS}))
        with serve_miniature(f"--api-keys={path}") as served, Client(served.address, api_key="other") as client:
            alone = statistics.median(small_requests(client))
            for name, flood in FLOODS.items():
                with flooding(client, served.address, *flood):
                    seconds = small_requests(client)
                usual = statistics.median(seconds)
                figure = f"{usual / alone:.1f} times: {usual * 1e3:.0f} ms against {alone * 1e3:.0f} alone"
                figure += f"; the slowest {max(seconds) * 1e3:.0f} ms"
                yield Finding(
                    f"Another key's small request, beside {name}", figure, f"≤ {TARGET}", usual <= TARGET * alone
                )
