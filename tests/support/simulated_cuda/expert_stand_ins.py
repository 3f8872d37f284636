"""torch's operations in place of the experts' and fp8's kernels, for the simulated devices.

Triton's interpreter would take half a second for each layer of each pass. Rows that a kernel skips are NaN here.
"""

from itertools import pairwise

import torch

from baton_services.backends import fp8, fused_experts
from baton_services.backends.experts import swiglu
from baton_services.backends.int4 import Int4Weight
from baton_services.backends.quantized import QuantizedWeight


def install():
    for stand_in in (sort_pairs, experts_up, experts_down, combine_pairs):
        getattr(fused_experts, stand_in.__name__).register_kernel("cpu", stand_in)
    fp8.quantize_rows.register_kernel("cpu", quantize_rows)


def sort_pairs(chosen, first, held):
    local = chosen.flatten() - first
    local = local.masked_fill(local < 0, held)
    return local.argsort(stable=True).int(), local.bincount(minlength=held)[:held].cumsum(0).int()


def _scaled(values, scale):
    if scale is None:
        return values.float()
    return (Int4Weight if values.dtype == torch.uint8 else QuantizedWeight).widen(values, scale, torch.float32)


def _products(x, stack, ends):
    y = torch.full((len(x), stack.shape[1]), torch.nan)
    for weight, (start, end) in zip(stack, pairwise([0, *ends.tolist()]), strict=True):
        y[start:end] = x[start:end] @ weight[:, : x.shape[1]].T  # 4-bit rows are padded
    return y


def experts_up(x, x_scale, stack, scale, pairs, ends, top_k, dtype):
    return swiglu(_products(_scaled(x, x_scale)[pairs // top_k], _scaled(stack, scale), ends)).to(dtype)


def experts_down(inner, inner_scale, stack, scale, pairs, ends, weights):
    by_row = _products(_scaled(inner, inner_scale), _scaled(stack, scale), ends)
    return (by_row[pairs.argsort()] * weights.view(-1, 1)).to(weights.dtype)


def combine_pairs(outputs, chosen, total, first, held):
    own = (first <= chosen) & (chosen < first + held)
    return (total + outputs.view(*chosen.shape, -1).where(own[:, :, None], 0).float().sum(1)).to(total.dtype)


def quantize_rows(x, ends):
    rows = fp8.quantized(x)
    return rows.qdata, rows.scale
