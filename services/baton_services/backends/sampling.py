"""Picking a token. The pick depends on the logits, the seed and the tokens so far, and on nothing else.

It works on one row at a time, which stays in the processor's cache, and never sorts the vocabulary.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.config.limits import NO_ID
from baton.v1.gateway_pb2 import TokenLogprob
from baton.v1.stage_pb2 import Sample, Sampling

Floats = NDArray[np.float32]  # [vocabulary]

MIN_TEMPERATURE = 1e-30  # a lower temperature would be 0 in float32


class Sampler:
    def __init__(self, settings: Sampling, start: int) -> None:
        """`start` is the position of its first pick."""
        self._generator = torch.Generator().manual_seed(settings.seed) if settings.like_torch else None
        self._drawn_to = start
        self._noise = torch.empty(0)
        self.settings = settings
        self.penalty = settings.repetition_penalty if settings.HasField("repetition_penalty") else 1
        self._seen = np.empty(0, np.int64)
        self._seen_count = 0

    def penalized(self, ids: list[int], vocabulary: int) -> NDArray[np.int64]:
        """The tokens that the repetition penalty applies to. `ids` are the tokens so far."""
        if self.penalty != 1:
            new = [id_ for id_ in ids[self._seen_count :] if NO_ID < id_ < vocabulary]
            self._seen = np.append(self._seen, new).astype(np.int64)
            self._seen_count = len(ids)
        return self._seen

    def pick(self, logits: Floats, ids: list[int]) -> int:
        """Overwrites `logits`, which has -inf for the tokens that may not be picked. `ids` are the tokens so far."""
        settings = self.settings
        if len(penalized := self.penalized(ids, len(logits))):
            seen = logits[penalized]
            logits[penalized] = np.where(seen > 0, seen / self.penalty, seen * self.penalty)
        if settings.temperature == 0:
            return int(logits.argmax())

        candidates = None
        if 0 < settings.top_k < len(logits):
            candidates = np.flatnonzero(logits >= np.partition(logits, -settings.top_k)[-settings.top_k])
            kept = logits[candidates]
        else:
            kept = logits
        with np.errstate(over="ignore"):
            weights = np.exp((kept - kept.max()) / max(settings.temperature, MIN_TEMPERATURE))
        nucleus = settings.top_p * weights.sum()
        if candidates is not None:  # scattered back to the vocabulary, since the noise is indexed by token id
            logits.fill(0)
            logits[candidates] = weights
        return self._draw(weights if candidates is None else logits, weights, nucleus, len(ids))

    def _draw(self, weights: Floats, nonzero: Floats, nucleus: float, position: int) -> int:
        """Rejection sampling: draws until a token is inside top-p and min-p.

        A rejected token rules out all that are no likelier.
        """
        settings = self.settings
        if self._generator:
            draw = partial(_draw_with_noise, noise=self._torch_noise(position, len(weights)))
        else:
            draw = partial(_draw_in_two_levels, random=random_at(settings.seed, position))
        pool = weights * (weights >= settings.min_p) if settings.min_p else weights
        while True:
            token = draw(pool)
            if settings.top_p == 1 or (nonzero * (nonzero > weights[token])).sum() <= nucleus:
                return token
            pool = weights * (weights > weights[token])

    def _torch_noise(self, position: int, count: int) -> Floats:
        """Returns the exponential noise that torch's generator gives at this position.

        It also draws for replayed positions, so the result depends on the position alone.
        """
        for _ in range(self._drawn_to, position + 1):
            self._noise = torch.empty(count).exponential_(generator=self._generator)
        self._drawn_to = position + 1
        return self._noise.numpy()  # the same again, if a failed step is repeated


@dataclass(frozen=True)
class PickRequest:
    """What one row asks of its logits."""

    sampler: Sampler
    ids: list[int]  # the tokens so far
    step: Sample
    choices: Sequence[int] = ()  # if there are any, the likeliest of them is picked, whatever the settings

    @property
    def settings(self) -> Sampling:
        return self.sampler.settings


@dataclass(frozen=True)
class Pick:
    token: int
    logprob: TokenLogprob | None = None


# From logits [requests, vocabulary], which it may overwrite. A row whose logits are not finite gets None.
SampleBatch = Callable[[Tensor, Sequence[PickRequest]], list[Pick | None]]


def sample_on_host(logits: Tensor, requests: Sequence[PickRequest]) -> list[Pick | None]:
    return [pick_one(scores, request) for scores, request in zip(logits.cpu().numpy(), requests, strict=True)]


def pick_one(scores: Floats, request: PickRequest) -> Pick | None:
    """Overwrites `scores`."""
    if not math.isfinite(scores.max()):
        return None
    if request.choices:
        return Pick(request.choices[int(scores[list(request.choices)].argmax())])
    settings, step = request.settings, request.step
    logprobs = log_probabilities(scores) if settings.HasField("logprobs") else None
    scores[step.id_limit or len(scores) :] = -math.inf
    if step.banned_ids:
        scores[list(step.banned_ids)] = -math.inf
    token = request.sampler.pick(scores, request.ids)
    return Pick(token, None if logprobs is None else describe(token, logprobs, settings.logprobs))


def random_at(seed: int, position: int) -> np.random.Generator:
    return np.random.default_rng([seed, position])


def _draw_with_noise(weights: Floats, noise: Floats) -> int:
    return int((weights / noise).argmax())


def _draw_in_two_levels(weights: Floats, random: np.random.Generator) -> int:
    """Draws an index with a probability in proportion to its weight: first a run of indexes, then one in the run.

    Each level takes the argmax of weight / exponential noise (the Gumbel-max trick). A rounding error can then change
    only a near tie, where with one uniform number on the cumulative weights it would move every boundary.
    """
    run = math.isqrt(len(weights))
    totals = np.add.reduceat(weights, np.arange(0, len(weights), run))
    start = run * int((totals / random.standard_exponential(len(totals))).argmax())
    members = weights[start : start + run]
    return start + int((members / random.standard_exponential(len(members))).argmax())


def log_probabilities(logits: Floats) -> Floats:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def describe(token: int, logprobs: Floats, alternatives: int) -> TokenLogprob:
    described = TokenLogprob(token_id=token, logprob=float(logprobs[token]))
    if count := min(alternatives, len(logprobs)):
        best = np.flatnonzero(logprobs >= np.partition(logprobs, -count)[-count])
        for index in best[np.argsort(-logprobs[best], kind="stable")[:count]]:
            described.top.add(token_id=int(index), logprob=float(logprobs[index]))
    return described
