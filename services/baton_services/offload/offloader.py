"""Makes a worker's networks bring their weights to the device when they are called.

diffusers' group offloading is not used: it knows no other process or thread, and keeps a second copy of what it pins.
"""

from collections.abc import Callable
from functools import wraps
from itertools import chain
from typing import Any

import psutil
import structlog
import torch
from torch import Tensor, nn

from baton_services.backends.packing import release_freed_memory
from baton_services.offload.bundle import Bundle
from baton_services.offload.layout import blocks_of, stays
from baton_services.offload.streaming import BlockStream
from baton_services.offload.turns import Turns
from baton_services.weights.build import BuildConfig

log = structlog.get_logger()

_PINNED_SHARE = {"dit": 0.6, "encoder": 0.2}  # of the host's memory. An encoder's weights travel once for a request
_ENTRIES = ("encode", "decode", "generate")  # a network's methods, beside `forward`


class Visitor:
    """A component: networks that have the device together. As a context manager it is a turn, which may be nested."""

    def __init__(self, device: torch.device, turns: Turns) -> None:
        self._device, self._turns = device, turns
        self._whole: list[Bundle] = []  # of each network, what is there for all of a turn
        self._stream = BlockStream(device)

    def add(self, network: nn.Module, blocks: list[nn.Module]) -> list[Bundle]:
        """Returns the network's bundles, those that travel most often first."""
        streamed = {block: Bundle(block.modules()) for block in blocks}
        bundle_of = {module: bundle for block, bundle in streamed.items() for module in block.modules()}
        self._whole.append(Bundle(module for module in network.modules() if module not in bundle_of))
        self._stream.add(list(streamed.values()))
        for module in network.modules():  # all of them, since families and pipelines also call a network's parts
            if next(module.parameters(), None) is not None:
                module.forward = self._in_turn(module.forward, bundle_of.get(module))
        self.take_turns_in(network, *(name for name in _ENTRIES if hasattr(network, name)))
        return [*streamed.values(), self._whole[-1]]

    def take_turns_in(self, owner: object, *methods: str) -> None:
        """Makes each call of these methods one turn."""
        for name in methods:
            setattr(owner, name, self._in_turn(getattr(owner, name), None))

    def _in_turn(self, function: Callable[..., Any], block: Bundle | None) -> Callable[..., Any]:
        @wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                if block:
                    self._stream.bring(block)
                return function(*args, **kwargs)

        return run

    def __enter__(self) -> None:
        self._turns.begin(self)

    def __exit__(self, *_: object) -> None:
        self._turns.end()

    @torch.inference_mode()
    def arrive(self) -> None:
        for bundle in self._whole:
            buffer = torch.empty(bundle.size, dtype=torch.uint8, device=self._device)
            bundle.upload(buffer)
            bundle.attach(buffer)
        self._stream.open()

    def leave(self) -> None:
        torch.cuda.synchronize(self._device)
        self._stream.close()
        for bundle in self._whole:
            bundle.detach()
        torch.cuda.empty_cache()  # the activations' memory too, which another process cannot use otherwise


class Offloader:
    def __init__(self, build: BuildConfig) -> None:
        self.turns = Turns(build.device, build.shared_file)
        self._build = build
        self._visitors: dict[str, Visitor] = {}
        self._pinnable = _PINNED_SHARE[build.kind] * psutil.virtual_memory().total

    def add(self, component: str, network: nn.Module) -> Visitor:
        """Takes a network whose weights are in the host's memory. Call it before adapters or a pipeline patch it."""
        device = self._build.device
        self.turns.clear()
        if component not in self._visitors:
            self._visitors[component] = Visitor(device, self.turns)
        streams = self._build.offload == "blocks" and not hasattr(network, "decode")  # an autoencoder is small
        for bundle in self._visitors[component].add(network, blocks_of(network) if streams else []):
            self._pin(bundle)
        _move_the_rest(network, device)
        release_freed_memory()
        return self._visitors[component]

    def _pin(self, bundle: Bundle) -> None:
        if 0 < bundle.size <= self._pinnable:
            bundle.pin(self._build.device)
            self._pinnable -= bundle.size
            if not bundle.is_pinned:
                log.warning("the driver pins no more of the host's memory, so the other weights travel more slowly")
                self._pinnable = 0


def offloader_for(build: BuildConfig) -> Offloader | None:
    return None if build.offload == "none" else Offloader(build)


def _move_the_rest(network: nn.Module, device: torch.device) -> None:
    """Moves the vectors and the buffers for good, and makes the network say that it is on the device.

    The libraries take a model's `device` and `dtype` from its first weight, so each model gets an empty one up front.
    """
    moved: dict[Tensor, Tensor] = {}
    for module in network.modules():
        for name, weight in module._parameters.items():
            if weight is not None and stays(weight):
                if weight not in moved:
                    moved[weight] = nn.Parameter(weight.to(device), requires_grad=False)
                module._parameters[name] = moved[weight]  # type: ignore[assignment]
        module._buffers.update({name: own.to(device) for name, own in module._buffers.items() if own is not None})
    model: Any
    for model in network.modules():
        if isinstance(getattr(type(model), "device", None), property) and next(model.parameters(), None) is not None:
            first = nn.Parameter(torch.empty(0, device=device, dtype=model.dtype), requires_grad=False)
            model._parameters = dict(chain([("on_device", first)], model._parameters.items()))
