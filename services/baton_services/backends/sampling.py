"""Picking a token. The pick depends on the logits, the seed and the tokens so far, and on nothing else.

It works on one row at a time, which stays in the processor's cache, and never sorts the vocabulary.
"""

import math
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from baton.config.limits import NO_ID
from baton.v1.gateway_pb2 import TokenLogprob
from baton.v1.stage_pb2 import Sampling

Floats = NDArray[np.float32]  # [vocabulary]

_MIN_TEMPERATURE = 1e-30  # a lower temperature would be 0 in float32


class Sampler:
    def __init__(self, settings: Sampling, start: int) -> None:
        """`start` is the position of its first pick."""
        self._generator = torch.Generator().manual_seed(settings.seed) if settings.like_torch else None
        self._drawn_to = start
        self._settings = settings
        self._penalty = settings.repetition_penalty if settings.HasField("repetition_penalty") else 1
        self._seen = np.empty(0, np.intp)
        self._seen_count = 0

    def pick(self, logits: Floats, ids: list[int]) -> int:
        """Overwrites `logits`, which has -inf for the tokens that may not be picked. `ids` are the tokens so far."""
        settings = self._settings
        if self._penalty != 1:
            new = [id_ for id_ in ids[self._seen_count :] if NO_ID < id_ < len(logits)]
            self._seen = np.append(self._seen, new).astype(np.intp)
            self._seen_count = len(ids)
            seen = logits[self._seen]
            logits[self._seen] = np.where(seen > 0, seen / self._penalty, seen * self._penalty)
        if settings.temperature == 0:
            return int(logits.argmax())

        candidates = None
        if 0 < settings.top_k < len(logits):
            candidates = np.flatnonzero(logits >= np.partition(logits, -settings.top_k)[-settings.top_k])
            kept = logits[candidates]
        else:
            kept = logits
        with np.errstate(over="ignore"):
            weights = np.exp((kept - kept.max()) / max(settings.temperature, _MIN_TEMPERATURE))
        nucleus = settings.top_p * weights.sum()
        if candidates is not None:  # scattered back to the vocabulary, since the noise is indexed by token id
            logits.fill(0)
            logits[candidates] = weights
        return self._draw(weights if candidates is None else logits, weights, nucleus, len(ids))

    def _draw(self, weights: Floats, nonzero: Floats, nucleus: float, position: int) -> int:
        """Rejection sampling: draws until a token is inside top-p and min-p.

        A rejected token rules out all that are no likelier.
        """
        settings = self._settings
        if self._generator:
            draw = partial(_draw_with_noise, noise=self._torch_noise(position, len(weights)))
        else:
            draw = partial(_draw_in_two_levels, random=np.random.default_rng([settings.seed, position]))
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
        noise = torch.empty(count)
        for _ in range(self._drawn_to, position + 1):
            noise.exponential_(generator=self._generator)
        self._drawn_to = position + 1
        return noise.numpy()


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
