"""Who shares a pass, who waits, and who is admitted."""

import asyncio
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.config.checkpoint import MINIATURE
from baton.fairness.share import ANYONE, Share
from baton_services.kv.row import NO_LORAS
from baton_services.runtime.fair_queue import FairQueue
from baton_services.stages.dit import block_runner
from baton_services.stages.dit.admission import MemoryBudget
from baton_services.stages.dit.job import DitJob
from baton_services.stages.dit.scheduler import Scheduler
from tests.support.cases import assert_close, raises
from tests.support.in_process import InProcess
from tests.support.step_caches import SKIPPING

SQUARE, WIDE = (4, 4), (4, 6)
CACHES = [{}, *({"cache_backend": name, "cache_config": keys} for name, keys in SKIPPING.items())]
CACHES += [{"cache_backend": "cache_dit", "cache_config": {"Fn_compute_blocks": 2, "independent_branches": True}}]
REQUEST = st.fixed_dictionaries(
    {
        "prompt": st.sampled_from(["a cat", "please draw a fox in the snow"]),
        "size": st.sampled_from(["64x64", "64x64", "96x64"]),
        "steps": st.sampled_from([1, 7, 12]),
        "guidance": st.sampled_from([1, 2.5]),
        "n": st.integers(1, 2),
    }
)


@pytest.fixture(scope="module")
def miniature():
    return InProcess(MINIATURE)


@pytest.fixture
def passes(miniature, monkeypatch):
    """The (grid, images) of each pass."""
    seen, real = [], block_runner.predict

    def predict(model, states, grid):
        seen.append((grid, len(states)))
        return real(model, states, grid)

    monkeypatch.setattr(block_runner, "predict", predict)
    return seen


def job_for(stack, priority=0, share=ANYONE, **options):
    work = stack.work(**{"prompt": "a cat", "mode": "direct", "size": "64x64", "seed": 0} | options)
    job = DitJob(work.dit, stack.write(work).handoff, stack.runner, priority, NO_LORAS, None)
    job.share = share
    return job


class Steps:
    """Does the engine's part by hand. A square image takes a second in a pass, and a wide one ten."""

    def __init__(self, runner, max_batch):
        self._scheduler, self._queue = Scheduler(runner, max_batch), FairQueue()

    def step(self, ready):
        batch = self._scheduler.step(self._queue.order(ready), [])
        self._queue.charge(batch, sum(count * (10 if job.batch_key == WIDE else 1) for job, count in batch.items()))


@torch.inference_mode()
def step(steps, jobs, times=1):
    for _ in range(times):
        if ready := sorted((job for job in jobs if not job.finished), key=lambda job: job.sort_key):
            steps.step(ready)


@settings(max_examples=15)
@given(
    st.lists(st.tuples(REQUEST, st.sampled_from(CACHES), st.integers(0, 6)), min_size=2, max_size=6), st.integers(1, 8)
)
def test_a_request_skips_and_draws_the_same_in_any_batch(miniature, requests, max_batch):
    jobs = [job_for(miniature, **options, **cache) for options, cache, _ in requests]
    steps = Steps(miniature.runner, max_batch)
    for now in range(150):
        step(steps, [job for job, (*_, arrival) in zip(jobs, requests, strict=True) if arrival <= now])
    for job, (options, cache, _) in zip(jobs, requests, strict=True):
        miniature.denoise(alone := job_for(miniature, **options, **cache))
        assert job.report == alone.report
        assert_close(torch.stack(job.results), torch.stack(alone.results))


def test_a_pass_takes_the_best_ranked_images_of_one_size(miniature, passes):
    jobs = [job_for(miniature, n=n, steps=32) for n in (2, 3)] + [job_for(miniature, priority=1, guidance=1)]
    step(Steps(miniature.runner, 4), jobs, 2)
    assert passes == [(SQUARE, 4)] * 2
    assert [[len(state.computed) for state in job.states] for job in jobs] == [[2, 2], [2, 0, 0], [2]]
    first, second = (state.groups[0].conditions[0] for state in jobs[0].states)
    assert first is second


def test_a_small_image_does_not_wait_for_a_large_one(miniature, passes):
    steps, large = Steps(miniature.runner, 8), job_for(miniature, size="96x64")
    step(steps, [large], 5)
    step(steps, [large, small := job_for(miniature, steps=30)], 33)
    assert small.finished
    assert large.steps_run == 5 + 3


@pytest.mark.parametrize(("priority", "square_passes"), [(0, 20), (1, 40), (1000, 1280)])
def test_priority_gives_a_size_more_of_the_time_and_never_all(miniature, passes, monkeypatch, priority, square_passes):
    monkeypatch.setattr(Scheduler, "_run", lambda self, batch, jobs: passes.append((jobs[0].batch_key, 1)))
    jobs = [job_for(miniature, size="96x64"), job_for(miniature, priority)]
    step(Steps(miniature.runner, 8), jobs, square_passes + 2)
    assert Counter(grid for grid, _ in passes) == {WIDE: 2, SQUARE: square_passes}


def test_a_stream_of_short_requests_does_not_starve_another_size(miniature, passes):
    steps, large = Steps(miniature.runner, 8), job_for(miniature, size="96x64")
    for turn in range(44):
        step(steps, [large, job_for(miniature, steps=1, size=["64x64", "64x96"][turn % 2])])
    assert large.steps_run >= 2


@pytest.mark.parametrize(("requests", "n"), [(2, 4), (1, 8), (20, 1)])
def test_a_small_request_does_not_ride_in_the_full_passes_of_a_flood(miniature, passes, requests, n):
    steps = Steps(miniature.runner, 8)
    flood = [job_for(miniature, 1000, Share("flood"), n=n, steps=1000) for _ in range(requests)]
    step(steps, flood, 2)
    step(steps, [*flood, small := job_for(miniature, 0, Share("other"), steps=2)], 4)
    assert small.finished
    assert [images for _, images in passes] == [8, 8, 1, 1, 8, 8]


def test_keys_with_like_loads_share_passes(miniature, passes):
    step(Steps(miniature.runner, 8), [job_for(miniature, share=Share(name)) for name in "abcde"], 3)
    assert passes == [(SQUARE, 5)] * 3


def test_with_no_keys_a_short_request_passes_a_long_one_and_passes_stay_full(miniature, passes):
    steps, long = Steps(miniature.runner, 8), job_for(miniature, n=8, steps=1000)
    step(steps, [long], 2)
    step(steps, [long, short := job_for(miniature, steps=2)], 3)
    assert short.finished
    assert passes == [(SQUARE, 8)] * 5


def test_skipped_steps_do_not_wait_for_the_blocks_of_batch_mates(miniature):
    plain, cached = job_for(miniature), job_for(miniature, steps=12, **CACHES[4])
    steps = Steps(miniature.runner, 8)
    while not cached.finished:
        step(steps, [plain, cached])
    assert plain.steps_run == cached.report.steps.computed < 10


@pytest.mark.parametrize("cache", CACHES, ids=lambda cache: cache.get("cache_backend", "none"))
@pytest.mark.parametrize("fault", ["not finite", "raises"])
def test_a_row_that_goes_wrong_fails_alone(miniature, cache, fault):
    steps, jobs = (
        Steps(miniature.runner, 8),
        [job_for(miniature, steps=12, seed=seed, **cache) for seed in range(3)],
    )
    step(steps, jobs)
    condition = jobs[1].states[0].groups[0].conditions[0]
    with torch.inference_mode():
        condition.prefix.fill_(torch.nan) if fault == "not finite" else condition.cos_sin.resize_(17, 2, 3)
    step(steps, jobs, 40)
    assert ("not finite" if fault == "not finite" else "a step failed") in str(jobs[1].error)
    for seed in (0, 2):
        assert_close(jobs[seed].results[0], miniature.denoise(job_for(miniature, steps=12, seed=seed, **cache)))


@given(st.lists(st.tuples(st.integers(1, 10), st.integers(0, 3), st.integers(0, 6), st.booleans()), max_size=12))
def test_admission_keeps_to_the_memory_and_to_the_ranks(requests):
    budget, held, admitted = MemoryBudget(10), {}, []

    async def request(number, size, sort_key, turns):
        async with budget.reserve(size, sort_key) as shrink_to:
            admitted.append((sort_key, number))
            held[number] = size
            try:
                for _ in range(turns):
                    assert sum(held.values()) <= 10
                    await asyncio.sleep(0)
                    held[number] //= 2
                    shrink_to(held[number])
            finally:
                del held[number]

    async def main():
        async with budget.reserve(10, 0):
            tasks = [asyncio.create_task(request(number, *own[:3])) for number, own in enumerate(requests)]
            await asyncio.sleep(0)
        for task, (*_, leaves) in zip(tasks, requests, strict=True):
            if leaves:
                task.cancel()
            await asyncio.sleep(0)
        await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 5)
        for task in tasks:
            assert task.cancelled() or task.result() is None
        with raises("INVALID_ARGUMENT", "request_memory"):
            await budget.reserve(11, 0).__aenter__()

    asyncio.run(main())
    assert budget.free == 10
    assert admitted == sorted(admitted)


def admitted_in_turn(size, claims):
    """The claims' names in the order of admission, when all wait behind the first and then leave in turn."""
    budget, admitted = MemoryBudget(size), []

    async def request(name, *claim):
        async with budget.reserve(*claim):
            admitted.append(name)
            await asyncio.sleep(0)

    async def main():
        await asyncio.gather(*(request(*claim) for claim in claims))

    asyncio.run(main())
    return "".join(admitted)


def test_admission_takes_turns_between_keys_whatever_their_priority():
    claims = [("a", 10, -1000, Share("a"))] * 4 + [("b", 10, 0, Share("b"))] * 2
    assert admitted_in_turn(10, claims) == "ababaa"


def test_with_no_keys_a_short_request_is_the_next_to_be_admitted():
    assert admitted_in_turn(10, [("l", 5, 0, ANYONE, "long")] * 5 + [("s", 5, 1, ANYONE, "short")]) == "llslll"


def test_a_key_leaves_memory_for_a_key_that_has_none():
    budget = MemoryBudget(80)

    async def hold(share):
        async with budget.reserve(10, 0, share):
            await asyncio.Event().wait()

    async def main():
        flood = [asyncio.create_task(hold(Share("flood"))) for _ in range(20)]
        await asyncio.sleep(0)
        async with asyncio.timeout(1), budget.reserve(10, 1, Share("other")):
            assert (budget.free, any(task.done() for task in flood)) == (0, False)

    asyncio.run(main())
