"""One gateway in front of stand-in workers that only sleep."""

import time
from contextlib import ExitStack

import psutil

from baton import Client
from tests.benchmarks.common import concurrently
from tests.chaos import Finding
from tests.support.processes import running, wait_for_replicas
from tests.support.stand_in import TEXT, stand_in


def rates(kinds, replicas, requests, at_once, tokens=1, **behaviour):
    """Requests for each second on the clock, and for each second of the gateway's own processor time."""
    with ExitStack() as stack:
        hosts = {kind: stack.enter_context(stand_in(kind, replicas, **behaviour)) for kind in kinds}
        workers = [f"--worker={kind}={address}" for kind, host in hosts.items() for address in host.addresses]
        gateway = stack.enter_context(running("gateway", *(() if "dit" in kinds else TEXT), *workers))
        wait_for_replicas(stack.enter_context(Client(gateway.address)), len(workers))
        batch = [{"prompt": "a cat", "max_tokens": tokens}] * requests
        concurrently(gateway.address, batch[:replicas], replicas)
        process = psutil.Process(gateway.process.pid)
        started, used = time.perf_counter(), sum(process.cpu_times()[:2])
        concurrently(gateway.address, batch, at_once)
        return requests / (time.perf_counter() - started), requests / (sum(process.cpu_times()[:2]) - used)


def measure():
    counts = (1, 2, 4, 8, 16)
    served = [rates(("ar", "dit"), count, 40 * count, 4 * count, slots=1, sleep=0.25)[0] for count in counts]
    worst = min(rate / served[0] / count for count, rate in zip(counts[1:], served[1:], strict=True))
    figure = f"{', '.join(f'{rate:.1f}' for rate in served)}: at least {worst:.0%} of linear"
    yield Finding("Requests a second at 1, 2, 4, 8 and 16 replicas a stage", figure, "≥ 90%", worst >= 0.9)
    for unit, tokens, requests in (("Requests", 1, 5000), ("Streamed tokens", 500, 128)):
        clock, core = (tokens * rate for rate in rates(("ar",), 2, requests, 64, tokens, sleep=0))
        yield Finding(
            f"{unit} a second through one gateway", f"{clock:,.0f}; {core:,.0f} for each second of its CPU time"
        )
