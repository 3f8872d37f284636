"""Networks that transformers reads by itself."""

import logging
import pkgutil
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from baton.config.checkpoint import Checkpoint
from baton.config.families import architectures_of, detect_family
from baton.errors import BatonError, summary, unusable
from baton_services.backends import fp8
from baton_services.weights.build import BuildConfig, LoadedModel
from baton_services.weights.files import (
    WeightFiles,
    check_float,
    find_weights,
    open_safetensors,
    read_dtypes,
    refuse_scales,
    refuse_unknown,
)
from baton_services.weights.identity import combine, digest
from baton_services.weights.loader import quantizer

# Published checkpoints carry these, and they cannot change what the network computes.
_SAVED_BUFFERS = re.compile(
    r"(^|\.)(position_ids|inv_freq|(cos|sin)_cached|embed_positions(\.weights)?|masked_bias|causal_mask"
    r"|(attn|attention)\.bias|(self_attn|[kv]_proj)\.[kv]_scale)$"  # a mask, and the scales of an 8-bit KV cache
)
_OTHER_PARTS = re.compile(  # heads for other tasks, towers for other inputs, and layers that draft tokens
    r"(model\.)?(\w*_head|score|classifier|pooler|logit_scale|text_projection|\w*(vision|visual|audio|projector)\w*|mtp\w*)"
    r"(\.|$)"
)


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


def refuse_quantized(config: dict[str, Any], network: str) -> None:
    if config.get("quantization_config"):
        raise Unservable(f"the weights of its {network} are quantized, as its quantization_config says")


def read(kind: Any, checkpoint: Checkpoint, build: BuildConfig, subfolder: str = "", **options: Any) -> Any:
    """Loads a network into the host's memory. The libraries would cast any dtype, and skip any unknown tensor."""
    stored = _find_stored(kind, checkpoint, subfolder)
    headers = {path: read_dtypes(path) for path in map(checkpoint.file, sorted(set(stored.filenames.values())))}
    for path, dtypes in headers.items():
        refuse_scales(path, dtypes)
    _check_floats(headers, {"weight", "bias"})
    options |= {"subfolder": subfolder, "variant": stored.variant, "dtype": build.dtype}
    network, report = kind.from_pretrained(
        **checkpoint.source, use_safetensors=True, output_loading_info=True, **options
    )
    if report["missing_keys"]:  # transformers would fill them with noise
        raise unusable(f"model {checkpoint.name!r} has no tensor {min(report['missing_keys'])}")
    refuse_unknown(stored.listing, (name for name in report["unexpected_keys"] if not _is_spare(name, network)))
    floats = [name for name, weight in network.named_parameters() if weight.is_floating_point()]
    _check_floats(headers, {name.rpartition(".")[2] for name in floats})
    return network.requires_grad_(False)


def _find_stored(kind: Any, checkpoint: Checkpoint, subfolder: str) -> WeightFiles:
    of_transformers = not kind.__module__.startswith("diffusers.") or issubclass(kind, transformers.PreTrainedModel)
    stem = posixpath.join(subfolder, "model" if of_transformers else "diffusion_pytorch_model")
    stored = find_weights(checkpoint, stem, index_first=not of_transformers)  # in the library's own order
    if stored is None:
        raise unusable(f"model {checkpoint.name!r} has no {stem}.safetensors, and Baton reads no other format")
    return stored


def stored_identity(kind: Any, checkpoint: Checkpoint, subfolder: str) -> str:
    """A hash of a network's weights as they are stored, and so the same in whatever dtype it runs."""
    digests: dict[str, bytes] = {}
    for filename in set(_find_stored(kind, checkpoint, subfolder).filenames.values()):
        with open_safetensors(checkpoint.file(filename)) as file:
            digests |= {name: digest(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
    return combine(digests)


def _check_floats(headers: dict[Path, dict[str, str]], endings: set[str]) -> None:
    """Checks the tensors whose names end so. The libraries rename the rest of a name as they load."""
    for path, dtypes in headers.items():
        for name, dtype in dtypes.items():
            if name.rpartition(".")[2] in endings and not _SAVED_BUFFERS.search(name):
                check_float(path, name, dtype)


def _is_spare(name: str, network: Any) -> bool:
    if name.startswith("lm_head.") and hasattr(network, "lm_head"):
        return False
    if _SAVED_BUFFERS.search(name) or _OTHER_PARTS.match(name):
        return True
    # Layers that draft further tokens may be numbered on from the model's own.
    config = network.config
    drafting = range(getattr(config, "num_nextn_predict_layers", None) or 0)
    return any(f"layers.{config.num_hidden_layers + extra}." in name for extra in drafting)


def place(network: nn.Module, build: BuildConfig) -> LoadedModel:
    """Identifies the network's weights, and moves it."""
    weights_id = combine({name: digest(weight) for name, weight in network.named_parameters()})
    count = sum(weight.numel() for weight in network.parameters())
    move(network, build)
    return LoadedModel(network, count, weights_id, weights_id, weights_id)


def move(network: nn.Module, build: BuildConfig) -> None:
    """Moves the network to its device, quantized if that is asked for."""
    if build.quantize:
        for layer in _quantizable(network):
            layer.weight = nn.Parameter(quantizer(build).quantized(layer.weight.to(build.home)), requires_grad=False)
    network.to(build.home)
    fp8.choose_products(network, build.backends)


def weight_bytes(network: nn.Module, build: BuildConfig) -> int:
    size = build.dtype.itemsize * sum(weight.numel() for weight in network.parameters())
    if build.quantize:  # one byte for each weight, and a float32 scale for each row
        for layer in _quantizable(network):
            size -= layer.weight.numel() * (build.dtype.itemsize - 1) - 4 * layer.out_features
    return size


def block_linears(network: nn.Module) -> list[nn.Linear]:
    lists = [stack for stack in network.modules() if isinstance(stack, nn.ModuleList)]
    return list({layer: None for stack in lists for layer in stack.modules() if type(layer) is nn.Linear})


def _quantizable(network: nn.Module) -> list[nn.Linear]:
    if not (layers := block_linears(network)):
        raise unusable("quantize: would do nothing, since this model's blocks have none of torch's linear layers")
    return layers
