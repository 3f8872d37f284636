"""Weights that lie side by side in one buffer of the host's, so that one copy takes them all to the device."""

import copy
import mmap
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from baton_services.offload.layout import stays

_ALIGNMENT = 512  # as CUDA's allocator gives, so that cuBLAS picks the kernels that it would for resident weights


class Bundle:
    @torch.inference_mode()
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        """Moves the modules' own weights into the buffer, one at a time."""
        places: dict[int, list[tuple[nn.Module, str]]] = {}  # a tied weight has several
        for module in modules:
            for name, weight in module._parameters.items():
                if weight is not None and not stays(weight):
                    places.setdefault(id(weight), []).append((module, name))
        self._places = list(places.values())
        self.size = sum(_padded(part) for (owner, name), *_ in self._places for part in _parts(owner._parameters[name]))
        self.is_pinned = False
        pages = mmap.mmap(-1, max(self.size, _ALIGNMENT), mmap.MAP_PRIVATE)
        self._host = torch.frombuffer(pages, dtype=torch.uint8)
        self._filled = 0
        self._weights = []
        for own in self._places:
            owner, name = own[0]
            self._weights.append(self._take_in(owner._parameters[name]))
            _put(own, self._weights[-1])

    def _take_in(self, weight: Any) -> Any:
        views = {}
        for part in _parts(weight):
            strides = torch.empty_like(part, device="meta").stride()
            view = self._host.view(part.dtype).as_strided(part.shape, strides, self._filled // part.itemsize)
            views[_key(part)] = view.copy_(part)
            self._filled += _padded(part)
        return _with_parts(weight, lambda part: views[_key(part)])

    def pin(self, device: torch.device) -> None:
        """Locks the pages, so that an upload neither stages them nor makes the host wait. The driver may refuse.

        torch's own pinned memory would round the size up to a power of two.
        """
        runtime = torch.cuda.cudart()
        self.is_pinned = not int(runtime.cudaHostRegister(self._host.data_ptr(), len(self._host), 0))
        if self.is_pinned:
            weakref.finalize(self, lambda host: runtime.cudaHostUnregister(host.data_ptr()), self._host).atexit = False
            return
        with suppress(RuntimeError):  # CUDA keeps the error for the next kernel
            torch.ones(1, device=device)

    @torch.inference_mode()
    def upload(self, buffer: Tensor) -> None:
        """Starts the copy on the current stream. `buffer` is bytes on the device."""
        buffer[: self.size].copy_(self._host[: self.size], non_blocking=True)

    @torch.inference_mode()
    def attach(self, buffer: Tensor) -> None:
        """Gives the modules the weights that were uploaded to `buffer`."""

        def on_device(part: Tensor) -> Tensor:
            return buffer.view(part.dtype).as_strided(part.shape, part.stride(), part.storage_offset())

        for places, weight in zip(self._places, self._weights, strict=True):
            _put(places, _with_parts(weight, on_device))

    def detach(self) -> None:
        """Gives them the host's weights again. Weights never change, so nothing is copied back."""
        for places, weight in zip(self._places, self._weights, strict=True):
            _put(places, weight)


def _put(places: list[tuple[nn.Module, str]], weight: Any) -> None:
    for module, name in places:
        module._parameters[name] = weight
        if hasattr(state := vars(module).get("state"), "CB"):  # bitsandbytes' 8-bit layer keeps its last weight
            state.CB = state.SCB = None  # type: ignore[union-attr]


def _padded(part: Tensor) -> int:
    return -(-part.nbytes // _ALIGNMENT) * _ALIGNMENT


def _key(part: Tensor) -> tuple[Any, ...]:
    return part.data_ptr(), part.shape, part.stride(), part.dtype


def _parts(weight: Any) -> list[Tensor]:
    """The distinct plain tensors that hold a weight's data."""
    found: dict[Any, Tensor] = {}
    _with_parts(weight, lambda part: found.setdefault(_key(part), part))
    return list(found.values())


def _with_parts(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A weight of the same kind, with each of its plain tensors changed."""
    if hasattr(value, "__tensor_flatten__"):  # Baton's and torchao's quantized tensors
        names, context = value.__tensor_flatten__()
        parts = {name: _with_parts(getattr(value, name), change) for name in names}
        return type(value).__tensor_unflatten__(parts, context, value.shape, value.stride())
    if type(value) is Tensor:
        return change(value)
    if isinstance(value, Tensor):  # a parameter. GGUF's and bitsandbytes' keep their formats and scales as attributes
        changed = Tensor._make_subclass(type(value), change(Tensor._make_subclass(Tensor, value)))
    elif type(value).__name__ == "QuantState":  # bitsandbytes'
        changed = copy.copy(value)
    else:
        return value
    vars(changed).update({name: _with_parts(own, change) for name, own in vars(value).items()})
    return changed
