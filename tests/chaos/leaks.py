"""What each process holds after many requests, a third of them cancelled, against what it held after a warm-up."""

import asyncio
import random
import time
from contextlib import aclosing, suppress

from baton import AsyncClient, Client
from baton.cli.sample_prompts import prompt_for
from tests.chaos import Finding
from tests.support.processes import running, wait_for

WARM_UP, REQUESTS, AT_ONCE = 1000, 5000, 16
MEMORY_GROWTH, SPARE_THREADS = 1.05, 2  # pools of threads grow on demand, up to a fixed size


async def traffic(address, seeds):
    waiting, usual_s = iter(seeds), 0.5

    async def request(seed):
        options = {"mode": "direct" if seed % 4 else "recaption", "steps": 2, "previews": seed % 2, "seed": seed}
        async with aclosing(client.stream(prompt_for(seed), guidance=1, **options)) as events:
            async for _ in events:
                pass

    async def caller():
        nonlocal usual_s
        for seed in waiting:
            started = time.monotonic()
            if seed % 3:
                await request(seed)
                usual_s += (time.monotonic() - started - usual_s) / 50
            else:
                with suppress(TimeoutError):
                    await asyncio.wait_for(request(seed), random.Random(seed).uniform(0, usual_s))

    async with AsyncClient(address) as client:
        await asyncio.gather(*(caller() for _ in range(AT_ONCE)))


def levels(served, seeds):
    asyncio.run(traffic(served.address, seeds))
    with Client(served.address) as client:
        wait_for(lambda: not any(replica.running + replica.waiting for replica in client.models()[0].replicas), 30)
    time.sleep(2)
    processes = {name: served.child(name) for name in ("gateway", "worker ar", "worker dit")}
    return {name: (p.memory_info().rss >> 20, p.num_threads(), p.num_fds()) for name, p in processes.items()}


def measure():
    with running("serve", "--dtype=float32", "--device=cpu", "--cache-size=4MiB") as served:  # full after the warm-up
        before, after = levels(served, range(WARM_UP)), levels(served, range(WARM_UP, WARM_UP + REQUESTS))
        ends = [record["code"] for record in served.records("request ended") if record["service"] == "gateway"]
    yield Finding(
        f"{REQUESTS:,} requests after {WARM_UP:,}", f"{ends[-REQUESTS:].count('CANCELLED')} cancelled in flight"
    )
    for name, (memory, threads, files) in after.items():
        figure = ", ".join(f"{old} → {new}" for old, new in zip(before[name], after[name], strict=True))
        most_memory, most_threads, most_files = before[name]
        met = memory <= MEMORY_GROWTH * most_memory and threads <= most_threads + SPARE_THREADS and files <= most_files
        yield Finding(f"`{name}`: MiB, threads, descriptors", figure, "At most +5%, +2, +0", met)
