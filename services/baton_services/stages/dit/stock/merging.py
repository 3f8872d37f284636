"""Runs several calls of a denoiser as one pass.

Arguments with a batch axis are concatenated, and the others must be equal.
"""

import inspect
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from baton_services.models.interfaces import StockModel

_TIMESTEP = "timestep"  # diffusers' denoisers take one for the batch, or one for each row


class DenoiserCall:
    """The arguments that a pipeline gave its denoiser, by name."""

    def __init__(self, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.arguments = dict(signature.bind(*args, **kwargs).arguments)
        self.sample: Tensor = next(iter(self.arguments.values()))
        self.rows = len(self.sample)

    @cached_property
    def key(self) -> Hashable:
        """Calls with equal keys can be merged."""
        leaves, structure = pytree.tree_flatten(self.by_row)
        return str(structure), *map(self._describe, leaves)

    @cached_property
    def by_row(self) -> dict[str, Any]:
        """The arguments, with a timestep for each row."""
        if _TIMESTEP not in self.arguments:
            return self.arguments
        timestep = torch.as_tensor(self.arguments[_TIMESTEP])
        if timestep.ndim == 0:
            timestep = timestep.expand(self.rows)
        return self.arguments | {_TIMESTEP: timestep}

    def has_rows(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.ndim > 0 and len(value) == self.rows

    def _describe(self, value: Any) -> Hashable:
        if self.has_rows(value):
            return value.shape[1:], value.dtype, value.device
        if isinstance(value, bool | int | float | str | None):
            return repr(value)
        return id(value)


def run_alone(model: StockModel, call: DenoiserCall) -> Any:
    return _forward(model, call.arguments)


def run_merged(model: StockModel, calls: Sequence[DenoiserCall]) -> list[Any]:
    """Runs calls with equal keys as one pass, and returns each one's rows of the output."""

    def merge(first: Any, *others: Any) -> Any:
        # A scheduler may keep its timesteps on the host, and a denoiser moves only a single one by itself.
        return torch.cat([first, *others]).to(model.device) if calls[0].has_rows(first) else first

    output = _forward(model, pytree.tree_map(merge, *(call.by_row for call in calls)))
    leaves, structure = pytree.tree_flatten(output)
    split = [leaf.split([call.rows for call in calls]) for leaf in leaves]
    return [pytree.tree_unflatten(own, structure) for own in zip(*split, strict=True)]


def _forward(model: StockModel, arguments: dict[str, Any]) -> Any:
    """Calls the denoiser in its own dtype, and returns float32 for the pipeline.

    The timestep is not cast, since it would lose digits.
    """
    narrowed = {name: value if name == _TIMESTEP else _cast(value, model.dtype) for name, value in arguments.items()}
    return _cast(model.denoiser(**narrowed), torch.float32)


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return pytree.tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree)
