import collections

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from baton.v1.stage_pb2 import Prompt, Sampling
from baton_services.ar import stage
from baton_services.ar.job import ArJob
from baton_services.ar.sampling import sample
from baton_services.sequences import Sequence, extend
from baton_services.state_wire import State
from tests.support import cases
from tests.support.cases import CASES, CHECKPOINT, assert_close, raises
from tests.support.in_process import InProcess


@torch.inference_mode()
def recomputed(model, rows):
    sequence = Sequence(Prompt(ids=rows[0], unconditional_ids=rows[1]), model)
    while sequence.pending:
        extend(model, [sequence])
    return sequence.state[..., : len(sequence), :]


def preferring(stack, ids):
    """Makes the model want these tokens far more than any other."""
    bonus = torch.zeros(stack.ar.vocab_size).index_fill(0, torch.tensor(ids), 1000)
    stack.ar.lm_head.register_forward_hook(lambda module, inputs, logits: logits + bonus)
    return stack


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.6, 5, 1.0), (1.5, 12, 0.7)])
def test_picks_follow_the_distribution_that_transformers_would_sample(temperature, top_k, top_p):
    logits = torch.randn(20, generator=torch.Generator().manual_seed(0))
    warpers = [TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 20), TopPLogitsWarper(top_p)]
    expected = LogitsProcessorList(warpers)(None, logits[None]).softmax(-1)[0]
    sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=1)
    counts = collections.Counter(sample(logits, sampling, position) for position in range(6000))
    assert set(counts) == set(expected.nonzero().flatten().tolist())
    assert [counts[i] / 6000 for i in range(20)] == pytest.approx(expected.tolist(), abs=0.02)


def test_a_tiny_temperature_is_greedy():
    assert sample(torch.tensor([1.0, 3.0, -torch.inf]), Sampling(temperature=5e-324, top_p=1), 0) == 1


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_caption_takes_no_special_token_and_no_row_beyond_the_tokenizer(temperature):
    stack = InProcess(CHECKPOINT)
    closing = stack.prompter.tokenizer.special("</recaption>")
    preferring(stack, [i for i in range(520, 640) if i != closing])
    ids = stack.write(
        stack.work("a cat", mode="recaption", size="64x64", max_tokens=9, temperature=temperature, seed=1)
    ).token_ids
    assert max(ids[:-1]) < 520
    assert ids[-1] == closing


@pytest.mark.parametrize(
    ("tag", "allowed"), [("<think>", True), ("</answer>", True), ("<boi>", False), ("<recaption>", False)]
)
def test_an_answer_may_take_only_the_think_and_answer_tags(tag, allowed):
    stack = InProcess(CHECKPOINT, "hunyuan_image3_ar")
    token = stack.prompter.tokenizer.special(tag)
    assert (token in preferring(stack, [token]).write(stack.work("hi", max_tokens=3, seed=0)).token_ids) == allowed


@pytest.mark.parametrize(
    ("budget", "expected"),
    [(2, [58, 262, 551, 545, 546]), (7, [58, 262, 56, 84, 181, 551, 545, 341, 63, 546])],
)
def test_when_max_tokens_runs_out_the_tags_are_forced(tiny, budget, expected):
    written = tiny.write(tiny.work(**cases.options_for("think-auto"), max_tokens=budget))
    assert written.token_ids[:-1] == [*expected, 552, 527, 561]
    assert written.job.truncated
    assert_close(written.handoff.take(), recomputed(tiny.ar, written.job.sequence.rows))


def test_drop_think_hands_over_the_prefix_without_the_thought(tmp_path):
    stack = InProcess(cases.checkpoint_copy(tmp_path, generation_config={"drop_think": True}))
    written = stack.write(stack.work(**cases.options_for("think-auto")))
    expected = CASES["think-auto"]["expected"]
    assert written.token_ids == expected["appended_ids"]
    rows = [row[: row.index(550)] + row[row.index(551) + 1 :] for row in expected["prefix_ids"]]
    assert_close(written.handoff.take(), recomputed(stack.ar, rows))


def test_state_leaves_while_the_caption_is_written(tiny):
    written = tiny.write(tiny.work("a cat", mode="recaption", max_tokens=100, temperature=100, seed=0))
    states = [event.tensor.shape[4] for event in written.job.outbox if isinstance(event, State)]
    assert len(written.token_ids) > 100
    assert max(states[1:]) <= 21
    assert_close(written.handoff.take(), recomputed(tiny.ar, written.job.sequence.rows))


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(1, 300), st.sampled_from([1, 3]), st.integers(0, 8)), min_size=2, max_size=4))
def test_a_request_gives_the_same_tokens_in_any_batch(tiny, requests):
    works = [
        tiny.work("a cat " * words, mode="think", guidance=guidance, max_tokens=6, temperature=1, seed=seed)
        for seed, (words, guidance, _) in enumerate(requests)
    ]
    jobs = [ArJob(work.ar, tiny.ar) for work in works]
    with torch.inference_mode():
        for now in range(30):
            if batch := [
                job for job, (*_, joins) in zip(jobs, requests, strict=True) if joins <= now and not job.finished
            ]:
                stage.step(tiny.ar, batch)
    assert [job.sequence.rows for job in jobs] == [tiny.write(work).job.sequence.rows for work in works]


def test_logits_that_are_not_finite_give_an_error():
    stack = InProcess(CHECKPOINT)
    stack.ar.lm_head.weight[5] = torch.nan
    with raises("INTERNAL", "not finite"):
        stack.write(stack.work("a cat", mode="recaption"))
