"""A network's safetensors files: where they are, and whether Baton can account for what they hold."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from baton.config.checkpoint import Checkpoint, refuse_lfs_pointer
from baton.config.hub import Header, HubUnreachable
from baton.errors import unusable

_VARIANTS = (None, "fp16", "bf16")
# A float8 tensor is its own value unless a scale stands beside it.
_FLOATS = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ")
_QUANTIZATION = re.compile(
    r"(^|\.)(weight_scale\w*|scale_weight|input_scale|scaled_fp8|qweight|qzeros|SCB|absmax|_weight_qdata)$"
)
_NO_QUANTIZED = "Baton does not read this kind of quantization; docs/checkpoints.md lists those that it does"
# Published checkpoints carry these, and they cannot change what the network computes.
SAVED_BUFFERS = re.compile(
    r"(^|\.)(position_ids|inv_freq|(cos|sin)_cached|embed_positions(\.weights)?|masked_bias|causal_mask"
    r"|(attn|attention)\.bias|(self_attn|[kv]_proj)\.[kv]_scale)$"  # a mask, and the scales of an 8-bit KV cache
)
OTHER_PARTS = re.compile(  # heads for other tasks, towers for other inputs, and layers that draft tokens
    r"(model\.)?(\w*_head|score|classifier|pooler|logit_scale|text_projection|\w*(vision|visual|audio|projector)\w*|mtp\w*)"
    r"(\.|$)"
)


class _Index(BaseModel):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class WeightFiles:
    listing: str  # the index, or the only file
    variant: str | None
    filenames: dict[str, str]  # by tensor


def find_weights(checkpoint: Checkpoint, stem: str, index_first: bool = True) -> WeightFiles | None:
    """Finds the index or the single file whose name starts with `stem`. The plain name goes before a variant's."""
    unreachable = None
    for variant in _VARIANTS:
        infix = f".{variant}" if variant else ""
        index, single = f"{stem}.safetensors.index{infix}.json", f"{stem}{infix}.safetensors"
        for filename in (index, single) if index_first else (single, index):
            try:
                found = checkpoint.header(single) if filename == single else checkpoint.find(index)
            except HubUnreachable as error:
                unreachable = error  # the other name may be in the hub's cache
                continue
            if isinstance(found, dict):
                return WeightFiles(checkpoint.describe(single), variant, dict.fromkeys(found, single))
            if found:
                shards = checkpoint.parse(index, _Index).weight_map
                filenames = {name: posixpath.join(posixpath.dirname(stem), own) for name, own in shards.items()}
                return WeightFiles(checkpoint.describe(index), variant, filenames)
        if unreachable:  # a variant in the cache must not stand in for weights that the hub may have
            raise unreachable
    return None


@contextmanager
def open_safetensors(path: Path, backend: Literal["pread", "mmap"] = "pread") -> Iterator[Any]:
    """The default is `pread`, since a mapped file counts as resident memory while open."""
    try:
        with safe_open(path, "pt", backend=backend) as file:
            yield file
    except (SafetensorError, OSError) as error:
        refuse_lfs_pointer(path)
        raise unusable(f"{path} is truncated or damaged: {error}") from error


def check_float(path: object, name: str, dtype: str) -> None:
    if dtype not in _FLOATS:
        raise unusable(f"{path}: {name} is stored as {dtype}, and the model needs floats. {_NO_QUANTIZED}")


def looks_quantized(header: Header) -> bool:
    return any(dtype.startswith("F8") or _QUANTIZATION.search(name) for name, (dtype, _) in header.items())


def is_spare(name: str, network: Any) -> bool:
    if name.startswith("lm_head.") and hasattr(network, "lm_head"):
        return False
    if SAVED_BUFFERS.search(name) or OTHER_PARTS.match(name):
        return True
    # Layers that draft further tokens may be numbered on from the model's own.
    config = network.config
    drafting = range(getattr(config, "num_nextn_predict_layers", None) or 0)
    return any(f"layers.{config.num_hidden_layers + extra}." in name for extra in drafting)


def refuse_scales(source: object, names: Iterable[str]) -> None:
    if scale := min(filter(_QUANTIZATION.search, names), default=None):
        raise unusable(f"{source}: {scale} belongs to quantized weights. {_NO_QUANTIZED}")


def refuse_unknown(source: object, names: Iterable[str]) -> None:
    """Refuses tensors that the model has no place for, since it might compute something else without them."""
    if unknown := sorted(names):
        refuse_scales(source, unknown)
        others = f" or for {len(unknown) - 1} more" if len(unknown) > 1 else ""
        raise unusable(f"{source}: the model that config.json describes has no place for {unknown[0]}{others}")
