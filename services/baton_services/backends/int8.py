"""Weights in 8 bits with a scale for each row, as torchao's tensors. Each product dequantizes its weight."""

import logging
import sys
from typing import Any

import torch
from torch import Tensor

for _noisy in ("torchao", "torch.utils._pytree"):  # about kernels and features that Baton does not use
    logging.getLogger(_noisy).setLevel(logging.ERROR)
if sys.modules.get("torchao") is None:  # the `baton` command blocks its import with None
    sys.modules.pop("torchao", None)

from torchao.quantization import Int8Tensor, PerRow  # noqa: E402


def quantized(weight: Tensor) -> Any:
    return Int8Tensor.from_hp(weight, PerRow())


def empty(shape: torch.Size, device: torch.device, dtype: torch.dtype) -> Any:
    values = torch.empty(shape, dtype=torch.int8, device=device)
    scales = torch.empty(*shape[:-1], 1, device=device)
    return Int8Tensor(values, scales, [1] * (len(shape) - 1) + [shape[-1]], dtype)


def fill(target: Any, weight: Tensor) -> None:
    source = quantized(weight.float())
    target.qdata.copy_(source.qdata)
    target.scale.copy_(source.scale)
