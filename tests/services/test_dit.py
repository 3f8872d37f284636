import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_services.dit import scheduler
from baton_services.dit.handoff import Handoff
from baton_services.dit.stage import image_chunks
from baton_services.models.interfaces import StepInputs
from tests.support.cases import CHECKPOINT, assert_close, raises
from tests.support.in_process import InProcess

REQUESTS = st.tuples(
    st.sampled_from(["64x64", "32x64"]), st.integers(1, 3), st.sampled_from([1, 2.5, 5]), st.integers(0, 3)
)


@settings(max_examples=6)
@given(st.lists(REQUESTS, min_size=2, max_size=4))
def test_a_request_gives_the_same_latents_in_any_batch(tiny, requests):
    works = [
        tiny.work("a cat " * (seed + 1), size=size, steps=steps, guidance=guidance, seed=seed)
        for seed, (size, steps, guidance, _) in enumerate(requests)
    ]
    jobs = [tiny.dit_job(work) for work in works]
    with torch.inference_mode():
        for now in range(16):
            joined = [job for job, (*_, joins) in zip(jobs, requests, strict=True) if joins <= now]
            if batch := [job for job in joined if job.source or job.denoising]:
                scheduler.step(tiny.dit, batch)
    for job, work in zip(jobs, works, strict=True):
        assert_close(job.latents, tiny.denoise(tiny.dit_job(work)))


@torch.inference_mode()
def test_sizes_take_turns_and_both_rows_of_all_images_share_one_pass():
    stack = InProcess(CHECKPOINT)
    jobs = [stack.dit_job(stack.work("a cat", size=size, steps=9)) for size in ("64x64", "32x64", "64x64")]
    passes = []
    stack.dit.model.register_forward_hook(lambda module, inputs, hidden: passes.append(len(hidden)))
    for _ in range(4):
        scheduler.step(stack.dit, jobs)
    assert passes == [2 * 2 * (1 + 16 * 16), 2 * (1 + 21 * 11)] * 2  # and no prefix token among them


@torch.inference_mode()
def test_blocks_can_run_in_parts(tiny):
    job = tiny.dit_job(tiny.work("a cat", size="64x64", guidance=1))
    job.begin(job.source.take(), tiny.dit)
    hidden, conditions = tiny.dit.embed(job.latents[None], StepInputs(*torch.ones(3, 1))), [job.condition]
    first = tiny.dit.blocks(hidden, conditions, 0, 1)
    assert not torch.equal(first, hidden)
    assert torch.equal(tiny.dit.blocks(first, conditions, 1), tiny.dit.blocks(hidden, conditions))


def test_an_image_that_is_not_finite_is_an_error(tiny, monkeypatch):
    monkeypatch.setattr(tiny.dit, "decode", lambda latents: torch.full((1, 3, 4, 4), torch.nan))
    with raises("INTERNAL", "not finite"):
        tiny.draw(tiny.dit_job(tiny.work("a cat", size="64x64", steps=1)))


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 6)), min_size=1, max_size=8))
def test_a_piece_of_state_replaces_all_from_its_start(tiny, pieces):
    handoff, expected = Handoff(tiny.dit), []
    for number, (back, count) in enumerate(pieces):
        start = max(0, len(expected) - back)
        handoff.add_piece(start, torch.full((3, 2, 1, 2, count, 16), float(number), dtype=torch.bfloat16))
        expected[start:] = [number] * count
    assert handoff.take()[0, 0, 0, 0, :, 0].tolist() == expected


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        (0, torch.zeros(3)),
        (0, torch.zeros(4, 2, 1, 2, 5, 16)),
        (0, torch.zeros(3, 2, 3, 2, 5, 16)),
        (0, torch.zeros(3, 2, 1, 2, 5, 16, dtype=torch.int32)),
        (1, torch.zeros(3, 2, 1, 2, 5, 16)),
    ],
)
def test_state_that_does_not_fit_is_refused(tiny, start, piece):
    with raises("INVALID_ARGUMENT", field="state"):
        Handoff(tiny.dit).add_piece(start, piece)


@pytest.mark.parametrize(("size", "count"), [(10, 1), (2 << 20, 2), ((5 << 20) + 1, 6)])
def test_a_large_picture_goes_in_chunks(size, count):
    data = (bytes(range(251)) * (size // 251 + 1))[:size]
    chunks = list(image_chunks(data, 1, 1))
    assert b"".join(chunk.data for chunk in chunks) == data
    assert [chunk.last for chunk in chunks] == [False] * (count - 1) + [True]
