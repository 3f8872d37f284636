"""Paged attention over the KV store, for one rank's heads."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_services.kv.pages import PagedState
from baton_services.models.interfaces import Attend, AttentionParams
from baton_services.parallel.ranks import on_all_ranks

# Spans of one length that share an attention call: the slots of all their tokens [rows, length], where each one starts,
# that length, and the ranges of tokens whose attention is bidirectional.
Spans = tuple[Tensor, Sequence[int], int, Sequence[tuple[int, int]]]


@on_all_ranks
def paged_attention(pages: PagedState, grouped: Sequence[Spans]) -> Attend:
    groups = [_Group(pages, *spans) for spans in grouped]
    new_slots = torch.cat([group.new_slots for group in groups])
    sizes = [len(group.new_slots) for group in groups]

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        state, params = pages.state[layer], pages.attention_params[layer]
        state.index_copy_(1, new_slots, torch.stack([keys, values]))
        if len(groups) == 1:
            return groups[0].attend(queries, state, params)
        parts = zip(groups, queries.split(sizes), strict=True)
        return torch.cat([group.attend(own, state, params) for group, own in parts])

    return attend


class _Group:
    def __init__(
        self,
        pages: PagedState,
        slots: Tensor,
        starts: Sequence[int],
        count: int,
        bidirectional: Sequence[tuple[int, int]],
    ) -> None:
        self.new_slots = slots[:, -count:].flatten()
        self._starts, self._count, self._bidirectional = starts, count, bidirectional
        self._keys = torch.arange(slots.shape[1], device=slots.device)
        self._queries = slots.new_tensor(starts)[:, None] + self._keys[:count]  # [rows, count]
        self._gathered = torch.stack([slots, slots + pages.state.shape[2]]).flatten()  # keys, then values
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
