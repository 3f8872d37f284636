"""Weights in 4 bits. Each group of 64 columns of a row has 16 even steps, from its least value to its greatest.

torchao's 4-bit tensors are packed for one device's kernel, so they cannot compute on both the host and a GPU.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_services.backends.quantized import QuantizedWeight

GROUP = 64
_TOP = 15


class Int4Weight(QuantizedWeight):
    """Its rows are padded to whole groups.

    qdata: uint8 [..., out, groups * 32], with the first half of a group in the low bits and the second in the high.
    scale: bfloat16 [..., out, groups, 2], which are a group's step and its least value.
    """

    @staticmethod
    def widen(qdata: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        pairs = qdata.unflatten(-1, (-1, GROUP // 2))
        step, least = scale.to(dtype).split(1, dim=-1)
        return torch.addcmul(least, torch.cat([pairs & _TOP, pairs >> 4], dim=-1), step).flatten(-2)


def quantized(weight: Tensor) -> Int4Weight:
    width = weight.shape[-1]
    rows = weight.to(torch.float32, copy=True).flatten(0, -2)
    if padding := -width % GROUP:  # copies of the last column leave its group's range as it is
        rows = F.pad(rows, (0, padding), mode="replicate")
    groups = rows.reshape(*weight.shape[:-1], -1, GROUP)
    least, greatest = groups.aminmax(dim=-1, keepdim=True)
    least = least.bfloat16()  # the codes are chosen for the rounded scales
    step = ((greatest - least) / _TOP).clamp_(min=1e-12).bfloat16()
    low, high = groups.sub_(least).div_(step).round_().clamp_(0, _TOP).to(torch.uint8).chunk(2, dim=-1)
    return Int4Weight((low | high << 4).flatten(-2), torch.cat([step, least], dim=-1), weight.dtype, width=width)


def empty(shape: torch.Size, device: torch.device, dtype: torch.dtype) -> Int4Weight:
    groups = -(-shape[-1] // GROUP)
    qdata = torch.empty(*shape[:-1], groups * GROUP // 2, dtype=torch.uint8, device=device)
    scale = torch.empty(*shape[:-1], groups, 2, dtype=torch.bfloat16, device=device)
    return Int4Weight(qdata, scale, dtype, width=shape[-1])


def fill(target: Any, weight: Tensor) -> None:
    source = quantized(weight)
    target.qdata.copy_(source.qdata)
    target.scale.copy_(source.scale)


def weight_bytes(shape: torch.Size) -> int:
    return shape[:-1].numel() * -(-shape[-1] // GROUP) * (GROUP // 2 + 4)
