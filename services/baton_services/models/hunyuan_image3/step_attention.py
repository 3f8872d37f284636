"""Attention in a denoise step. Image tokens see their row's prefix and all its tokens; the leading ones are causal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_services.backends.lora import Scales
from baton_services.models.interfaces import Attend
from baton_services.parallel.ranks import on_all_ranks

# Up to this many bytes of padded state, copying it costs a CPU less than a call for each row does.
_PADDED_BYTES = 8 << 20


@on_all_ranks
@dataclass(frozen=True)
class Condition:
    prefix: Tensor  # [layers, 2, this rank's kv heads, prefix tokens, d]
    cos_sin: Tensor  # the rotation of a step's tokens
    leading: int
    scales: Scales


@on_all_ranks
def rotation_for(conditions: Sequence[Condition]) -> Tensor:
    return torch.cat([condition.cos_sin for condition in conditions])


@on_all_ranks
def attention_for(conditions: Sequence[Condition], leading: int, start: int, stop: int) -> Attend:
    first, tokens = conditions[0].prefix, len(conditions[0].cos_sin)
    length = max(condition.prefix.shape[3] for condition in conditions) + tokens
    per_position = first[:, :, :, 0].nbytes + tokens * first.itemsize  # the state and the mask
    if first.is_cpu and len(conditions) * length * per_position <= _PADDED_BYTES:
        return _padded(conditions, leading, range(start, stop), length)
    return partial(_row_by_row, conditions, leading)


def _by_row(x: Tensor, rows: int) -> Tensor:
    """[rows * tokens, heads, d] to [rows, heads, tokens, d]."""
    return x.unflatten(0, (rows, -1)).transpose(1, 2)


def _padded(conditions: Sequence[Condition], leading: int, layers: range, length: int) -> Attend:
    """One masked call for all the rows. A row is laid out as its step's tokens, its prefix, and padding."""
    first, rows, tokens = conditions[0].prefix, len(conditions), len(conditions[0].cos_sin)
    state = first.new_zeros(len(layers), 2, rows, first.shape[2], length, first.shape[4])
    mask = first.new_zeros(rows, 1, tokens, length)
    for row, condition in enumerate(conditions):
        end = tokens + condition.prefix.shape[3]
        state[:, :, row, :, tokens:end] = condition.prefix[layers.start : layers.stop]
        mask[row, :, :, end:] = -math.inf
    for i in range(leading):
        mask[:, :, i, i + 1 : tokens] = -math.inf

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        all_keys, all_values = state[layer - layers.start]
        all_keys[:, :, :tokens], all_values[:, :, :tokens] = _by_row(keys, rows), _by_row(values, rows)
        output = F.scaled_dot_product_attention(_by_row(queries, rows), all_keys, all_values, mask, enable_gqa=True)
        return output.transpose(1, 2).flatten(0, 1)

    return attend


def _row_by_row(conditions: Sequence[Condition], leading: int, layer: int, *qkv: Tensor) -> Tensor:
    """One call for each row with no mask, which keeps the fastest kernel.

    The few leading tokens are then computed again, causally.
    """
    attended = []
    for condition, queries, keys, values in zip(
        conditions, *(_by_row(x, len(conditions)).split(1) for x in qkv), strict=True
    ):
        prefix_keys, prefix_values = condition.prefix[layer, :, None]
        keys, values = torch.cat([prefix_keys, keys], dim=2), torch.cat([prefix_values, values], dim=2)
        output = F.scaled_dot_product_attention(queries, keys, values, enable_gqa=True)
        for i in range(leading):
            end = prefix_keys.shape[2] + i + 1
            output[:, :, i : i + 1] = F.scaled_dot_product_attention(
                queries[:, :, i : i + 1], keys[:, :, :end], values[:, :, :end], enable_gqa=True
            )
        attended.append(output[0].transpose(0, 1))
    return torch.cat(attended)
