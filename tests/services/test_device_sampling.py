"""The batched sampler against the plain one, which defines the tokens of a seed."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.config.limits import NO_ID
from baton.v1.stage_pb2 import Sample, Sampling
from baton_services.backends import device_sampling
from baton_services.backends.device_sampling import sample_on_device
from baton_services.backends.sampling import PickRequest, Sampler, sample_on_host


@st.composite
def rows(draw, vocabulary):
    """The arguments of `request`."""
    ids = st.integers(0, vocabulary - 1)
    sampling = Sampling(
        temperature=draw(st.sampled_from([1, 0.6, 0, 5e-324, 3, 100])),
        top_k=draw(st.sampled_from([0, 1, 3, 20, vocabulary, 2**31 - 1])),
        top_p=draw(st.sampled_from([0.9, 1, 0.5, 0.1, 0])),
        min_p=draw(st.sampled_from([0, 0, 0.05, 1])),
        repetition_penalty=draw(st.sampled_from([None, 1.3, 0.5])),
        logprobs=draw(st.sampled_from([None, 0, 2, 20])),
        seed=draw(st.integers(0, 2**64 - 1)),
        like_torch=draw(st.integers(0, 9)) == 9,
    )
    banned = draw(st.lists(st.integers(1, vocabulary - 1), max_size=4))
    step = Sample(banned_ids=banned, id_limit=draw(st.just(0) | ids))
    choices = draw(st.lists(ids, max_size=3)) if draw(st.integers(0, 9)) == 9 else []
    return sampling, draw(st.lists(ids | st.just(NO_ID), max_size=12)), step, choices


def request(sampling, ids=(), step=None, choices=()):
    return PickRequest(Sampler(sampling, len(ids)), list(ids), step or Sample(), choices)


def assert_same_picks(logits, described):
    picks = sample_on_device(logits.clone(), [request(*each) for each in described])
    for pick, wanted in zip(picks, sample_on_host(logits, [request(*each) for each in described]), strict=True):
        assert (pick.token, pick.logprob is None) == (wanted.token, wanted.logprob is None)
        if wanted.logprob is not None:
            got, expected = ([each.logprob, *each.logprob.top] for each in (pick, wanted))
            assert [entry.token_id for entry in got] == [entry.token_id for entry in expected]
            assert [entry.logprob for entry in got] == pytest.approx([entry.logprob for entry in expected], abs=1e-5)


@settings(max_examples=150)
@given(st.data(), st.sampled_from([23, 2, 64, 650]), st.sampled_from([1024, 2]), st.integers(0, 1000))
def test_a_batch_gets_the_plain_samplers_picks(data, vocabulary, fineness, seed):
    described = data.draw(st.lists(rows(vocabulary), min_size=1, max_size=6))
    logits = 2 * torch.randn(len(described), vocabulary, generator=torch.Generator().manual_seed(seed))
    assert_same_picks((logits * fineness).round() / fineness, described)  # coarse logits have many ties


@pytest.fixture
def fallbacks(monkeypatch):
    calls, pick_one = [], device_sampling.pick_one
    monkeypatch.setattr(device_sampling, "pick_one", lambda *arguments: calls.append(1) or pick_one(*arguments))
    return calls


def test_the_real_vocabulary_and_settings_need_no_fallback(fallbacks):
    logits = (3 * torch.randn(32, 133_120, generator=torch.Generator().manual_seed(0))).bfloat16().float()
    assert_same_picks(logits, [[Sampling(temperature=0.6, top_k=1024, top_p=0.95, seed=seed)] for seed in range(32)])
    assert not fallbacks


def test_later_rounds_follow_a_short_last_run_and_only_a_few_rows_fall_back(fallbacks):
    logits = torch.randn(400, 23, generator=torch.Generator().manual_seed(0))
    assert_same_picks(logits, [[Sampling(temperature=2, top_p=0.2, seed=seed)] for seed in range(400)])
    assert 0 < len(fallbacks) < 40


@pytest.mark.parametrize("sample", [sample_on_host, sample_on_device])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_fail_only_their_rows_even_where_they_are_banned(sample, temperature):
    logits = torch.tensor([[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3, [-np.inf, 0, 1]])
    requests = [request(Sampling(temperature=temperature, top_p=1, logprobs=1), step=Sample(banned_ids=[1]))] * 4
    *failed, pick = sample(logits, requests)
    assert (failed, pick.token) == ([None] * 3, 2)


def test_a_banned_id_past_the_logits_never_reaches_the_device():
    with pytest.raises(IndexError, match="past the 3 logits"):
        sample_on_device(torch.zeros(2, 3), [request(Sampling(), step=Sample(banned_ids=[3])), request(Sampling())])


def test_a_repeated_step_picks_the_same_like_torch():
    requests = [request(Sampling(temperature=1, top_p=1, like_torch=True, seed=seed)) for seed in range(8)]
    assert sample_on_host(torch.zeros(8, 100), requests) == sample_on_host(torch.zeros(8, 100), requests)
