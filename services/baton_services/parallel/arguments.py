"""A call's arguments on their way to the other ranks. Only registered functions can be named."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from baton_services.parallel.ranks import CALLABLES, name_of
from baton_services.transfer.tensors import dtype_name, to_raw

_MAX_INLINE_BYTES = 1 << 17  # on a CPU, a larger tensor is quicker in a broadcast of its own


@dataclass(frozen=True)
class Split:
    parts: list[Tensor]  # one for each rank


@dataclass(frozen=True)
class PerRank:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Encoder:
    """Turns arguments into JSON. It sets their tensors aside, in the order in which `decode` indexes them."""

    def __init__(self, device: torch.device, number_of: Mapping[int, int]) -> None:
        """`number_of` has the number of each object that all the ranks hold, by its id."""
        self._device, self._number_of = device, number_of
        self.tensors: list[list[Tensor]] = []  # for each, the one that all get or one for each rank
        self.described: list[tuple[str, list[int], str]] = []  # each one's dtype, shape, and way of travelling
        self.inline = bytearray()

    def encode(self, value: Any) -> Any:
        if id(value) in self._number_of:
            return {"held": self._number_of[id(value)]}
        if isinstance(value, Split):
            return self._set_aside(value.parts, "scatter")
        if isinstance(value, Tensor):
            value = value.contiguous()
            if not value.is_cpu or (self._device.type == "cpu" and value.nbytes > _MAX_INLINE_BYTES):
                return self._set_aside([value], "broadcast")
            self.inline += to_raw(value).data.tobytes()
            return self._set_aside([value], "inline")
        if isinstance(value, PerRank):
            return {"each": name_of(value.function), "arguments": self.encode(value.arguments)}
        if isinstance(value, list | tuple):
            return [self.encode(item) for item in value]
        return {"mapping": value} if isinstance(value, dict) else value

    def _set_aside(self, parts: list[Tensor], way: str) -> Any:
        self.tensors.append(parts)
        self.described.append((dtype_name(parts[0].dtype), list(parts[0].shape), way))
        return {"tensor": len(self.tensors) - 1}


def decode(value: Any, tensors: Sequence[Tensor], held: Mapping[int, Any]) -> Any:
    """Rebuilds the arguments, and calls the functions among them."""
    match value:
        case list():
            return [decode(item, tensors, held) for item in value]
        case {"held": number}:
            return held[number]
        case {"tensor": index}:
            return tensors[index]
        case {"each": name, "arguments": arguments}:
            return CALLABLES[name](*decode(arguments, tensors, held))
        case {"mapping": mapping}:
            return mapping
    return value
