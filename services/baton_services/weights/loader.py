"""Fills a model from safetensors shards, one tensor at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from baton.config.checkpoint import Checkpoint
from baton.config.settings import Quantization
from baton.errors import summary, unusable
from baton_services.backends import fp8, int4
from baton_services.weights.build import BuildConfig, LoadedModel
from baton_services.weights.files import check_float, find_weights, open_safetensors, read_dtypes, refuse_unknown
from baton_services.weights.identity import combine, merge_digests, partial_digest
from baton_services.weights.slices import Shard, shard_of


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
    fp8.choose_products(model, build.backends, build.device)
    shared_id = combine({name: value for name, value in digests.items() if name.startswith(shared)})
    stage_id = combine({name: value for name, value in digests.items() if not name.startswith(optional)})
    count = sum(weight.numel() for weight in model.parameters())
    return LoadedModel(model, count, shared_id, stage_id, combine(digests))


def quantizer(build: BuildConfig) -> Any:
    """The module with `quantized`, `empty` and `fill` for the build's quantization."""
    if build.quantize == "fp8":
        return fp8
    if build.quantize == "int4":
        return int4
    from baton_services.backends import int8  # slow to import

    return int8


def quantized_bytes(shape: torch.Size, kind: Quantization) -> int:
    if kind == "int4":
        return int4.weight_bytes(shape)
    return shape.numel() + 4 * shape[:-1].numel()  # a float32 scale for each row


def weight_bytes(model: nn.Module, build: BuildConfig) -> int:
    size = 0
    for _, _, weight, dtype in _weights(model, build.dtype, bool(build.quantize)):
        if dtype:
            size += weight.numel() * dtype.itemsize
        elif build.quantize:
            size += quantized_bytes(weight.shape, build.quantize)
    return size


def _shards(model: nn.Module) -> dict[str, Shard]:
    return {f"{name}.weight": shard for name, layer in model.named_modules() if (shard := shard_of(layer))}


def _locate(
    model: nn.Module, checkpoint: Checkpoint, stem: str, is_spare: Callable[[str], bool]
) -> dict[Path, list[str]]:
    """Returns the model's tensors by file. It checks every header, so that a fault in the last does not wait."""
    wanted, shards, stored = model.state_dict(), _shards(model), find_weights(checkpoint, stem)
    if stored is None:
        raise checkpoint.missing(
            f"{stem}.safetensors.index.json or {stem}.safetensors, and Baton reads no other format"
        )
    by_filename = defaultdict(list)
    for name in wanted:
        if name not in stored.filenames:
            raise unusable(f"{stored.listing} lists no tensor {name}")
        by_filename[stored.filenames[name]].append(name)
    refuse_unknown(stored.listing, (name for name in stored.filenames if name not in wanted and not is_spare(name)))
    files = {checkpoint.file(filename): names for filename, names in by_filename.items()}
    for path, names in files.items():
        refuse_unknown(path, (name for name in read_dtypes(path) if name not in wanted and not is_spare(name)))
        with open_safetensors(path) as file:
            for name in names:
                header = file.get_slice(name)
                if wanted[name].is_floating_point():
                    check_float(path, name, header.get_dtype())
                found, shape = header.get_shape(), list(shards[name].shape if name in shards else wanted[name].shape)
                if found != shape:
                    raise unusable(f"{path}: {name} has the shape {found}, and config.json calls for {shape}")
    return files


def _fill(model: nn.Module, files: dict[Path, list[str]], build: BuildConfig) -> dict[str, Any]:
    shards = _shards(model)
    with torch.inference_mode(bool(build.quantize)):  # torchao's views of a tensor need the mode in which it was made
        _allocate(model, build)
        targets = model.state_dict()
        total = sum(target.numel() for target in targets.values())
        partials = {}
        done = 0
        for path, names in files.items():
            with open_safetensors(path) as file:
                for name in names:
                    tensor = _read_slice(path, name, shards[name]) if name in shards else file.get_tensor(name)
                    _put(targets[name], tensor, build)
                    partials[name] = partial_digest(tensor, shards.get(name))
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


def _weights(
    module: nn.Module, dtype: torch.dtype, quantize: bool, inside: bool = False
) -> Iterator[tuple[nn.Module, str, Tensor, torch.dtype | None]]:
    """Yields each weight with the dtype that it is kept in, or with None if it is quantized.

    A module's `keeps_float32` or `quantizable` holds for all inside it.
    """
    if getattr(module, "keeps_float32", False):
        dtype, quantize = torch.float32, False
    inside = inside or getattr(module, "quantizable", False)
    for name, weight in list(module.named_parameters(recurse=False)):
        yield module, name, weight, None if quantize and inside and weight.ndim > 1 else dtype
    for child in module.children():
        yield from _weights(child, dtype, quantize, inside)


def _allocate(model: nn.Module, build: BuildConfig) -> None:
    size = weight_bytes(model, build) / 2**30
    try:
        for module, name, weight, dtype in _weights(model, build.dtype, bool(build.quantize)):
            module.register_parameter(name, nn.Parameter(_empty(weight.shape, dtype, build), requires_grad=False))
    except RuntimeError as error:
        raise unusable(f"{build.home} has no room for {size:.1f} GiB of weights ({summary(error)})") from error


def _empty(shape: torch.Size, dtype: torch.dtype | None, build: BuildConfig) -> Tensor:
    if dtype is None:
        return quantizer(build).empty(shape, build.home, build.dtype)
    # Convolutions on channels-last activations would otherwise reorder their kernel at every call.
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(shape), torch.contiguous_format)
    return torch.empty(shape, device=build.home, dtype=dtype, memory_format=layout)
