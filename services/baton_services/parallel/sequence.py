"""Sequence parallelism as in Ulysses: a rank has some tokens of all the heads, and attends with all tokens of some."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton_services.parallel.ranks import Collective, Ranks


def local_length(ranks: Ranks, tokens: int) -> int:
    return -(-tokens // ranks.sequence)


def own_tokens(ranks: Ranks, x: Tensor, length: int) -> Tensor:
    """This rank's `length` tokens of x [rows, tokens, ...]. Those past the end are zeros."""
    return pad_tokens(x[:, ranks.sequence_rank * length :][:, :length], length)


def pad_tokens(x: Tensor, length: int) -> Tensor:
    if x.shape[1] == length:
        return x
    return torch.cat([x, x.new_zeros(len(x), length - x.shape[1], *x.shape[2:])], dim=1)


def put_tokens(ranks: Ranks, whole: Tensor, own: Tensor) -> None:
    """The inverse of `own_tokens`."""
    place = whole[:, ranks.sequence_rank * own.shape[1] :][:, : own.shape[1]]
    place.copy_(own[:, : place.shape[1]])


def own_heads(ranks: Ranks, x: Tensor, dim: int) -> Tensor:
    """The heads along `dim` that this rank attends with."""
    return _by_rank(ranks, x.movedim(dim, -2)).select(-3, ranks.sequence_rank).movedim(-2, dim)


def to_heads(ranks: Ranks, qkv: Sequence[Tensor]) -> Sequence[Tensor]:
    """Each [rows, own tokens, heads, d] to [rows, all tokens, own heads, d], in one exchange."""
    if ranks.sequence == 1:
        return qkv
    parts = [_by_rank(ranks, x).permute(2, 0, 1, 3, 4) for x in qkv]  # [ranks, rows, own tokens, own heads, d]
    received = ranks.all_to_all(torch.cat(parts, dim=3))
    return received.transpose(0, 1).flatten(1, 2).split([part.shape[3] for part in parts], dim=2)


def to_tokens(ranks: Ranks, x: Tensor) -> Tensor:
    """[rows, all tokens, own heads, d] to [rows, own tokens, heads, d]."""
    if ranks.sequence == 1:
        return x
    received = ranks.all_to_all(x.unflatten(1, (ranks.sequence, -1)).transpose(0, 1))
    return received.permute(1, 2, 0, 3, 4).flatten(2, 3)


def attention_plan(ranks: Ranks, tokens: int, heads: int, kv_heads: int, d: int) -> list[Collective]:
    """The collectives of `to_heads` and `to_tokens`, for this many of a rank's own tokens in all its rows."""
    if ranks.sequence == 1:
        return []
    sent_heads = heads + 2 * max(kv_heads, ranks.sequence)
    return [("all_to_all", tokens * sent_heads * d), ("all_to_all", tokens * heads * d)]


def _by_rank(ranks: Ranks, x: Tensor) -> Tensor:
    """[..., heads, d] to [..., ranks, own heads, d]. With fewer heads than ranks, neighbours get the same one."""
    if x.shape[-2] < ranks.sequence:
        x = x.repeat_interleave(ranks.sequence // x.shape[-2], dim=-2)
    return x.unflatten(-2, (ranks.sequence, -1))
