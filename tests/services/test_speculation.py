"""Speculative decoding changes the passes, and never the tokens."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from baton.config.checkpoint import Checkpoint
from baton.v1.stage_pb2 import Tokens
from baton_services.stages.ar.scheduler import Scheduler
from baton_services.stages.ar.speculation import DraftCost, Drafter
from tests.support.ar_bench import Bench
from tests.support.causal_lms import SMOL
from tests.support.in_process import InProcess, gather, tokens_of


def drafting(model, min_chance=0, **keys):
    """With a fixed threshold, so that the machine's speed plays no part."""
    bench = Bench(model, **keys)
    bench.scheduler = Scheduler(bench, bench.store, 64, bench.sessions, max_draft=6)
    bench.scheduler.draft_cost.min_chance = lambda rows: min_chance
    return bench


@pytest.fixture(scope="module")
def miniature():
    return InProcess(Checkpoint(None).folder)


@pytest.mark.parametrize("blocks", [256, 16], ids=["roomy", "pre-empting"])
def test_the_miniature_writes_the_same_tokens_and_state_in_fewer_passes(miniature, blocks):
    samplings = [{"temperature": 0}, {"temperature": 0.9, "logprobs": 2}, {"repetition_penalty": 1.3, "max_tokens": 19}]
    requests = [own | {"seed": seed, "mode": "think"} for seed, own in enumerate(samplings * 2)]
    works = [miniature.work("a tall fox in the snow at night", **request).ar for request in requests]
    plain, fast = Bench(miniature.ar, blocks), drafting(miniature.ar, blocks=blocks)
    for wanted, got in zip(plain.run(*works), fast.run(*works), strict=True):
        events = [[event for event in job.outbox if isinstance(event, Tokens)] for job in (wanted, got)]
        assert [event.ids for event in events[0]] == [event.ids for event in events[1]]
        logprobs = [[event.logprob.logprob for event in own] for own in events]
        assert logprobs[1] == pytest.approx(logprobs[0], abs=1e-4)
        states = [gather(job, miniature.ar).state for job in (wanted, got)]
        torch.testing.assert_close(*states, atol=1e-4, rtol=0)
    assert len(fast.passes) < len(plain.passes)


def test_a_stop_token_inside_a_draft_ends_the_text_there():
    stack, request = InProcess(SMOL), {"prompt_token_ids": [*range(1000, 1010)] * 4, "temperature": 0, "max_tokens": 20}
    bench = drafting(stack.ar)
    [job] = bench.run(stack.work(**request, stop_token_ids=[1004]).ar)
    assert (tokens_of(job), bench.passes) == ([*range(1000, 1005)], [40, 7])


@given(st.lists(st.integers(-1, 3), min_size=1, max_size=60), st.integers(0, 6))
def test_a_draft_is_what_once_followed_the_last_token(ids, limit):
    drafter = Drafter()
    for length in range(1, len(ids) + 1):
        draft = drafter.draft(ids[:length], limit, 0)
        wanted = [ids[length - 1], *draft]
        assert len(draft) <= limit and -1 not in draft
        assert not draft or any(ids[start : start + len(wanted)] == wanted for start in range(length - len(draft)))


def test_drafts_stop_when_they_miss_and_start_again_when_they_would_hit():
    drafter, ids, lengths = Drafter(), [], []
    misleading = [token for number in range(100, 140) for token in (1, 2, 3, number)]
    for token in misleading + misleading[:80]:
        ids.append(token)
        lengths.append(len(drafter.draft(ids, 4, 0.3)))
    assert max(lengths[4:12]) > 0
    assert not any(length for length, token in zip(lengths[120:160], ids[120:], strict=False) if token == 3)
    assert lengths[-1] == 4


def test_drafts_stop_where_they_slow_the_step_by_as_much_as_they_can_save():
    cost = DraftCost()
    assert cost.min_chance(1) == 1  # no plain step has been timed
    cost.note(1, 0, 0.02)
    assert cost.min_chance(1) < 0.2
    for _ in range(20):
        cost.note(1, 4, 0.1)
    assert cost.min_chance(1) > 1
    for _ in range(500):
        cost.note(1, 0, 0.02)
    assert math.isclose(cost.min_chance(1), 0.08, abs_tol=0.02)
