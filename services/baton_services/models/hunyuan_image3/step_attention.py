"""Attention in a denoise step. Image tokens see their row's prefix and all its tokens; the leading ones are causal."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_services.backends.dense_attention import DenseAttention, plain_attention
from baton_services.backends.lora import Scales

# (layer, queries, keys, values [rows, heads, tokens, d]) -> [rows, tokens, heads, d]
AttendRows = Callable[[int, Tensor, Tensor, Tensor], Tensor]

# Up to this many bytes of padded state, copying it costs a CPU less than a call for each row does.
_PADDED_BYTES = 8 << 20


@dataclass(frozen=True)
class Condition:
    prefix: Tensor  # [layers, 2, the kv heads that this rank attends with, prefix tokens, d]
    cos_sin: Tensor  # the rotation of a step's tokens
    leading: int
    scales: Scales


def attention_for(conditions: Sequence[Condition], layers: range, attention: DenseAttention) -> AttendRows:
    first, tokens = conditions[0].prefix, len(conditions[0].cos_sin)
    length = max(condition.prefix.shape[3] for condition in conditions) + tokens
    per_position = first[:, :, :, 0].nbytes + tokens * first.itemsize  # the state and the mask
    if first.is_cpu and len(conditions) * length * per_position <= _PADDED_BYTES:
        return _padded(conditions, layers, length)
    return partial(_row_by_row, conditions, attention)


def _padded(conditions: Sequence[Condition], layers: range, length: int) -> AttendRows:
    """One masked call for all the rows. A row is laid out as its step's tokens, its prefix, and padding."""
    first, rows, tokens = conditions[0].prefix, len(conditions), len(conditions[0].cos_sin)
    state = first.new_zeros(len(layers), 2, rows, first.shape[2], length, first.shape[4])
    mask = first.new_zeros(rows, 1, tokens, length)
    for row, condition in enumerate(conditions):
        end = tokens + condition.prefix.shape[3]
        state[:, :, row, :, tokens:end] = condition.prefix[layers.start : layers.stop]
        mask[row, :, :, end:] = -math.inf
    for i in range(conditions[0].leading):
        mask[:, :, i, i + 1 : tokens] = -math.inf

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        all_keys, all_values = state[layer - layers.start]
        all_keys[:, :, :tokens], all_values[:, :, :tokens] = keys, values
        return F.scaled_dot_product_attention(queries, all_keys, all_values, mask, enable_gqa=True).transpose(1, 2)

    return attend


def _row_by_row(conditions: Sequence[Condition], attention: DenseAttention, layer: int, *qkv: Tensor) -> Tensor:
    """One call for each row with no mask, which keeps the fastest kernel.

    The few leading tokens are then computed again, causally.
    """
    attended = []
    for condition, queries, keys, values in zip(conditions, *(x.split(1) for x in qkv), strict=True):
        prefix_keys, prefix_values = condition.prefix[layer, :, None]
        keys, values = torch.cat([prefix_keys, keys], dim=2), torch.cat([prefix_values, values], dim=2)
        output = attention(queries, keys, values)
        for i in range(condition.leading):
            end = prefix_keys.shape[2] + i + 1
            output[:, :, i : i + 1] = plain_attention(queries[:, :, i : i + 1], keys[:, :, :end], values[:, :, :end])
        attended.append(output.transpose(1, 2))
    return torch.cat(attended)
