"""Fills a model from safetensors shards, one tensor at a time."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from baton.checkpoint import Checkpoint
from baton.errors import summary, unusable

_INDEX = "model.safetensors.index.json"


class _Index(BaseModel):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class Loaded:
    model: Any  # a `SequenceModel`, or a `DitModel`
    weights: int  # how many there are
    shared_id: str  # stands for the weights that all the stages hold
    stage_id: str  # stands for those that every worker of this kind holds
    whole_id: str  # stands for all that this stage holds
    adapters: dict[str, str] = field(default_factory=dict)  # a hash of each, by its name


def digest(tensor: Tensor) -> bytes:
    """Changes with any one value and with the order of the rows, at the cost of reading the tensor once.

    The disk cache's keys depend on it.
    """
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    rows = torch.atleast_2d(tensor.detach()).view(integers).flatten(1)
    return hashlib.sha256((rows if len(rows) == 1 else rows.sum(1, dtype=integers)).cpu().numpy().tobytes()).digest()


def combine(digests: dict[str, bytes]) -> str:
    return hashlib.sha256(b"".join(digests[name] for name in sorted(digests))).hexdigest()[:16]


def load_weights(
    model: nn.Module,
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    shared: str,
    optional: tuple[str, ...] = (),
) -> Loaded:
    """Fills a model that was built on the meta device, from only the shards that hold its tensors.

    All the stages hold the tensors whose names start with `shared`. Some of this kind lack the `optional` ones.
    """
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    shards = _locate(checkpoint, list(shapes))
    for path, names in shards.items():  # a fault in the last shard should not wait for all the others to load
        with _open(path) as shard:
            for name in names:
                if (stored := shard.get_slice(name).get_shape()) != shapes[name]:
                    raise unusable(f"{path}: {name} has the shape {stored}, and config.json calls for {shapes[name]}")

    count = sum(map(math.prod, shapes.values()))
    try:
        _allocate(model, device, dtype)
    except RuntimeError as error:
        size = count * dtype.itemsize / 2**30
        raise unusable(f"{device} has no room for this stage's {size:.1f} GiB of weights ({summary(error)})") from error
    targets = model.state_dict()
    digests = {}
    for path, names in shards.items():
        with _open(path) as shard:
            for name in names:
                tensor = shard.get_tensor(name)
                targets[name].copy_(tensor)
                digests[name] = digest(tensor)
    shared_id = combine({name: value for name, value in digests.items() if name.startswith(shared)})
    stage_id = combine({name: value for name, value in digests.items() if not name.startswith(optional)})
    return Loaded(model, count, shared_id, stage_id, combine(digests))


def _locate(checkpoint: Checkpoint, names: list[str]) -> dict[Path, list[str]]:
    if checkpoint.find(_INDEX) is None and (single := checkpoint.find("model.safetensors")):
        return {single: names}
    index = checkpoint.parse(_INDEX, _Index).weight_map
    shards = defaultdict(list)
    for name in names:
        if name not in index:
            raise unusable(f"{checkpoint.file(_INDEX)} lists no tensor {name}")
        shards[index[name]].append(name)
    return {checkpoint.file(filename): members for filename, members in shards.items()}


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt", backend="pread") as shard:  # a mapped shard would stay in resident memory
            yield shard
    except (SafetensorError, OSError) as error:
        raise unusable(f"{path} is truncated or damaged: {error}") from error


def _allocate(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    if getattr(module, "keeps_float32", False):
        dtype = torch.float32
    for name, weight in list(module.named_parameters(recurse=False)):
        # Convolutions on channels-last activations would otherwise reorder their kernel at every call.
        layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(weight.ndim, torch.contiguous_format)
        storage = torch.empty(weight.shape, device=device, dtype=dtype, memory_format=layout)
        module.register_parameter(name, nn.Parameter(storage, requires_grad=False))
    for child in module.children():
        _allocate(child, device, dtype)
