"""The form in which a model keeps each of its weights: as floats, rounded by `--quantize`, or in 8 stored bits."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from baton.config.choices import Quantization
from baton.errors import summary, unusable
from baton_services.backends import fp8, int4
from baton_services.backends.experts import Experts
from baton_services.weights.build import BuildConfig
from baton_services.weights.scaled import Scaled, stored_weight
from baton_services.weights.slices import shard_of

# By a kernel's dimensions. Convolutions on channels-last activations would otherwise reorder it at every call.
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class AsStored:
    dtype: torch.dtype
    groups: int  # of scales in a row


Form = torch.dtype | Quantization | AsStored


def quantizer(build: BuildConfig) -> Any:
    """The module with `quantized`, `empty` and `fill` for the build's quantization."""
    if build.quantize == "fp8":
        return fp8
    if build.quantize == "int4":
        return int4
    from baton_services.backends import int8  # slow to import

    return int8


def quantized_bytes(shape: torch.Size, kind: Quantization | AsStored) -> int:
    if kind == "int4":
        return int4.weight_bytes(shape)
    groups = kind.groups if isinstance(kind, AsStored) else 1
    return shape.numel() + 4 * groups * shape[:-1].numel()  # the scales are float32


def weight_bytes(model: nn.Module, build: BuildConfig, scaled: Mapping[str, Scaled] | None = None) -> int:
    """`scaled` has the weights that the checkpoint stores in 8 bits."""
    return sum(
        weight.numel() * form.itemsize if isinstance(form, torch.dtype) else quantized_bytes(weight.shape, form)
        for _, _, weight, form in _forms(model, build.dtype, build.quantize, scaled or {})
    )


def allocate(model: nn.Module, build: BuildConfig, scaled: Mapping[str, Scaled]) -> None:
    size = weight_bytes(model, build, scaled) / 2**30
    try:
        for module, name, weight, form in _forms(model, build.dtype, build.quantize, scaled):
            module.register_parameter(name, nn.Parameter(_empty(weight.shape, form, build), requires_grad=False))
    except RuntimeError as error:
        raise unusable(f"{build.home} has no room for {size:.1f} GiB of weights ({summary(error)})") from error


def _forms(
    module: nn.Module,
    dtype: torch.dtype,
    quantize: Quantization | None,
    scaled: Mapping[str, Scaled],
    prefix: str = "",
    inside: bool = False,
) -> Iterator[tuple[nn.Module, str, Tensor, Form]]:
    """Yields each weight with its form. A module's `keeps_float32` or `quantizable` holds for all inside it."""
    if getattr(module, "keeps_float32", False):
        dtype, quantize, scaled = torch.float32, None, {}
    inside = inside or getattr(module, "quantizable", False)
    for name, weight in list(module.named_parameters(recurse=False)):
        form: Form = dtype
        if inside and weight.ndim > 1:
            keys = module.stored_names(prefix, name) if isinstance(module, Experts) else [prefix + name]
            stored = {
                AsStored(own.dtype, own.groups(shard_of(module))) if (own := scaled.get(key)) else None for key in keys
            }
            if len(stored) == 1:  # a stack of experts that are stored in different ways is widened
                form = stored.pop() or quantize or dtype
        yield module, name, weight, form
    for name, child in module.named_children():
        yield from _forms(child, dtype, quantize, scaled, f"{prefix}{name}.", inside)


def _empty(shape: torch.Size, form: Form, build: BuildConfig) -> Tensor:
    if isinstance(form, AsStored):
        qdata = torch.empty(shape, dtype=form.dtype, device=build.home)
        return stored_weight(qdata, torch.empty(*shape[:-1], form.groups, device=build.home), build.dtype)
    if isinstance(form, str):
        return quantizer(build).empty(shape, build.home, build.dtype)
    layout = CHANNELS_LAST.get(len(shape), torch.contiguous_format)
    return torch.empty(shape, device=build.home, dtype=form, memory_format=layout)
