"""Attention over the KV store, for one rank's heads.

The plain back end gathers each row's history and calls torch. The fast one does so only for prefills, and its kernel
takes all the decoding rows at once. Both need a batch's decoding rows first, and the plain one needs them by length.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_services.kv.forward_batch import ForwardBatch
from baton_services.kv.row import BLOCK_SIZE
from baton_services.models.interfaces import Attend, AttentionParams

TRITON = "triton"
# The most state that a group of decoding rows gathers in a layer. On a CPU, this much stays in the processor's cache.
_CPU_GROUP_BYTES, _GPU_GROUP_BYTES = 2 << 20, 1 << 30
_PROGRAMS_PER_PROCESSOR = 8  # enough that some load while the others compute
_MIN_SPLITS = 4  # so that a long row among many short ones does not finish alone
_HOPPER_PROCESSORS = 132


def attend_through(backend: str, batch: ForwardBatch, state: Tensor, params: Sequence[AttentionParams]) -> Attend:
    """Returns an `Attend` that writes the batch's keys and values to `state` [layers, 2, slots, kv heads, d]."""
    decodes = sum(stop - start == 1 for start, stop, _ in batch.extents)
    groups: list[_Gathering | _InPlace]
    if backend == TRITON and decodes:
        groups = [_InPlace(batch, decodes)]
    else:
        groups = [_Gathering(batch, spans, state) for spans in _of_similar_lengths(batch, decodes, state)]
    groups += [_Gathering(batch, slice(index, index + 1), state) for index in range(decodes, len(batch.extents))]
    sizes = [group.tokens for group in groups]

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        own_state = state[layer]
        own_state.index_copy_(1, batch.slots, torch.stack([keys, values]))
        if len(groups) == 1:
            return groups[0].attend(queries, own_state, params[layer])
        parts = zip(groups, queries.split(sizes), strict=True)
        return torch.cat([group.attend(own, own_state, params[layer]) for group, own in parts])

    return attend


def _of_similar_lengths(batch: ForwardBatch, decodes: int, state: Tensor) -> Iterator[slice]:
    """Groups the decoding rows, so that little of what a group gathers is padding."""
    max_tokens = (_CPU_GROUP_BYTES if state.is_cpu else _GPU_GROUP_BYTES) // state[0, :, 0].nbytes
    lengths = [stop for _, stop, _ in batch.extents[:decodes]]
    first = 0
    for index, length in enumerate(lengths[1:], 1):
        if length * (index - first + 1) > max_tokens or length > 2 * lengths[first] + 64:
            yield slice(first, index)
            first = index
    if lengths:
        yield slice(first, decodes)


@cache
def _processors(device: torch.device) -> int:
    if device.type != "cuda":
        return _HOPPER_PROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


class _InPlace:
    """The batch's first rows, which decode. The kernel reads their blocks where they lie."""

    def __init__(self, batch: ForwardBatch, rows: int) -> None:
        from baton_services.backends.kernels import paged_attention as kernel

        self.tokens = rows
        self._kernel: Callable[..., Tensor] = kernel.paged_attention
        self._max_splits = kernel.MAX_SPLITS
        self._tables = batch.block_tables, batch.table_starts[:rows], batch.lengths[:rows]

    def attend(self, queries: Tensor, state: Tensor, params: AttentionParams) -> Tensor:
        _, _, kv_heads, d = state.shape
        splits = _PROGRAMS_PER_PROCESSOR * _processors(state.device) // (self.tokens * kv_heads)
        splits = min(max(splits, _MIN_SPLITS), self._max_splits)
        weighing = params.scale or d**-0.5, params.window, params.softcap, params.sinks
        return self._kernel(queries, state, *self._tables, BLOCK_SIZE, splits, *weighing)


class _Gathering:
    """Spans of one length that share an attention call on a copy of their rows' state. The longest row is last."""

    def __init__(self, batch: ForwardBatch, spans: slice, state: Tensor) -> None:
        extents = batch.extents[spans]
        last_start, longest, self._bidirectional = extents[-1]
        self._starts = [start for start, _, _ in extents]
        self._count = longest - last_start
        self.tokens = len(extents) * self._count
        lengths = batch.lengths[spans, None]
        self._keys = torch.arange(longest, device=state.device)
        self._queries = lengths - self._count + self._keys[: self._count]  # [rows, count]
        # A short row is padded with its own last token: unwritten memory may hold NaN, which no mask hides.
        positions = self._keys.minimum(lengths - 1)
        blocks = batch.block_tables.take(batch.table_starts[spans, None] + positions // BLOCK_SIZE)
        slots = blocks * BLOCK_SIZE + positions % BLOCK_SIZE
        self._gathered = torch.stack([slots, slots + state.shape[2]]).flatten()  # keys, then values
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, queries: Tensor, state: Tensor, params: AttentionParams) -> Tensor:
        """queries: [tokens, heads, d]; state: one layer's [2, slots, kv heads, d]."""
        rows = len(self._starts)
        _, _, kv_heads, d = state.shape
        gathered = state.flatten(0, 1).index_select(0, self._gathered)
        keys, values = gathered.view(2, rows, -1, kv_heads, d).transpose(2, 3)  # [rows, kv heads, length, d]
        window = params.window if params.window and params.window < len(self._keys) else None
        if params.softcap or params.sinks is not None:
            return _attend_unfused(queries, keys, values, self._mask(window, state), params)
        if self._count == 1:  # a KV head's queries stand in for tokens, so that its keys are read once
            mask = self._mask(window, state) if window or min(self._starts) < max(self._starts) else None
            grouped = queries.reshape(rows, kv_heads, -1, d)
            return F.scaled_dot_product_attention(grouped, keys, values, mask, scale=params.scale).reshape_as(queries)
        # A KV head is an entry of the batch, since CUDA's fused kernels do not all take grouped queries.
        grouped = queries.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)
        keys, values = (x.transpose(0, 1).expand(-1, grouped.shape[1], -1, -1) for x in (keys, values))
        mask = self._prefill_mask(window, state)
        output = F.scaled_dot_product_attention(grouped, keys, values, mask, 0, mask is None, scale=params.scale)
        return output.permute(2, 0, 1, 3).flatten(1, 2)

    def _prefill_mask(self, window: int | None, like: Tensor) -> Tensor | None:
        if window or self._bidirectional or (self._starts[0] and not like.is_cuda):
            return self._mask(window, like)
        if not self._starts[0]:
            return None
        from torch.nn.attention.bias import causal_lower_right  # slow to import

        return causal_lower_right(self._count, len(self._keys))  # flash attention takes no other mask

    def _mask(self, window: int | None, like: Tensor) -> Tensor:
        """[rows, 1, count, length], to add to the scores."""
        if window not in self._masks:
            age = self._queries[:, None, :, None] - self._keys
            masked = (age < 0) | (age >= (window or len(self._keys)))
            for start, stop in self._bidirectional:
                first, last = (max(0, edge - self._starts[0]) for edge in (start, stop))
                masked[:, :, first:last, start:stop].fill_(False)
            self._masks[window] = like.new_zeros(masked.shape).masked_fill_(masked, -math.inf)
        return self._masks[window]


def _attend_unfused(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, params: AttentionParams) -> Tensor:
    """Attention with a soft cap or sinks, which torch's fused kernels do not have."""
    rows, kv_heads, length, d = keys.shape
    grouped = queries.reshape(rows, mask.shape[2], kv_heads, -1, d)
    scores = torch.einsum("rqhgd,rhkd->rhgqk", grouped, keys).float() * (params.scale or d**-0.5)
    if params.softcap:
        scores = params.softcap * torch.tanh(scores / params.softcap)
    scores += mask[:, None]
    if params.sinks is not None:
        scores = torch.cat([scores, params.sinks.view(kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
    weights = scores.softmax(-1)[..., :length].to(values.dtype)
    return torch.einsum("rhgqk,rhkd->rqhgd", weights, values).reshape_as(queries)
