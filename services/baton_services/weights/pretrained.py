"""Networks that transformers reads by itself."""

import logging
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from torch import nn

from baton.config.checkpoint import Checkpoint
from baton.config.families import architectures_of, detect_family
from baton.errors import BatonError, summary, unusable
from baton_services.backends import fp8
from baton_services.weights.build import BuildConfig, LoadedModel
from baton_services.weights.identity import combine, digest
from baton_services.weights.loader import quantizer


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


def read(kind: Any, checkpoint: Checkpoint, build: BuildConfig, **options: Any) -> Any:
    """Loads a network into the host's memory."""
    network, report = kind.from_pretrained(
        **checkpoint.source, dtype=build.dtype, use_safetensors=True, output_loading_info=True, **options
    )
    if report["missing_keys"]:  # transformers would fill them with noise
        raise unusable(f"model {checkpoint.name!r} has no tensor {min(report['missing_keys'])}")
    return network.requires_grad_(False)


def place(network: nn.Module, build: BuildConfig) -> LoadedModel:
    """Moves the network to its device, quantized if that is asked for."""
    weights_id = combine({name: digest(weight) for name, weight in network.named_parameters()})
    count = sum(weight.numel() for weight in network.parameters())
    if build.quantize:
        for layer in _block_linears(network):
            layer.weight = nn.Parameter(quantizer(build).quantized(layer.weight.to(build.device)), requires_grad=False)
    network.to(build.device)
    fp8.choose_products(network, build.backends)
    return LoadedModel(network, count, weights_id, weights_id, weights_id)


def weight_bytes(network: nn.Module, build: BuildConfig) -> int:
    size = build.dtype.itemsize * sum(weight.numel() for weight in network.parameters())
    if build.quantize:  # one byte for each weight, and a float32 scale for each row
        for layer in _block_linears(network):
            size -= layer.weight.numel() * (build.dtype.itemsize - 1) - 4 * layer.out_features
    return size


def _block_linears(network: nn.Module) -> list[nn.Linear]:
    lists = [stack for stack in network.modules() if isinstance(stack, nn.ModuleList)]
    if not (layers := {layer: None for stack in lists for layer in stack.modules() if type(layer) is nn.Linear}):
        raise unusable("quantize: would do nothing, since this model's blocks have none of torch's linear layers")
    return list(layers)
