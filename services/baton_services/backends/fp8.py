"""Weights in float8_e4m3 with a scale for each row.

Where the device multiplies fp8, a product rounds its input to fp8 too. Elsewhere it widens its weight.
"""

from typing import Any

import structlog
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.library import custom_op

from baton_services.backends.checked import Backends
from baton_services.backends.quantized import QuantizedWeight

log = structlog.get_logger()

DTYPE = torch.float8_e4m3fn
_LARGEST = torch.finfo(DTYPE).max
_SIDE_MULTIPLE = 16  # `torch._scaled_mm` takes no other weights


class Fp8Weight(QuantizedWeight):
    @staticmethod
    def widen(qdata: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        if not qdata.is_cpu:
            return QuantizedWeight.widen(qdata, scale, dtype)
        # A CPU converts fp8 one value at a time. The same bits in float16's places make the value divided by 256.
        halves = qdata.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000).view(torch.float16)
        return QuantizedWeight.widen(halves, 256 * scale, dtype)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self.native:
            return F.linear(x, self.widened(x.dtype), bias)
        values, scales = quantize_rows(x.reshape(-1, x.shape[-1]).contiguous(), None)
        # With a scale for each row, bfloat16 is the one result that every version of CUDA's kernel gives.
        narrow_bias = None if bias is None else bias.bfloat16()
        y = torch._scaled_mm(
            values, self.qdata.T, scales, self.scale.T, narrow_bias, out_dtype=torch.bfloat16, use_fast_accum=True
        )
        return y.to(x.dtype).view(*x.shape[:-1], y.shape[-1])


@custom_op("baton::quantize_rows", mutates_args=())
def quantize_rows(x: Tensor, ends: Tensor | None) -> tuple[Tensor, Tensor]:
    """The fp8 values and the scales of a contiguous matrix. With `ends`, only the rows before its last are written."""
    from baton_services.backends.kernels import fp8

    values, scales = _empty_rows(x, ends)
    fp8.quantize_rows(x, ends, values, scales)
    return values, scales


@quantize_rows.register_fake
def _empty_rows(x: Tensor, ends: Tensor | None) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=DTYPE), x.new_empty(x.shape[0], 1, dtype=torch.float32)


def quantized(weight: Tensor) -> Fp8Weight:
    wide = weight.to(torch.float32, copy=True)
    scale = torch.linalg.vector_norm(wide, torch.inf, dim=-1, keepdim=True).clamp_(min=1e-12) / _LARGEST
    return Fp8Weight(wide.div_(scale).to(DTYPE), scale, weight.dtype)


def empty(shape: torch.Size, device: torch.device, dtype: torch.dtype) -> Fp8Weight:
    return Fp8Weight(torch.empty(shape, dtype=DTYPE, device=device), torch.empty(*shape[:-1], 1, device=device), dtype)


def fill(target: Any, weight: Tensor) -> None:
    source = quantized(weight)
    target.qdata.copy_(source.qdata)
    target.scale.copy_(source.scale)


def has_products(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def narrowest_dtype(network: nn.Module, dtype: torch.dtype) -> torch.dtype:
    """The dtype whose rounding to expect of the network. fp8 products turn a last bit into an error like bfloat16's."""
    return torch.bfloat16 if any(getattr(weight, "native", False) for weight in network.parameters()) else dtype


def choose_products(network: nn.Module, backends: Backends, device: torch.device | None = None) -> None:
    """Makes the products of the network's fp8 weights native, if the device can and passes the check.

    `device` is where they run, if that is not where they are kept.
    """
    weights = [weight for weight in network.parameters() if isinstance(weight, Fp8Weight)]
    if not weights:
        return
    device = device or weights[0].device
    by_rows = [weight for weight in weights if weight.scale.shape[-1] == 1]
    able = [weight for weight in by_rows if not any(side % _SIDE_MULTIPLE for side in weight.shape[-2:])]
    one_of_each_shape = {weight.shape: weight for weight in able}.values()

    def trial(native: bool) -> Tensor:
        products = [_trial_product(weight, native, device) for weight in one_of_each_shape]
        return torch.cat(products, dim=1)

    fast = {"scaled_mm": True} if able and has_products(device) else {}
    if backends.choose("fp8 products", trial, False, fast, torch.bfloat16):
        for weight in able:
            weight.native = True
    else:
        log.warning("fp8 only saves memory here, since each product widens its weight", device=str(device))


def _trial_product(weight: Fp8Weight, native: bool, device: torch.device) -> Tensor:
    """Its input is exact in fp8, so that rounding it changes nothing."""
    values, scale = (weight.qdata[0], weight.scale[0]) if weight.ndim == 3 else (weight.qdata, weight.scale)
    rows = quantized(torch.randn(8, weight.shape[-1], generator=torch.Generator().manual_seed(0)))
    x = rows.qdata.float() / 2.0 ** torch.arange(4, 12)[:, None]
    return Fp8Weight(values.to(device), scale.to(device), weight.dtype, native).linear(x.to(device, weight.dtype))
