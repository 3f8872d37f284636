import asyncio
import tempfile
import threading
import time
from contextlib import contextmanager

import torch
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from baton_services.runtime.device import CPU, CoreShare
from baton_services.runtime.engine import OUTBOX_EVENTS, Engine, Job, run_bisecting
from baton_services.runtime.fair_queue import HEAD_START_S
from tests.support.cases import raises
from tests.support.processes import wait_for


class Counting(Job):
    def __init__(self, limit, priority=0):
        super().__init__(priority)
        self.limit = limit
        self.releases = 0

    def release(self):
        self.releases += 1


def count(jobs):
    for job in jobs:
        job.outbox.append(job.steps_run)
        job.steps_run += 1
        if job.steps_run == job.limit:
            job.finish()


@contextmanager
def started(step, max_batch):
    def batch(ready, stalled):
        step(ready[:max_batch])
        return dict.fromkeys(ready[:max_batch], 1)

    engine = Engine(batch, CoreShare(1, None, 0, followers=0), CPU)
    thread = threading.Thread(target=engine.run)
    thread.start()
    try:
        yield engine
    finally:
        engine.stop()
        thread.join()


async def read(engine, job, leave_after=None):
    seen = []
    with engine.submit(job) as events:
        async for event in events:
            seen.append(event)
            if len(seen) == leave_after:
                break
    return seen


@given(st.integers(1, 4), st.lists(st.tuples(st.integers(1, 40), st.integers(1, 60)), min_size=1, max_size=8))
def test_every_job_gets_its_events_in_order_and_is_released_once(max_batch, requests):
    jobs, sizes = [Counting(limit) for limit, _ in requests], []

    async def main():
        with started(lambda batch: (sizes.append(len(batch)), count(batch)), max_batch) as engine:
            seen = await asyncio.gather(*(read(engine, job, r[1]) for job, r in zip(jobs, requests, strict=True)))
            wait_for(lambda: all(job.releases for job in jobs))
        return seen

    assert asyncio.run(main()) == [list(range(min(request))) for request in requests]
    assert [job.releases for job in jobs] == [1] * len(jobs)
    assert max(sizes) <= max_batch


def test_a_job_that_is_abandoned_during_a_step_gets_no_other():
    job, inside, go_on = Counting(100), threading.Event(), threading.Event()

    def step(jobs):
        inside.set()
        go_on.wait()
        count(jobs)

    async def main():
        with started(step, 1) as engine:
            with engine.submit(job):
                inside.wait()
            go_on.set()
            wait_for(lambda: job.releases)

    asyncio.run(main())
    assert job.steps_run == 1


def test_a_reader_that_stops_stalls_only_its_own_job():
    stalled = Counting(100)

    async def main():
        with started(count, 1) as engine, engine.submit(stalled):
            return await read(engine, Counting(100))

    assert len(asyncio.run(main())) == 100
    assert stalled.steps_run == OUTBOX_EVENTS


def test_the_engine_outlives_a_step_that_fails():
    async def main():
        with started(lambda jobs: count(jobs) if 1 / jobs[0].limit else None, 1) as engine:
            with raises("INTERNAL"):
                await read(engine, Counting(0))
            assert await read(engine, Counting(2)) == [0, 1]

    asyncio.run(main())


@given(st.lists(st.booleans(), max_size=9))
def test_only_the_jobs_that_fail_alone_fail(sound):
    jobs = [Counting(int(flag)) for flag in sound]
    with capture_logs():  # rendering the tracebacks is slow
        run_bisecting(jobs, lambda part: count([job for job in part if 1 / job.limit]))
    assert [(job.error is None, list(job.outbox)) for job in jobs] == [(flag, [0] * flag) for flag in sound]


def test_higher_priority_goes_first_until_the_lower_has_waited_long_enough(monkeypatch):
    order, jobs = [], {}
    for name, arrival, priority in [("old", 0, 0), ("plain", 2, 0), ("urgent", 2.5, 1), ("late", 3.5, 1)]:
        monkeypatch.setattr(time, "perf_counter", lambda arrival=arrival: arrival * HEAD_START_S)
        jobs[Counting(1, priority)] = name
    monkeypatch.undo()

    async def main():
        go = threading.Event()
        with started(lambda batch: (go.wait(), order.append(jobs[batch[0]]), count(batch)), 1) as engine:
            asyncio.get_running_loop().call_later(0.05, go.set)
            await asyncio.gather(*(read(engine, job) for job in jobs))

    asyncio.run(main())
    assert order == ["old", "urgent", "plain", "late"]


def test_busy_workers_divide_the_cores():
    before = torch.get_num_threads()
    with tempfile.TemporaryFile() as table:
        table.truncate(2)
        torch.set_num_threads(4)
        first, second = (CoreShare(None, (table.fileno(), slot), 10**9, followers=0) for slot in range(2))
        shares = []
        for action in (first.claim, second.claim, first.release, second.claim):
            action()
            shares.append(torch.get_num_threads())
    torch.set_num_threads(before)
    assert shares == [4, 2, 2, 4]


def test_a_device_that_has_failed_for_good_ends_the_engine_before_its_requests_hear(monkeypatch):
    def broken(*arguments):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    async def main():
        engine = Engine(broken, CoreShare(1, None, 0, followers=0), CPU)
        reading = asyncio.create_task(read(engine, Counting(1)))
        with raises("INTERNAL", "failed for good"):
            await asyncio.to_thread(engine.run)
        await asyncio.sleep(0.05)
        assert reading.cancel()

    monkeypatch.setattr(torch.cpu, "synchronize", broken)
    with capture_logs():
        asyncio.run(main())


def test_an_allocation_that_fails_costs_only_its_request():
    def allocate(jobs):
        torch.empty(max(job.limit for job in jobs), dtype=torch.uint8)

    jobs = [Counting(1), Counting(2**60), Counting(1)]
    with capture_logs():
        run_bisecting(jobs, allocate)
    assert [job.error and job.error.code.name for job in jobs] == [None, "RESOURCE_EXHAUSTED", None]
