import collections

import numpy as np
import pytest
import torch
import transformers

from baton.v1.stage_pb2 import Sampling
from baton_services.backends.sampling import Sampler, describe, log_probabilities

DRAWS = 4000


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6, "top_k": 5},
        {"temperature": 1.5, "top_k": 12, "top_p": 0.7},
        {"top_p": 0.5},
        {"top_p": 0},
        {"min_p": 0.2, "top_p": 0.9},
        {"repetition_penalty": 2, "top_k": 999},
        {"repetition_penalty": 0.5, "temperature": 2},
    ],
    ids=str,
)
def test_picks_follow_the_distribution_that_transformers_would_sample(options):
    logits, ids = torch.randn(23, generator=torch.Generator().manual_seed(0)), [0, 2, 6, 6, 17]
    settings = Sampling(**{"temperature": 1, "top_p": 1, "repetition_penalty": 1} | options)
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty),
        transformers.TemperatureLogitsWarper(settings.temperature),
        transformers.TopKLogitsWarper(settings.top_k or 23),
        transformers.TopPLogitsWarper(settings.top_p),
        transformers.MinPLogitsWarper(settings.min_p),
    ]
    expected = transformers.LogitsProcessorList(steps)(torch.tensor([ids]), logits[None]).softmax(-1)[0]
    counts = collections.Counter()
    for settings.seed in range(DRAWS):
        counts[Sampler(settings, 0).pick(logits.numpy().copy(), ids)] += 1
    assert set(counts) == set(expected.nonzero().flatten().tolist())
    assert [counts[i] / DRAWS for i in range(23)] == pytest.approx(expected.tolist(), abs=0.02)


def test_each_position_has_its_own_draw_and_rounding_rarely_changes_it():
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, 50_000).astype(np.float32)
    rounded = logits + random.normal(0, 1e-4, 50_000).astype(np.float32)
    sampler = Sampler(Sampling(temperature=1, top_p=0.95, seed=2**64 - 1), 0)
    picks = [[sampler.pick(x.copy(), [0] * position) for position in range(300)] for x in (logits, rounded)]
    assert picks[0] == picks[1]
    assert len(set(picks[0])) > 200


def test_a_tiny_temperature_is_greedy():
    assert Sampler(Sampling(temperature=5e-324, top_p=1), 0).pick(np.float32([1, 3, -np.inf]), []) == 1


def test_logprobs_are_the_log_softmax():
    logits = torch.randn(50, generator=torch.Generator().manual_seed(0)) * 30
    described, expected = describe(7, log_probabilities(logits.numpy()), 3), logits.log_softmax(0)
    assert described.logprob == pytest.approx(expected[7].item(), abs=1e-4)
    assert [entry.token_id for entry in described.top] == expected.topk(3).indices.tolist()
