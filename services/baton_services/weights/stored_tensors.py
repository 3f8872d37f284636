"""The tensors of safetensors files. A quantized weight and its scales count as one."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from baton.config.hub import Header
from baton.errors import unusable
from baton_services.weights import bnb
from baton_services.weights.files import check_float, open_safetensors
from baton_services.weights.scaled import Scaled, find_scaled, stored_weight

FLOAT8 = "float8"  # with no scales
_METHODS = ("bitsandbytes", "torchao", "fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
_COMFY_FORMATS = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise")
_COMFY_MARK, _COMFY_KEYS = "comfy_quant", ("format", "full_precision_matrix_mult")
_TORCHAO_TYPES = ("Int8Tensor", "Float8Tensor", "IntxUnpackedToInt8Tensor")  # each is values times scales


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    read: Callable[[], Tensor]  # returns a `QuantizedWeight` if there is a `format`
    format: str = ""  # of the quantization
    nbytes: int = 0  # in memory, while it stays quantized


class Shards:
    """One or more safetensors files. A file on the hub is downloaded when one of its tensors is read."""

    def __init__(self, title: str, files: Iterable[tuple[Header, Callable[[], Path]]]) -> None:
        self.title = title
        self.header: Header = {}
        self._fetch: dict[str, Callable[[], Path]] = {}
        for header, fetch in files:
            self.header |= header
            self._fetch |= dict.fromkeys(header, cache(fetch))

    def read(self, name: str) -> Tensor:
        with open_safetensors(self._fetch[name]()) as file:
            return file.get_tensor(name)

    def metadata(self, name: str) -> dict[str, str]:
        """That of the file which has this tensor."""
        with open_safetensors(self._fetch[name]()) as file:
            return file.metadata() or {}


def check_method(quantization: Mapping[str, Any], title: str) -> None:
    """Checks a `quantization_config`. The first ones of bitsandbytes name no method."""
    method = quantization.get("quant_method", "bitsandbytes")
    if method not in _METHODS:
        raise unusable(f"{title} is quantized with {method}; Baton reads {', '.join(_METHODS)} and GGUF")
    if quantization.get("transform_config"):
        raise unusable(f"{title} is quantized with rotated weights (transform_config), which Baton does not apply")


def stored_tensors(shards: Shards, names: Iterable[str], quantization: Mapping[str, Any]) -> dict[str, Stored]:
    left = {name: shards.header[name] for name in names}
    found = _take_4bit(shards, left) | _take_torchao(shards, left)
    found |= _take_scaled(shards, left, quantization)
    for name, (dtype, shape) in left.items():
        if name.endswith(".weight"):
            check_float(shards.title, name, dtype)
        found[name] = Stored(tuple(shape), partial(shards.read, name))
    return found


def _take_4bit(shards: Shards, left: Header) -> dict[str, Stored]:
    found = {}
    for state in [name for name in left if bnb.STATE in name]:
        name, _, kind = state.partition(bnb.STATE)
        parts = [own for own in (state, *(f"{name}.{part}" for part in bnb.PARTS)) if left.pop(own, None)]
        del left[name]
        shape = tuple(_json(shards.read(state))["shape"])
        nbytes = math.prod(shape) // 2 + 4 * math.prod(shards.header[f"{name}.absmax"][1])
        found[name] = Stored(shape, partial(bnb.read_weight, name, parts, shards.read), kind, nbytes)
    return found


def _take_torchao(shards: Shards, left: Header) -> dict[str, Stored]:
    """torchao saves a layer's `weight` as `_weight_qdata`, `_weight_scale` and so on."""
    found = {}
    for layer in [name.removesuffix("._weight_qdata") for name in left if name.endswith("._weight_qdata")]:
        stem = f"{layer}._weight_"
        (dtype, shape), (_, scales) = left.pop(stem + "qdata"), left.pop(stem + "scale")
        for part in ("zero_point", "act_quant_scale", "act_quant_zero_point"):  # activations are not rounded
            left.pop(stem + part, None)
        nbytes = math.prod(shape) + 4 * shape[0] * scales[-1]
        read = partial(_read_torchao, shards, layer)
        found[f"{layer}.weight"] = Stored(tuple(shape), read, "int8" if dtype == "I8" else "fp8", nbytes)
    return found


def _read_torchao(shards: Shards, layer: str) -> Tensor:
    stem = f"{layer}._weight_"
    kind = json.loads(shards.metadata(stem + "qdata").get(f"{layer}.weight", "{}")).get("_type")
    if kind not in _TORCHAO_TYPES:
        raise unusable(f"{shards.title}: {layer} is torchao's {kind}; Baton reads {', '.join(_TORCHAO_TYPES)}")
    if stem + "zero_point" in shards.header and shards.read(stem + "zero_point").any():
        raise unusable(f"{shards.title}: {layer} has zero points; Baton reads torchao's symmetric weights")
    values, scale = shards.read(stem + "qdata"), shards.read(stem + "scale").float()
    return stored_weight(values, scale.repeat_interleave(len(values) // len(scale), dim=0), torch.float32)


def _take_scaled(shards: Shards, left: Header, quantization: Mapping[str, Any]) -> dict[str, Stored]:
    found = {}
    for name, scaled in find_scaled(left, quantization).items():
        shape, mark = tuple(left.pop(name)[1]), name.removesuffix("weight") + _COMFY_MARK
        for companion in (*scaled.companions, mark):
            left.pop(companion, None)
        nbytes = math.prod(shape) + 4 * shape[0] * scaled.groups()
        kind = "" if len(shape) != 2 else scaled.kind if scaled.scale else FLOAT8
        found[name] = Stored(shape, partial(_read_scaled, shards, name, scaled), kind, nbytes)
    for name in [name for name in left if name.rpartition(".")[2] == "scaled_fp8"]:  # ComfyUI's older mark
        del left[name]
    return found


def _read_scaled(shards: Shards, name: str, scaled: Scaled) -> Tensor:
    layer = name.removesuffix(".weight")
    settings = _json(shards.read(mark)) if (mark := f"{layer}.{_COMFY_MARK}") in shards.header else {}
    in_header = json.loads(shards.metadata(name).get("_quantization_metadata", "{}")).get("layers", {})
    for own in (settings, *in_header.values()):
        # A further key, such as `convrot`, changes what the values mean.
        extras = [key for key, value in own.items() if value and key not in _COMFY_KEYS]
        if extras or own.get("format", _COMFY_FORMATS[0]) not in _COMFY_FORMATS:
            raise unusable(f"{shards.title} is quantized as {own}; Baton reads ComfyUI's {', '.join(_COMFY_FORMATS)}")
    return scaled.weight(shards.read(name), shards.read, torch.float32)


def _json(text: Tensor) -> Any:
    return json.loads(text.numpy().tobytes())
