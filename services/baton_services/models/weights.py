"""Fills a model from safetensors shards, one tensor at a time."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from torch import nn

from baton.checkpoint import Checkpoint
from baton.errors import summary, unusable

_INDEX = "model.safetensors.index.json"


class _Index(BaseModel):
    weight_map: dict[str, str]


def load_weights(
    model: nn.Module, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, shared: str
) -> str:
    """Fills a model that was built on the meta device, from only the shards that hold its tensors.

    Returns a hash of samples of the stored tensors whose names start with `shared`.
    """
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    shards = _locate(checkpoint, list(shapes))
    for path, names in shards.items():  # a fault in the last shard should not wait for all the others to load
        with _open(path) as shard:
            for name in names:
                if (stored := shard.get_slice(name).get_shape()) != shapes[name]:
                    raise unusable(f"{path}: {name} has the shape {stored}, and config.json calls for {shapes[name]}")

    try:
        _allocate(model, device, dtype)
    except RuntimeError as error:
        size = sum(map(math.prod, shapes.values())) * dtype.itemsize / 2**30
        raise unusable(f"{device} has no room for this stage's {size:.1f} GiB of weights ({summary(error)})") from error
    targets = model.state_dict()
    samples = {}
    for path, names in shards.items():
        with _open(path) as shard:
            for name in names:
                tensor = shard.get_tensor(name)
                targets[name].copy_(tensor)
                if name.startswith(shared):
                    samples[name] = tensor.flatten()[:64].float().numpy().tobytes()
    return hashlib.sha256(b"".join(samples[name] for name in sorted(samples))).hexdigest()[:16]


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
