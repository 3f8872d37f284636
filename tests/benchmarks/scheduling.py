"""The share of an AR step that is not the model's, and what a large cache costs."""

import os
import tempfile
import time
from pathlib import Path

import torch

from baton_services.kv.disk_cache import DiskCache
from baton_services.kv.ram_cache import RamCache
from baton_services.kv.row import BLOCK_SIZE, NO_LORAS
from baton_services.kv.store import KvStore, block_bytes
from baton_services.stages.ar.job import ArJob
from baton_services.stages.ar.scheduler import Scheduler
from baton_services.stages.ar.sessions import DEFAULT_SECONDS, SessionStore
from tests.benchmarks.common import Row, median_seconds, words
from tests.support.cases import CHECKPOINT
from tests.support.causal_lms import SMOL
from tests.support.in_process import InProcess

STREAMS = 64
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"top_k": 50, "repetition_penalty": 1.1},
    {"min_p": 0.05},
]
FEW, MANY = 500, 50_000


def overhead():
    stack = InProcess(SMOL)
    model, store = stack.ar, KvStore(stack.ar, 1024, RamCache(stack.ar, 2 << 30))
    works = [
        stack.work(f"Write a long story: {words(8, seed)}", seed=seed, **SAMPLINGS[seed % len(SAMPLINGS)])
        for seed in range(STREAMS)
    ]
    for work in works:
        del work.ar.script[0].sample.stop_ids[:]  # so that all go on
    sessions = SessionStore(store, DEFAULT_SECONDS)
    jobs = [ArJob(work.ar, model, store, 0, NO_LORAS, sessions) for work in works]
    scheduler = Scheduler(model, store, STREAMS, sessions)
    while not all(job.outbox for job in jobs):
        scheduler.step(jobs, [])
    read, in_model = model.forward, []

    def timed(*arguments):
        started = time.perf_counter()
        logits = read(*arguments)
        in_model.append(time.perf_counter() - started)
        return logits

    model.forward, started = timed, time.perf_counter()
    for _ in range(2 * BLOCK_SIZE):
        assert len(scheduler.step(jobs, [])) == STREAMS
    step_s = (time.perf_counter() - started) / len(in_model)
    rest_s = step_s - sum(in_model) / len(in_model)
    detail = f"{rest_s * 1e3:.1f} ms of {step_s * 1e3:.0f} ms"
    return Row(f"Scheduling and sampling / a step of {STREAMS} requests", rest_s / step_s, detail, at_most=0.1)


def growth(kind, folder):
    """On the tiny reference model, whose own time would hide no lookup. Both caches are full, so they evict."""
    stack, stores = InProcess(CHECKPOINT, "hunyuan_image3_ar"), []
    for entries in (FEW, MANY):
        size = entries * (block_bytes(stack.ar) + 5000)
        cache = RamCache(stack.ar, size) if kind == "RAM" else DiskCache(stack.ar, size, folder / str(entries), "")
        stores.append(KvStore(stack.ar, 64, cache))
        for number in range(cache.capacity):
            cache.put(os.urandom(32), torch.zeros_like(stores[-1].state[:, :, :BLOCK_SIZE]))
            if kind == "disk" and number % 200 == 0:
                cache.close()  # lets the writer catch up

    def request(store):
        work = stack.work(os.urandom(64).hex(), max_tokens=32, temperature=0)
        del work.ar.script[0].sample.stop_ids[:]
        stack.write(work, store)

    few_s, many_s = median_seconds(*(lambda store=store: request(store) for store in stores), rounds=40)
    detail = f"{many_s * 1e3:.1f} ms against {few_s * 1e3:.1f} ms"
    return Row(f"A request with {MANY:,} blocks cached / with {FEW}, {kind}", many_s / few_s, detail, at_most=1.1)


@torch.inference_mode()
def measure():
    yield overhead()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as a worker gives so small a model
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield from (growth(kind, Path(folder)) for kind in ("RAM", "disk"))
    torch.set_num_threads(threads)
