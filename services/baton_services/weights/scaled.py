"""Weights that a checkpoint stores in 8 bits, and the tensors beside them that give their scales."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import BaseModel, PositiveInt, ValidationError
from torch import Tensor

from baton.errors import explain, unusable
from baton_services.backends import fp8
from baton_services.backends.quantized import QuantizedWeight
from baton_services.weights.slices import Shard

_DTYPES = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "I8": torch.int8}
_DTYPES |= {"F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz}
_SCALE_DTYPES = ("F64", "F32", "F16", "BF16")
# Each multiplies the stored values, `weight_scale_inv` too. bitsandbytes' `SCB` is 127 times the scale.
_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight", "SCB")
_ZEROS = ("weight_zero_point", "weight_format")  # all zero in a symmetric weight that is stored by rows
# These are for rounding activations and key/value state, which stay in the model's dtype.
_UNUSED = ("input_scale", "scale_input", "input_zero_point", "output_scale", "k_scale", "v_scale")
COMPANIONS = (*_SCALES, *_ZEROS, *_UNUSED)  # the last parts of their names
_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "bitsandbytes")
_USUAL_BLOCK = (128, 128)

Block = tuple[int, int]  # the rows and the columns that share a scale
Read = Callable[[str], Tensor]  # gives a stored tensor by its name


class _Weights(BaseModel):
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    group_size: int | None = None  # -1 is a whole row


class _Group(BaseModel):
    weights: _Weights | None = None


class _Config(BaseModel):
    """The keys of a `quantization_config` that change what the tensors mean."""

    quant_method: str | None = None
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    config_groups: dict[str, _Group | list[str]] | None = None
    transform_config: dict[str, Any] | None = None

    @property
    def blocks(self) -> set[Block]:
        schemes = [
            own.weights for own in (self.config_groups or {}).values() if isinstance(own, _Group) and own.weights
        ]
        blocks = [self.weight_block_size, *(own.block_structure for own in schemes)]
        blocks += [(1, own.group_size) for own in schemes if own.group_size and own.group_size > 0]
        return {block for block in blocks if block} or {_USUAL_BLOCK}


@dataclass(frozen=True)
class Scaled:
    """How one weight is stored."""

    dtype: torch.dtype
    shape: tuple[int, int]  # with any further axes joined to the columns
    scale: str | None  # the name of its scales. A plain float8 cast has none
    block: Block
    companions: tuple[str, ...]  # the names of all the tensors that belong to it

    @property
    def kind(self) -> str:
        return "int8" if self.dtype == torch.int8 else "fp8"

    def groups(self, shard: Shard | None = None) -> int:
        """The number of scales that a row has in memory."""
        return len(self._group_starts(shard))

    def _group_starts(self, shard: Shard | None) -> list[int]:
        """The first column of each group. The groups are equally wide, and none crosses the edge of a block."""
        runs = shard.runs if shard and shard.dim else (range(self.shape[1]),)
        if self.block[1] >= self.shape[1]:
            return [0]
        width = math.gcd(self.block[1], *(edge for run in runs for edge in (run.start, run.stop)))
        return [start for run in runs for start in run[::width]]

    def weight(self, values: Tensor, read: Read, dtype: torch.dtype, shard: Shard | None = None) -> Any:
        """A `QuantizedWeight` of the stored values, or of the shard's. What is not a matrix is widened at once."""
        for name in self.companions:
            if name.endswith(_ZEROS) and read(name).float().any():
                raise unusable(f"{name} is not zero, and Baton reads only symmetric weights that are stored by rows")
        rows = torch.arange(self.shape[0])
        if shard and not shard.dim:
            rows = shard.take(rows)
        columns = torch.tensor(self._group_starts(shard))
        scale = self._scales(read)[rows // self.block[0]][:, columns // self.block[1]]
        weight = stored_weight(values.reshape(len(rows), -1), scale.to(values.device), dtype)
        return weight if values.ndim == 2 else weight.widened(dtype).reshape(values.shape)

    def _scales(self, read: Read) -> Tensor:
        """float32, with one for each block."""
        if self.scale is None:
            return torch.ones(1, 1)
        scales = read(self.scale).float().reshape(_counts(self.shape, self.block))
        if not scales.isfinite().all():
            raise unusable(f"{self.scale} holds a scale that is not a finite number")
        return scales / 127 if self.scale.endswith("SCB") else scales


def stored_weight(qdata: Tensor, scale: Tensor, dtype: torch.dtype) -> QuantizedWeight:
    return (fp8.Fp8Weight if qdata.dtype == fp8.DTYPE else QuantizedWeight)(qdata, scale, dtype)


def fills_its_range(values: Tensor) -> bool:
    """Whether a float8 matrix was scaled up to its dtype's largest value, which is 240 or more.

    Of unscaled trained weights, only T5's come near that.
    """
    # As signed bytes the greatest is the largest positive value, and as unsigned ones the most negative.
    # A temporary copy for each weight would leave gaps in the heap.
    extremes = [values.view(kind).max().view(values.dtype).float() for kind in (torch.int8, torch.uint8)]
    return any(own.abs() >= 200 for own in extremes)


def find_scaled(header: Mapping[str, tuple[str, list[int]]], quantization_config: Any = None) -> dict[str, Scaled]:
    """Finds the float8 matrices, and the 8-bit weights that have scales. The caller refuses what is left over."""
    narrow = [name for name, (dtype, _) in header.items() if dtype in _DTYPES and name.rpartition(".")[2] == "weight"]
    if not narrow:
        return {}
    config, found = _parse(quantization_config), {}
    for name in narrow:
        layer, dtype, shape = name.removesuffix("weight"), _DTYPES[header[name][0]], header[name][1]
        scales = [layer + ending for ending in _SCALES if layer + ending in header]
        companions = tuple(layer + ending for ending in COMPANIONS if layer + ending in header)
        matrix = math.prod(shape[:1]), math.prod(shape[1:])
        if len(scales) > 1:
            raise unusable(f"{name} has two scales, {scales[0]} and {scales[1]}")
        if scales:
            block = _block(name, shape, scales[0], *header[scales[0]], config)
            found[name] = Scaled(dtype, matrix, scales[0], block, companions)
        elif len(shape) == 2 and dtype.is_floating_point:
            if config.quant_method:
                raise unusable(f"{name} has no scale, though quantization_config says that its weights are quantized")
            found[name] = Scaled(dtype, matrix, None, matrix, companions)
    return found


def _parse(quantization_config: Any) -> _Config:
    try:
        config = _Config.model_validate(quantization_config or {})
    except ValidationError as error:
        raise explain("quantization_config", error) from error
    if config.quant_method and config.quant_method not in _METHODS:
        known = ", ".join(_METHODS)
        raise unusable(f"quantization_config: Baton reads 8-bit weights of {known}, and not {config.quant_method!r}")
    if config.transform_config:
        raise unusable("quantization_config: its transform_config rotates the weights, which Baton does not undo")
    return config


def _block(name: str, shape: list[int], scale: str, dtype: str, found: list[int], config: _Config) -> Block:
    """A block's size comes from the configuration, since the last blocks may be short."""
    if dtype not in _SCALE_DTYPES:
        raise unusable(f"{scale} is stored as {dtype}, and Baton reads scales of 16 bits or more")
    rows, columns = math.prod(shape[:1]), math.prod(shape[1:])
    if math.prod(found) == 1:
        return rows, columns
    if math.prod(found) == found[0] == rows:
        return 1, columns
    if len(found) == 4 and found[1] == found[3] == 1:  # ModelOpt's blocks
        found = found[::2]
    fitting = [block for block in config.blocks if len(shape) == 2 and list(_counts((rows, columns), block)) == found]
    if len(fitting) != 1:
        blocks = " or ".join(f"{height} x {width}" for height, width in sorted(config.blocks))
        raise unusable(f"{scale} has the shape {found}: not one scale for {name} {shape}, a row or a block of {blocks}")
    return fitting[0]


def _counts(shape: tuple[int, int], block: Block) -> tuple[int, int]:
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])
