"""Tensors that record what is done to them.

diffusers converts a layout with all of a checkpoint in memory, and cannot split a quantized weight. So its converters
run on these, and each result is then computed by itself from the stored tensors that it needs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from baton_services.weights.scaled import Read

_ROW_FUNCTIONS = {"chunk", "split", "cat", "clone", "detach", "contiguous", "__getitem__"}


class Lazy(Tensor):
    """It is on the meta device."""

    sources: frozenset[str]  # the names of the stored tensors
    compute: Callable[[Read], Tensor]
    is_rows: bool  # it is only some rows of one source, in some order

    @classmethod
    def of(cls, name: str, shape: tuple[int, ...]) -> "Lazy":
        return cls._make(torch.empty(shape, device="meta"), frozenset([name]), lambda read: read(name), True)

    @classmethod
    def _make(cls, like: Tensor, sources: frozenset[str], compute: Callable[[Read], Tensor], is_rows: bool) -> "Lazy":
        lazy = like.as_subclass(cls)
        lazy.sources, lazy.compute, lazy.is_rows = sources, compute, is_rows
        return lazy

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function is torch.split and not options.get("dim") and isinstance(arguments[1], tuple):
                whole, sizes = arguments[:2]  # FLUX's converter has the published model's width written into it
                arguments = whole, [size * len(whole) // sum(sizes) for size in sizes]
            result = function(*arguments, **options)
            inputs = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Lazy)]
            sources = frozenset().union(*(own.sources for own in inputs))
            takes_rows = function.__name__ in _ROW_FUNCTIONS and all(own.is_rows for own in inputs)

            def compute(read: Read, index: int | None) -> Tensor:
                real, real_options = tree_map_only(Lazy, lambda own: own.compute(read), (arguments, options))
                values = function(*real, **real_options)
                return values if index is None else values[index]

            def record(like: Tensor, index: int | None = None) -> Lazy:
                is_rows = takes_rows and len(sources) == 1 and like.shape[1:] == inputs[0].shape[1:]
                return cls._make(like, sources, lambda read: compute(read, index), is_rows)

            if isinstance(result, Tensor):
                return record(result)
            if type(result) in (tuple, list) and result and isinstance(result[0], Tensor):
                return type(result)(record(like, index) for index, like in enumerate(result))
            return result
