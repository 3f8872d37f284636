"""Fills a model from safetensors shards, one tensor at a time."""

import posixpath
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import structlog
import torch
from torch import Tensor, nn

from baton.config.checkpoint import Checkpoint, read_header
from baton.config.hub import Header, HubUnreachable
from baton.errors import unusable
from baton_services.backends import fp8
from baton_services.weights.build import BuildConfig, LoadedModel
from baton_services.weights.files import check_float, find_weights, open_safetensors, refuse_unknown
from baton_services.weights.identity import combine, merge_digests, partial_digest
from baton_services.weights.scaled import COMPANIONS, Read, Scaled, fills_its_range, find_scaled
from baton_services.weights.slices import Shard, shard_of
from baton_services.weights.storage import allocate
from baton_services.weights.storage import quantized_bytes as quantized_bytes
from baton_services.weights.storage import quantizer as quantizer
from baton_services.weights.storage import weight_bytes as weight_bytes

log = structlog.get_logger()

T = TypeVar("T")
_WIDENED_ROWS = 1024  # rows to dequantize at a time, since applying the scales makes float32 copies


@dataclass(frozen=True)
class _Stored:
    paths: dict[str, Path]  # of the model's tensors, and of those that belong to them
    scaled: dict[str, Scaled]

    def read(self, open_path: Path, open_file: Any, name: str) -> Tensor:
        if self.paths[name] == open_path:
            return open_file.get_tensor(name)
        with open_safetensors(self.paths[name]) as file:  # a shard may end between a weight and its scale
            return file.get_tensor(name)


def load_weights(
    model: nn.Module,
    checkpoint: Checkpoint,
    build: BuildConfig,
    shared: str,
    optional: tuple[str, ...] = (),
    stem: str = "model",
    is_spare: Callable[[str], bool] = lambda name: False,
) -> LoadedModel:
    """Fills a model that was built on the meta device, from only the shards that hold its tensors.

    All stages hold the tensors whose names start with `shared`. Some workers of this kind lack the `optional` ones.
    `stem` is what the files' names start with. A tensor that the model lacks is refused, unless `is_spare` takes it.
    """
    partials = build.ranks.all_gather(lambda: _fill(model, _locate(model, checkpoint, stem, is_spare), build))
    digests = merge_digests(partials, build.ranks.tensor)
    if build.quantize == "fp8":  # products in fp8 round the activations, which a checkpoint alone does not ask for
        fp8.choose_products(model, build.backends, build.device)
    shared_id = combine({name: value for name, value in digests.items() if name.startswith(shared)})
    stage_id = combine({name: value for name, value in digests.items() if not name.startswith(optional)})
    count = sum(weight.numel() for weight in model.parameters())
    return LoadedModel(model, count, shared_id, stage_id, combine(digests))


def stored_bytes(model: nn.Module, checkpoint: Checkpoint, build: BuildConfig) -> int:
    """What `load_weights` will allocate. It downloads no weights, and counts those that it cannot find as floats."""
    header: Header = {}
    wanted = model.state_dict()
    with suppress(HubUnreachable):
        index = find_weights(checkpoint, "model") if checkpoint.find("model.safetensors.index.json") else None
        filenames = _own(index.filenames, wanted).values() if index else ["model.safetensors"]
        for filename in set(filenames):
            header |= (checkpoint.header(filename) if checkpoint.folder else _hub_header(checkpoint, filename)) or {}
    scaled = find_scaled(_own(header, wanted), _quantization_config(checkpoint, "model"))
    build.stored.update(own.kind for own in scaled.values())
    return weight_bytes(model, build, scaled)


@lru_cache(maxsize=256)  # the advice for a model that does not fit estimates it many times
def _hub_header(checkpoint: Checkpoint, filename: str) -> Header | None:
    return checkpoint.header(filename)


def _own(by_name: dict[str, T], wanted: Container[str]) -> dict[str, T]:
    """The entries of the wanted tensors, and of those that belong to one."""
    return {name: entry for name, entry in by_name.items() if name in wanted or _owner(name) in wanted}


def _owner(name: str) -> str:
    """The weight that a scale or the like belongs to. Any other tensor is its own."""
    layer, _, last = name.rpartition(".")
    return f"{layer}.weight" if last in COMPANIONS else name


def _quantization_config(checkpoint: Checkpoint, stem: str) -> Any:
    return checkpoint.json(posixpath.join(posixpath.dirname(stem), "config.json")).get("quantization_config")


def _shards(model: nn.Module) -> dict[str, Shard]:
    return {f"{name}.weight": shard for name, layer in model.named_modules() if (shard := shard_of(layer))}


def _locate(model: nn.Module, checkpoint: Checkpoint, stem: str, is_spare: Callable[[str], bool]) -> _Stored:
    """It checks every header, so that a fault in the last does not wait."""
    wanted, shards, stored = model.state_dict(), _shards(model), find_weights(checkpoint, stem)
    if stored is None:
        raise checkpoint.missing(
            f"{stem}.safetensors.index.json or {stem}.safetensors, and Baton reads no other format"
        )
    if missing := next((name for name in wanted if name not in stored.filenames), None):
        raise unusable(f"{stored.listing} lists no tensor {missing}")

    def unplaced(by_name: dict[str, Any]) -> list[str]:
        others = by_name.keys() - _own(by_name, wanted).keys()
        return [name for name in others if not (is_spare(name) or is_spare(_owner(name)))]

    refuse_unknown(stored.listing, unplaced(stored.filenames))
    listed = _own(stored.filenames, wanted)
    paths, header = {}, {}
    for filename in dict.fromkeys(listed.values()):
        own = read_header(path := checkpoint.file(filename))
        refuse_unknown(path, unplaced(own))
        for name, entry in _own(own, wanted).items():
            if listed.get(name, filename) == filename:
                paths[name], header[name] = path, entry
    if missing := next((name for name in listed if name not in header), None):
        raise unusable(f"{checkpoint.file(listed[missing])} is truncated or damaged: it has no tensor {missing}")
    scaled = find_scaled(header, _quantization_config(checkpoint, stem))
    for name, target in wanted.items():
        dtype, found = header[name]
        if target.is_floating_point() and name not in scaled:
            check_float(paths[name], name, dtype)
        if found != (shape := list(shards[name].shape if name in shards else target.shape)):
            raise unusable(f"{paths[name]}: {name} has the shape {found}, and config.json calls for {shape}")
    if stray := header.keys() - wanted.keys() - {name for own in scaled.values() for name in own.companions}:
        name = min(stray)
        raise unusable(
            f"{paths[name]}: {name} belongs to quantized weights, but {_owner(name)} is not stored in 8 bits"
        )
    return _Stored(paths, scaled)


def _fill(model: nn.Module, stored: _Stored, build: BuildConfig) -> dict[str, Any]:
    shards = _shards(model)
    build.stored.update(own.kind for own in stored.scaled.values())
    if stored.scaled and build.quantize:
        log.warning("quantize rounds only the weights that the checkpoint stores as floats; its 8-bit ones stay")
    with torch.inference_mode(bool(build.quantize)):  # torchao's views of a tensor need the mode in which it was made
        allocate(model, build, stored.scaled)
        targets = model.state_dict()
        total = sum(target.numel() for target in targets.values())
        partials = {}
        done = 0
        for path, names in groupby(sorted(targets, key=stored.paths.__getitem__), stored.paths.__getitem__):
            with open_safetensors(path) as file:
                read = partial(stored.read, path, file)
                for name in names:
                    shard = shards.get(name)
                    tensor = _read_slice(path, name, shard) if shard else read(name)
                    partials[name] = partial_digest(tensor, shard)
                    if scaled := stored.scaled.get(name):
                        _put_scaled(targets[name], name, tensor, scaled, read, shard)
                        if scaled.scale:
                            partials[scaled.scale] = partial_digest(read(scaled.scale), None)
                    else:
                        _put(targets[name], tensor, build)
                    done += tensor.numel()
                    build.progress(done / total)
    return partials


def _read_slice(path: Path, name: str, shard: Shard) -> Tensor:
    with open_safetensors(path, "mmap") as file:  # `pread` would read all of the tensor
        return shard.take(file.get_slice(name))


def _put(target: Tensor, tensor: Tensor, build: BuildConfig) -> None:
    if type(target) is Tensor:
        target.copy_(tensor)
    else:
        quantizer(build).fill(target, tensor.to(build.device))  # devices round differently


def _put_scaled(target: Any, name: str, values: Tensor, scaled: Scaled, read: Read, shard: Shard | None) -> None:
    weight = scaled.weight(values, read, target.dtype, shard)
    if values.ndim != 2:
        target.copy_(weight)
        return
    if type(target) is Tensor:
        pieces = (own.split(_WIDENED_ROWS) for own in (target, weight.qdata, weight.scale))
        for rows, qdata, scale in zip(*pieces, strict=True):
            rows.copy_(weight.widen(qdata, scale, target.dtype))
        return
    if not scaled.scale and fills_its_range(values):
        raise unusable(f"{name} fills the range of float8 as a scaled weight does, but has no scale beside it")
    target.qdata.copy_(weight.qdata)
    target.scale.copy_(weight.scale)
