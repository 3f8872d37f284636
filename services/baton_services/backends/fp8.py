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

log = structlog.get_logger()
aten = torch.ops.aten

DTYPE = torch.float8_e4m3fn
_LARGEST = torch.finfo(DTYPE).max
_SIDE_MULTIPLE = 16  # `torch._scaled_mm` takes no other weights


class Fp8Weight(Tensor):
    """Stands for `qdata * scale` in `F.linear`. It reports the model's dtype, which layers and adapters read."""

    qdata: Tensor  # [..., out, in]
    scale: Tensor  # float32 [..., out, 1]
    native: bool  # its products are in fp8

    @staticmethod
    def __new__(cls: Any, qdata: Tensor, scale: Tensor, dtype: torch.dtype, native: bool = False) -> "Fp8Weight":
        return Tensor._make_wrapper_subclass(cls, qdata.shape, dtype=dtype, device=qdata.device)

    def __init__(self, qdata: Tensor, scale: Tensor, dtype: torch.dtype, native: bool = False) -> None:
        self.qdata, self.scale, self.native = qdata, scale, native

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Fp8Weight({list(self.shape)}, {self.dtype}, native={self.native})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["qdata", "scale"], (self.dtype, self.native)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], context: Any, size: Any, stride: Any) -> "Fp8Weight":
        return Fp8Weight(parts["qdata"], parts["scale"], *context)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is F.linear:
            return linear(*arguments, **(options or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **(options or {}))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any, options: Any) -> Any:  # type: ignore[override]
        weight, *rest = arguments
        if function is aten.detach.default or (function is aten.select.int and rest[0] == 0):
            return Fp8Weight(function(weight.qdata, *rest), function(weight.scale, *rest), weight.dtype, weight.native)
        if function.overloadpacket is aten.to:  # in inference mode, even a move that changes nothing comes here
            return function.decompose(*arguments, **(options or {}))
        if function is aten._has_compatible_shallow_copy_type.default:  # `Module.to` asks
            return False
        raise NotImplementedError(f"an fp8 weight does not support {function}")


def linear(x: Tensor, weight: Fp8Weight, bias: Tensor | None = None) -> Tensor:
    if weight.native:
        values, scales = quantize_rows(x.reshape(-1, x.shape[-1]).contiguous(), None)
        # With a scale for each row, bfloat16 is the one result that every version of CUDA's kernel gives.
        narrow_bias = None if bias is None else bias.bfloat16()
        y = torch._scaled_mm(
            values, weight.qdata.T, scales, weight.scale.T, narrow_bias, out_dtype=torch.bfloat16, use_fast_accum=True
        )
        return y.to(x.dtype).view(*x.shape[:-1], y.shape[-1])
    return F.linear(x, _widened(weight).to(x.dtype), bias)


def _widened(weight: Fp8Weight) -> Tensor:
    if not weight.qdata.is_cpu:
        return weight.qdata.float().mul_(weight.scale)
    # A CPU converts fp8 one value at a time. The same bits in float16's places make the value divided by 256.
    halves = weight.qdata.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000).view(torch.float16)
    return halves.float().mul_(256 * weight.scale)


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
    source = quantized(weight.to(target.device))
    target.qdata.copy_(source.qdata)
    target.scale.copy_(source.scale)


def has_products(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def narrowest_dtype(network: nn.Module, dtype: torch.dtype) -> torch.dtype:
    """The dtype whose rounding to expect of the network. fp8 products turn a last bit into an error like bfloat16's."""
    return torch.bfloat16 if any(getattr(weight, "native", False) for weight in network.parameters()) else dtype


def choose_products(network: nn.Module, backends: Backends) -> None:
    """Makes the products of the network's fp8 weights native, if their device can and passes the check."""
    weights = [weight for weight in network.parameters() if isinstance(weight, Fp8Weight)]
    if not weights:
        return
    able = [weight for weight in weights if not any(side % _SIDE_MULTIPLE for side in weight.shape[-2:])]
    one_of_each_shape = {weight.shape: weight for weight in able}.values()

    def trial(native: bool) -> Tensor:
        products = [_trial_product(weight, native) for weight in one_of_each_shape]
        return torch.cat(products, dim=1)

    fast = {"scaled_mm": True} if able and has_products(weights[0].device) else {}
    if backends.choose("fp8 products", trial, False, fast, torch.bfloat16):
        for weight in able:
            weight.native = True
    else:
        log.warning("fp8 only saves memory here, since each product widens its weight", device=str(weights[0].device))


def _trial_product(weight: Fp8Weight, native: bool) -> Tensor:
    """Its input is exact in fp8, so that rounding it changes nothing."""
    values, scale = (weight.qdata[0], weight.scale[0]) if weight.ndim == 3 else (weight.qdata, weight.scale)
    rows = quantized(torch.randn(8, weight.shape[-1], generator=torch.Generator().manual_seed(0)))
    x = rows.qdata.float() / 2.0 ** torch.arange(4, 12)[:, None]
    return linear(x.to(weight.device, weight.dtype), Fp8Weight(values, scale, weight.dtype, native))
