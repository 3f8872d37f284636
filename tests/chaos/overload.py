"""Ten times the queue's capacity at once, with another client asking every process for its health."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from baton import AsyncClient, BatonError, Client
from baton.cli.sample_prompts import prompt_for
from tests.benchmarks.common import serve_miniature
from tests.chaos import Finding
from tests.support.processes import serving

LAST_REFUSAL_S = 3.6


async def burst(address, count):
    async def one(seed):
        started = time.monotonic()
        try:
            await client.generate(prompt_for(seed), mode="direct", size="64x64", steps=10, seed=seed, timeout=600)
        except BatonError as error:
            hinted = error.code == grpc.StatusCode.RESOURCE_EXHAUSTED and error.retry_after
            return "refusal" if hinted else error.code.name, time.monotonic() - started
        return "result", time.monotonic() - started

    async with AsyncClient(address) as client:
        return await asyncio.gather(*map(one, range(count)))


def probe(addresses, stop):
    answers = []
    while not stop.wait(0.2):
        for address in addresses:
            started = time.monotonic()
            answers.append((serving(address), time.monotonic() - started))
    return answers


def measure():
    with serve_miniature() as served, Client(served.address) as client, ThreadPoolExecutor(1) as thread:
        replicas, stop = client.models()[0].replicas, threading.Event()
        probing = thread.submit(probe, [served.address, *(replica.address for replica in replicas)], stop)
        try:
            outcomes = asyncio.run(burst(served.address, 10 * replicas[-1].capacity))
        finally:
            stop.set()
        healthy, seconds = zip(*probing.result(), strict=True)
    kinds = [kind for kind, _ in outcomes]
    others = [kind for kind in kinds if kind not in ("result", "refusal")]
    slowest = max(seconds for kind, seconds in outcomes if kind == "refusal")
    figure = f"{kinds.count('result')} results; {kinds.count('refusal')} refusals"
    figure += f"; {len(others)} others {set(others)}" if others else ""
    yield Finding(f"{len(kinds):,} calls at once", figure, "No other outcome", not others)
    yield Finding("The last refusal", f"{slowest:.1f} s", f"≤ {LAST_REFUSAL_S} s", slowest <= LAST_REFUSAL_S)
    figure = f"{sum(healthy)} of {len(healthy)} served, the slowest in {max(seconds):.1f} s"
    yield Finding("Health checks meanwhile", figure, "All, within the probes' 5 s", all(healthy) and max(seconds) < 5)
