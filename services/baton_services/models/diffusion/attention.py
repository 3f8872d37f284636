"""The attention inside diffusers' blocks, in place of each family's own processor.

It takes the families' RoPE in one form, which the compiler can fuse with the norms. Who sees whom is left to one opaque
operation, so a compiled block is the same for any padding and any number of ranks.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from baton_services.backends.dense_attention import DenseAttention
from baton_services.parallel import sequence
from baton_services.parallel.ranks import Ranks

# (queries, keys, values [rows, this rank's tokens, heads, d]) -> like the queries
AttendRows = Callable[[Tensor, Tensor, Tensor], Tensor]

# diffusers' blocks cannot pass a function down to their attention, and a compiled one takes only tensors.
_attend_rows: ContextVar[AttendRows] = ContextVar("attend_rows")


@contextmanager
def attending(
    ranks: Ranks,
    attention: DenseAttention,
    keys_of_rows: Sequence[Tensor | None],
    references: Sequence[Sequence[Iterator[Tensor]]] = (),
) -> Iterator[None]:
    """Sets the attention for the blocks that run within. A row with padding has the indexes of its other tokens.

    A row also attends to its `references`. Each yields keys and values [2, tokens, heads, d] for one block at a time.
    """

    def attend_rows(*own: Tensor) -> Tensor:
        queries, keys, values = sequence.to_heads(ranks, own)
        if all(kept is None for kept in keys_of_rows) and not any(references):
            return sequence.to_tokens(ranks, dense(queries, keys, values))
        rows = zip(queries.split(1), keys.split(1), values.split(1), strict=True)
        return sequence.to_tokens(ranks, torch.cat([attend_row(row, *qkv) for row, qkv in enumerate(rows)]))

    def attend_row(row: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if (kept := keys_of_rows[row]) is not None:  # left out and not masked, which would rule the fastest kernels out
            keys, values = keys[:, kept], values[:, kept]
        if references and references[row]:
            pictures = [next(picture) for picture in references[row]]
            keys = torch.cat([*(kv[:1] for kv in pictures), keys], dim=1)
            values = torch.cat([*(kv[1:] for kv in pictures), values], dim=1)
        return dense(queries, keys, values)

    def dense(*qkv: Tensor) -> Tensor:
        return attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)

    before = _attend_rows.set(attend_rows)
    try:
        yield
    finally:
        _attend_rows.reset(before)


@torch.library.custom_op("baton::joint_attention", mutates_args=())
def _opaque_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return _attend_rows.get()(queries, keys, values).contiguous()


@_opaque_attention.register_fake
def _(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return queries.new_empty(queries.shape)


def project(layer: Any, x: Tensor, added: bool = False) -> list[Tensor]:
    """Normalized queries, keys and values [rows, tokens, heads, d]. The `added` weights are the text's own."""
    if added:
        parts = [
            (layer.add_q_proj, layer.norm_added_q),
            (layer.add_k_proj, layer.norm_added_k),
            (layer.add_v_proj, None),
        ]
    else:
        parts = [(layer.to_q, layer.norm_q), (layer.to_k, layer.norm_k), (layer.to_v, None)]
    projected = [(linear(x).unflatten(2, (layer.heads, -1)), norm) for linear, norm in parts]
    return [y if norm is None else norm(y).to(x.dtype) for y, norm in projected]


def attend(qkv: Sequence[Tensor], rope: Tensor, by_halves: bool = False) -> Tensor:
    """Returns [rows, tokens, width]. rope: float32 [rows, tokens, d / 2, 2], each angle's cosine and sine.

    An angle turns two neighbouring channels, or `by_halves` one in each half of the head.
    """
    queries, keys, values = qkv
    attention = _opaque_attention if torch.compiler.is_compiling() else _attend_rows.get()
    return attention(_rotate(queries, rope, by_halves), _rotate(keys, rope, by_halves), values).flatten(2)


def attend_two_streams(layer: Any, text: Tensor, image: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    """For a block in which the text has weights of its own. Returns the image's output first, as diffusers does."""
    pairs = zip(project(layer, text, added=True), project(layer, image), strict=True)
    qkv = [torch.cat(pair, dim=1) for pair in pairs]
    text, image = attend(qkv, rope).split([text.shape[1], image.shape[1]], dim=1)
    return layer.to_out[0](image.contiguous()), layer.to_add_out(text.contiguous())


def _rotate(x: Tensor, rope: Tensor, by_halves: bool) -> Tensor:
    if not (by_halves or torch.compiler.is_compiling()):  # one pass in eager mode, but the compiler cannot fuse it
        pairs = torch.view_as_complex(x.float().unflatten(3, (-1, 2)))
        return torch.view_as_real(pairs * torch.view_as_complex(rope)[:, :, None]).flatten(3).to(x.dtype)
    cos, sin = rope[:, :, None].unbind(4)
    axis = 3 if by_halves else 4
    first, second = x.unflatten(3, (2, -1) if by_halves else (-1, 2)).unbind(axis)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(3).to(x.dtype)
