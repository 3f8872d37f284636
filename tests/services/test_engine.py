import asyncio
import tempfile
import threading
from contextlib import contextmanager

import torch
from hypothesis import given
from hypothesis import strategies as st

from baton_services.device import Cores
from baton_services.engine import OUTBOX_EVENTS, Engine, Job, affecting
from tests.support.cases import raises
from tests.support.processes import wait_for


class Counting(Job):
    def __init__(self, limit):
        super().__init__()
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
    engine = Engine(step, max_batch, Cores(1, None, 0))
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
            wait_for(lambda: engine.running == 0)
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
        with started(count, 2) as engine, engine.submit(stalled):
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


def test_a_failed_pass_spares_the_jobs_outside_it():
    def step(jobs):
        if len(jobs) == 2:
            with affecting([job for job in jobs if job.limit == 0]):
                raise MemoryError
        count([job for job in jobs if job.limit])

    async def main():
        with started(step, 2) as engine:
            return await asyncio.gather(read(engine, Counting(0)), read(engine, Counting(3)), return_exceptions=True)

    failed, spared = asyncio.run(main())
    assert (failed.code.name, spared) == ("INTERNAL", [0, 1, 2])


def test_busy_workers_divide_the_cores():
    before = torch.get_num_threads()
    with tempfile.TemporaryFile() as table:
        table.truncate(2)
        torch.set_num_threads(4)
        first, second = (Cores(None, (table.fileno(), slot), 10**9) for slot in range(2))
        shares = []
        for action in (first.claim, second.claim, first.release, second.claim):
            action()
            shares.append(torch.get_num_threads())
    torch.set_num_threads(before)
    assert shares == [4, 2, 2, 4]
