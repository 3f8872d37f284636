"""Sampling for a whole batch on the device, with the picks of `sampling.py`.

The host uploads each row's settings and random numbers, and waits once, for the tokens. The plain sampler takes the
rows that it alone can do, whose logits come with those tokens, and the rare row that top-p has rejected in every round.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from baton.v1.gateway_pb2 import TokenLogprob
from baton_services.backends.sampling import MIN_TEMPERATURE, Pick, PickRequest, pick_one, random_at, sample_on_host
from baton_services.transfer.copies import upload_small

# A row needs 1 + Poisson(-log(top_p)) draws at most. So with a top-p of 0.9, one in 200,000 needs more than these.
ROUNDS = 4


def sample_on_device(logits: Tensor, requests: Sequence[PickRequest]) -> list[Pick | None]:
    """logits: float32 [requests, vocabulary]."""
    drawn = [row for row, request in enumerate(requests) if not (request.choices or request.settings.like_torch)]
    if not drawn:
        return sample_on_host(logits, requests)
    others = sorted(set(range(len(requests))) - set(drawn))
    described = [row for row in drawn if requests[row].settings.HasField("logprobs")]
    inputs = _upload(requests, drawn, others, described, logits)
    tokens, settled = _pick(logits[inputs.drawn], inputs)
    results = {"tokens": tokens, "settled": settled & logits.amax(1)[inputs.drawn].isfinite()}
    if others:
        results["others"] = logits[inputs.others]
    if described:
        alternatives = max(requests[row].settings.logprobs for row in described)
        results |= _logprobs(logits[inputs.drawn[inputs.described]], tokens[inputs.described], alternatives)
    host = _download(results)

    picks: dict[int, Pick | None] = {}
    for index, row in enumerate(others):
        picks[row] = pick_one(host["others"][index].astype(np.float32), requests[row])
    for index, row in enumerate(drawn):
        token = int(host["tokens"][index])
        if not host["settled"][index]:
            picks[row] = pick_one(logits[row].cpu().numpy(), requests[row])
        elif row in described:
            picks[row] = Pick(token, _describe(token, host, described.index(row), requests[row].settings.logprobs))
        else:
            picks[row] = Pick(token)
    return [picks[row] for row in range(len(requests))]


@dataclass(frozen=True)
class _Inputs:
    """What the drawn rows ask for. The tensors are on the device."""

    max_top_k: int
    rounds: int  # 0 if all the rows are greedy
    drawn: Tensor  # indexes in the batch
    others: Tensor
    described: Tensor  # indexes in `drawn`
    banned: Tensor  # indexes in the flattened logits
    seen: Tensor
    penalties: Tensor  # one for each of `seen`
    id_limit: Tensor  # [rows, 1], like the next four
    top_k: Tensor  # 0 keeps all
    temperature: Tensor  # 0 is greedy
    top_p: Tensor  # infinite where it rejects nothing
    min_p: Tensor
    noise: Tensor  # float64 [rows, any]: the start of each row's stream of exponential numbers


def _upload(
    requests: Sequence[PickRequest], drawn: list[int], others: list[int], described: list[int], logits: Tensor
) -> _Inputs:
    vocabulary = logits.shape[1]
    own = [requests[row] for row in drawn]
    settings = [request.settings for request in own]
    top_k = [each.top_k if each.top_k < vocabulary and each.temperature else 0 for each in settings]
    rounds = max(map(_rounds_for, own))
    noise = np.ones((len(own), rounds * sum(_levels(vocabulary))))
    for numbers, request in zip(noise, own, strict=True):
        count = _rounds_for(request) * sum(_levels(vocabulary))
        if count:
            random_at(request.settings.seed, len(request.ids)).standard_exponential(out=numbers[:count])
    banned = [np.array(request.step.banned_ids, np.int64) for request in own]
    seen = [request.sampler.penalized(request.ids, vocabulary) for request in own]
    indexes: list[ArrayLike] = [
        drawn,
        others,
        [drawn.index(row) for row in described],
        _flat_indexes(banned, vocabulary),
        _flat_indexes(seen, vocabulary),
    ]
    penalties = np.repeat([request.sampler.penalty for request in own], [len(ids) for ids in seen])
    columns: list[Sequence[float]] = [
        [request.step.id_limit or vocabulary for request in own],
        top_k,
        [each.temperature and max(each.temperature, MIN_TEMPERATURE) for each in settings],
        [math.inf if each.top_p == 1 else each.top_p for each in settings],
        [each.min_p for each in settings],
    ]
    *whole, factors, table, stream = _upload_together([*indexes, penalties, columns, noise], logits.device)
    by_row = table.float().view(len(columns), len(own), 1)
    tensors = *(part.long() for part in whole), factors.float(), *by_row, stream.view(noise.shape)
    return _Inputs(max(top_k), rounds, *tensors)


def _rounds_for(request: PickRequest) -> int:
    if request.settings.temperature == 0:
        return 0
    return 1 if request.settings.top_p == 1 else ROUNDS


def _levels(vocabulary: int) -> tuple[int, int]:
    """The number of runs in a draw's first level, and their length."""
    run = math.isqrt(vocabulary)
    return -(-vocabulary // run), run


def _flat_indexes(ids_by_row: Sequence[NDArray[np.int64]], vocabulary: int) -> NDArray[np.int64]:
    """An id past the logits would be a fault of the device, which ends the worker, so it raises here."""
    if any(ids.max() >= vocabulary for ids in ids_by_row if len(ids)):
        raise IndexError(f"a token id is past the {vocabulary} logits")
    return np.concatenate([ids + row * vocabulary for row, ids in enumerate(ids_by_row)])


def _upload_together(arrays: Sequence[ArrayLike], device: torch.device) -> Sequence[Tensor]:
    """Returns the arrays flat, in float64, which holds any index exactly."""
    flat = [np.asarray(array, np.float64).ravel() for array in arrays]
    return upload_small(torch.from_numpy(np.concatenate(flat)), device).split([len(array) for array in flat])


def _download(tensors: dict[str, Tensor]) -> dict[str, NDArray[np.float64]]:
    joined = torch.cat([tensor.flatten().double() for tensor in tensors.values()]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors.values()])
    return {name: part.view(tensors[name].shape).numpy() for name, part in zip(tensors, parts, strict=True)}


def _pick(scores: Tensor, inputs: _Inputs) -> tuple[Tensor, Tensor]:
    """Returns each row's token, and whether it stands. It overwrites `scores` [rows, vocabulary]."""
    flat = scores.view(-1)
    scores.masked_fill_(torch.arange(scores.shape[1], device=scores.device) >= inputs.id_limit, -math.inf)
    flat.index_fill_(0, inputs.banned, -math.inf)
    if len(inputs.seen):
        seen = flat[inputs.seen]
        flat.index_copy_(0, inputs.seen, torch.where(seen > 0, seen / inputs.penalties, seen * inputs.penalties))
    best, likeliest = scores.max(1, keepdim=True)
    is_greedy = inputs.temperature == 0
    if not inputs.rounds:
        return likeliest[:, 0], is_greedy[:, 0]
    weights = ((scores - best) / inputs.temperature).exp_()
    if inputs.max_top_k:
        least = scores.topk(inputs.max_top_k).values.gather(1, (inputs.top_k.long() - 1).clamp(min=0))
        weights.masked_fill_(scores < least.masked_fill(inputs.top_k == 0, -math.inf), 0)
    tokens, accepted = _draw(weights, inputs)
    return torch.where(is_greedy, likeliest, tokens)[:, 0], (is_greedy | accepted)[:, 0]


def _draw(weights: Tensor, inputs: _Inputs) -> tuple[Tensor, Tensor]:
    """The rejection sampling of `Sampler`, for a fixed number of rounds. Both results are [rows, 1]."""
    rows, vocabulary = weights.shape
    runs, run = _levels(vocabulary)
    weights = F.pad(weights, (0, runs * run - vocabulary))
    nucleus = inputs.top_p * weights.sum(1, keepdim=True)
    counting = torch.arange(max(runs, run), device=weights.device)
    pool = weights * (weights >= inputs.min_p)
    totals = pool.view(rows, runs, run).sum(2)
    used = counting.new_zeros(rows, 1)  # of the row's noise
    tokens = counting.new_zeros(rows, 1)
    accepted = counting.new_zeros(rows, 1, dtype=torch.bool)
    for _ in range(inputs.rounds):
        start = run * (totals / inputs.noise.gather(1, used + counting[:runs])).argmax(1, keepdim=True)
        members = pool.gather(1, start + counting[:run])
        token = start + (members / inputs.noise.gather(1, used + runs + counting[:run])).argmax(1, keepdim=True)
        used = used + runs + (vocabulary - start).clamp(max=run)  # the last run may be short
        tokens = torch.where(accepted, tokens, token)
        pool = weights * (weights > weights.gather(1, token))
        totals = pool.view(rows, runs, run).sum(2)
        accepted = accepted | (totals.sum(1, keepdim=True) <= nucleus)  # never true of NaN
    return tokens, accepted


def _logprobs(logits: Tensor, tokens: Tensor, alternatives: int) -> dict[str, Tensor]:
    logprobs = logits.log_softmax(1)
    results = {"logprobs": logprobs.gather(1, tokens[:, None].clamp(max=logits.shape[1] - 1))[:, 0]}
    if alternatives:
        values, ids = logprobs.sort(dim=1, descending=True, stable=True)  # `topk` leaves the order of ties open
        results |= {"top_logprobs": values[:, :alternatives], "top_ids": ids[:, :alternatives]}
    return results


def _describe(token: int, host: dict[str, NDArray[np.float64]], index: int, alternatives: int) -> TokenLogprob:
    described = TokenLogprob(token_id=token, logprob=host["logprobs"][index])
    if alternatives:
        for id_, logprob in zip(host["top_ids"][index, :alternatives], host["top_logprobs"][index], strict=False):
            described.top.add(token_id=int(id_), logprob=logprob)
    return described
