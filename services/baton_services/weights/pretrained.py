"""Networks that transformers reads by itself."""

import logging
import pkgutil
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import structlog
import transformers
from torch import Tensor, nn

from baton.config.checkpoint import Checkpoint, read_header
from baton.config.families import architectures_of, detect_family
from baton.config.hub import Header
from baton.errors import BatonError, summary, unusable
from baton_services.backends import fp8
from baton_services.backends.quantized import QuantizedWeight
from baton_services.weights.assembly import Assembly, assembly_for
from baton_services.weights.build import BuildConfig, LoadedModel
from baton_services.weights.files import (
    SAVED_BUFFERS,
    check_float,
    is_spare,
    open_safetensors,
    refuse_unknown,
)
from baton_services.weights.identity import combine, digest
from baton_services.weights.loader import quantized_bytes, quantizer
from baton_services.weights.sources import Source

log = structlog.get_logger()

_GENERATION = "generation_config.json"


class Unservable(Exception):
    pass


@contextmanager
def loading(checkpoint: Checkpoint, build: BuildConfig) -> Iterator[None]:
    """Turns the libraries' failures into one line."""
    name = architectures_of(checkpoint)[0]
    if build.compile and not _can_compile(checkpoint):
        raise unusable(f"compile: would do nothing for {name}, since Baton runs its library's layers as they are")
    transformers.logging.set_verbosity(logging.CRITICAL)  # its lines repeat our errors, and are not JSON
    transformers.logging.disable_progress_bar()
    try:
        yield
    except BatonError:
        raise
    except Unservable as reason:
        raise unusable(f"the architecture {name} cannot be served: {reason}") from reason
    except Exception as error:  # they raise many kinds
        raise unusable(f"model {checkpoint.name!r} cannot be loaded: {summary(error)}") from error


def _can_compile(checkpoint: Checkpoint) -> bool:
    """Whether the family's loader has a true `compiles`, and so models with `compile_blocks`."""
    return getattr(pkgutil.resolve_name(detect_family(checkpoint).loader), "compiles", False)


def read(source: Source, build: BuildConfig, kept: str = "", **options: Any) -> Any:
    """Loads a network into the host's memory. Of a single file or a quantized one, only the submodule `kept`."""
    found = assembly_for(source, lambda: source.without_weights(build.dtype, **options), kept)
    if found is None:
        return _read_floats(source, build, **options)
    assembly, network = found
    assembly.fill(replace(build, progress=lambda _: None), lambda _, tensor: tensor)
    if source.of_transformers and source.checkpoint.find(posixpath.join(source.folder, _GENERATION)):
        network.generation_config = transformers.GenerationConfig.from_dict(source.json(_GENERATION))
    return network


def _read_floats(source: Source, build: BuildConfig, **options: Any) -> Any:
    """The libraries would cast any dtype, and skip any unknown tensor."""
    checkpoint, stored = source.checkpoint, source.weights()
    headers = {path: read_header(path) for path in map(checkpoint.file, sorted(set(stored.filenames.values())))}
    _check_floats(headers, {"weight", "bias"})
    options |= {"subfolder": source.folder, "variant": stored.variant, "dtype": build.dtype}
    network, report = source.kind.from_pretrained(
        **checkpoint.source, use_safetensors=True, output_loading_info=True, **options
    )
    if report["missing_keys"]:  # transformers would fill them with noise
        raise unusable(f"model {checkpoint.name!r} has no tensor {min(report['missing_keys'])}")
    refuse_unknown(stored.listing, (name for name in report["unexpected_keys"] if not is_spare(name, network)))
    floats = [name for name, weight in network.named_parameters() if weight.is_floating_point()]
    _check_floats(headers, {name.rpartition(".")[2] for name in floats})
    return network.requires_grad_(False)


def stored_identity(source: Source) -> str:
    """A hash of a network's weights as they are stored, and so the same in whatever dtype it runs."""
    if source.file:
        return Assembly(source, source.without_weights()).identity()
    digests: dict[str, bytes] = {}
    for filename in set(source.weights().filenames.values()):
        with open_safetensors(source.checkpoint.file(filename)) as file:
            digests |= {name: digest(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
    return combine(digests | {"": source.own_settings.encode()})


def _check_floats(headers: dict[Path, Header], endings: set[str]) -> None:
    """Checks the tensors whose names end so. The libraries rename the rest of a name as they load."""
    for path, header in headers.items():
        for name, (dtype, _) in header.items():
            if name.rpartition(".")[2] in endings and not SAVED_BUFFERS.search(name):
                check_float(path, name, dtype)


def place(network: nn.Module, build: BuildConfig, source: Source) -> LoadedModel:
    """Identifies the network's weights, and moves it."""
    digests = {name: digest(_by_value(weight)) for name, weight in network.named_parameters()}
    weights_id = combine(digests | {"": source.own_settings.encode()})
    count = sum(weight.numel() for weight in network.parameters())
    move(network, build)
    return LoadedModel(network, count, weights_id, weights_id, weights_id)


def _by_value(weight: Tensor) -> Tensor:
    """Plain float8 has the identity of the same values in a wider dtype."""
    if isinstance(weight, QuantizedWeight) and weight.qdata.is_floating_point() and (weight.scale == 1).all():
        return weight.widened(weight.dtype)
    return weight


def move(network: nn.Module, build: BuildConfig) -> None:
    """Moves the network to where its weights are kept, quantized if that is asked for."""
    if is_to_quantize(network, build):
        for layer in _quantizable(network):
            layer.weight = nn.Parameter(quantized(layer.weight, build), requires_grad=False)
    network.to(build.home)
    if build.quantize == "fp8":
        fp8.choose_products(network, build.backends, build.device)


def quantized(weight: Tensor, build: BuildConfig) -> Tensor:
    return quantizer(build).quantized(weight.to(build.device)).to(build.home)


def is_stored_small(network: nn.Module) -> bool:
    """Whether it is loaded from quantized weights, or marked by `mark_sizes` as going to be."""
    return any(
        isinstance(weight, QuantizedWeight) or hasattr(weight, "stored_bytes") for weight in network.parameters()
    )


def is_to_quantize(network: nn.Module, build: BuildConfig) -> bool:
    if build.quantize and is_stored_small(network):
        log.warning(
            "quantize leaves this network as it is, since it is stored quantized", network=type(network).__name__
        )
        return False
    return bool(build.quantize)


def weight_bytes(network: nn.Module, build: BuildConfig) -> int:
    itemsize = build.dtype.itemsize
    size = sum(getattr(weight, "stored_bytes", weight.numel() * itemsize) for weight in network.parameters())
    if build.quantize and not is_stored_small(network):
        for layer in _quantizable(network):
            size += quantized_bytes(layer.weight.shape, build.quantize) - layer.weight.numel() * itemsize
    return size


def block_linears(network: nn.Module) -> list[nn.Linear]:
    lists = [stack for stack in network.modules() if isinstance(stack, nn.ModuleList)]
    return list({layer: None for stack in lists for layer in stack.modules() if type(layer) is nn.Linear})


def _quantizable(network: nn.Module) -> list[nn.Linear]:
    if not (layers := block_linears(network)):
        raise unusable("quantize: would do nothing, since this model's blocks have none of torch's linear layers")
    return layers
