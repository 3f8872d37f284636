"""An AR worker's peak memory over 2,000 requests, against what its settings allow."""

import random

import psutil

from baton.config.settings import CacheSettings
from tests.benchmarks.common import Row, concurrently, peak_memory, serve_smol, words

REQUESTS = 2000
WEIGHTS = 134_515_008 * 4
KV_SIZE, CACHE_SIZE = 2 << 30, CacheSettings().cache_size


def measure():
    choose = random.Random(0)
    systems = [words(choose.randint(50, 600), seed) for seed in range(8)]
    requests = [
        {
            "prompt": words(choose.randint(2, 20), seed),
            "system": choose.choice(systems),
            "max_tokens": choose.randint(1, 4),
        }
        for seed in range(REQUESTS)
    ]
    # Together these outgrow the KV store and the cache, and the first is still running when the last starts.
    filling = [{"prompt": words(1900, seed), "max_tokens": 200, "temperature": 100} for seed in range(25)]
    with serve_smol("--kv-size", KV_SIZE) as served:
        address, resident = served.address, []
        worker = psutil.Process(served.child("worker ar").pid)
        at_rest = worker.memory_info().rss
        concurrently(address, filling, len(filling))
        for start in range(0, REQUESTS, 500):
            concurrently(address, requests[start : start + 500], 64)
            resident.append(f"{worker.memory_info().rss >> 20}")
        peak = peak_memory(worker.pid)
    allowed = WEIGHTS + KV_SIZE + CACHE_SIZE
    detail = (
        f"{peak >> 20} against {allowed >> 20} MiB; {at_rest >> 20} at rest, and {', '.join(resident)} after each 500"
    )
    yield Row("Peak memory over 2,000 requests / weights + KV budget + cache", peak / allowed, detail, at_most=1.1)
