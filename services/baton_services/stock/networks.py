"""Makes a pipeline pause wherever it calls one of its networks.

The network itself is patched, and no stand-in takes its place, since pipelines check their networks' classes and nest
other pipelines. On any thread but a pipeline's, the patch does nothing.
"""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from baton_services.backends.lora import Scales

_METHODS = ("forward", "encode", "decode", "generate")


@dataclass(eq=False)
class NetworkCall:
    network: str
    method: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_pass: bool  # of a denoiser or a ControlNet, and not of an encoder or an autoencoder
    scales: Scales = field(default_factory=dict)  # the request's adapters


pause: ContextVar[Callable[[NetworkCall], Any] | None] = ContextVar("pause", default=None)  # set on a pipeline's thread


def is_autoencoder(network: nn.Module) -> bool:
    return hasattr(network, "decode")


def intercept(name: str, network: Any, is_encoder: bool) -> None:
    has_passes = not is_encoder and not is_autoencoder(network)
    for method in _METHODS:
        if hasattr(network, method):
            _patch(name, network, method, is_pass=has_passes and method == "forward")
    if is_encoder:  # pipelines also call an encoder's parts, such as its language model without the head
        for part in list(network.modules())[1:]:
            _patch(name, part, "forward", is_pass=False)
    # These two change the network for all requests. Some pipelines widen their autoencoder for the length of one call.
    network.to = lambda *args, **kwargs: network
    if hasattr(network, "cache_context"):
        network.cache_context = lambda *args, **kwargs: nullcontext()


def _patch(name: str, module: nn.Module, method: str, is_pass: bool) -> None:
    function = getattr(module, method)

    @wraps(function)
    def pausing(*args: Any, **kwargs: Any) -> Any:
        if (hand_over := pause.get()) is None:
            return function(*args, **kwargs)
        return hand_over(NetworkCall(name, method, function, args, kwargs, is_pass))

    setattr(module, method, pausing)


def pose_as_float32(denoiser: Any) -> None:
    """Keeps a pipeline of pixels in float32 around its denoiser. It ends in NumPy, which has no bfloat16."""
    dtype, forward = denoiser.dtype, denoiser.forward

    @wraps(forward)
    def casting(sample: Tensor, *args: Any, **kwargs: Any) -> Any:
        return cast_floats(forward(sample.to(dtype), *args, **kwargs), torch.float32)

    denoiser.forward = casting
    posed = property(lambda _: torch.float32 if pause.get() else dtype)  # its own code asks too, on the engine thread
    denoiser.__class__ = type(type(denoiser).__name__, (type(denoiser),), {"dtype": posed})


def cast_floats(tree: Any, dtype: torch.dtype) -> Any:
    return pytree.tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree)


def cloned(tree: Any) -> Any:
    """A pipeline may change its tensors in place."""
    return pytree.tree_map_only(Tensor, torch.clone, tree)


def bytes_of(tensor: Tensor) -> bytes:
    own = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)  # even one value may have a stride of 0
    return own.flatten().view(torch.uint8).numpy().tobytes()


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]
