"""Runs several calls of one network as one pass.

Arguments with a batch axis are joined, and the others must be equal. Which ones have such an axis is a `Layout`. The
start-up trial guesses it, and keeps a guess only if the merged pass equals the separate ones.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from baton_services.stock.networks import NetworkCall, bytes_of, tensors_in

_TIMESTEPS = ("timestep", "t")  # diffusers' networks take one for the batch, or one for each row
_TEXT = "encoder_hidden_states"
_TEXT_MASKS = ("encoder_hidden_states_mask", "encoder_attention_mask")
_Plain = bool | int | float | str | None


@dataclass(frozen=True)
class Layout:
    batched: frozenset[str]  # the arguments that have a batch axis, or that are lists with an entry for each row
    ragged: bool  # texts may differ in length: they are padded and masked, or the network takes them as a list


Layouts = dict[Hashable, Layout]  # by `Pass.structure`


@cache
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function)


class Pass:
    """A call's arguments by name, with a timestep for each row."""

    def __init__(self, call: NetworkCall) -> None:
        self.call = call
        signature = _signature(call.function)
        self.arguments: dict[str, Any] = {}
        for name, value in signature.bind(*call.args, **call.kwargs).arguments.items():
            is_rest = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            self.arguments |= value if is_rest else {name: value}
        self.sample: Any = next((value for value in self.arguments.values() if tensors_in(value)), [])
        self.rows = len(self.sample) if isinstance(self.sample, list) or getattr(self.sample, "ndim", False) else 0
        for name in self.arguments.keys() & _TIMESTEPS:
            if isinstance(self.arguments[name], Tensor | int | float):
                timestep = torch.as_tensor(self.arguments[name])
                self.arguments[name] = timestep.flatten().expand(self.rows) if timestep.numel() == 1 else timestep
        has_text = isinstance(self.arguments.get(_TEXT), Tensor) and self.arguments[_TEXT].ndim > 2
        self.mask = next((name for name in _TEXT_MASKS if has_text and name in signature.parameters), None)

    @cached_property
    def structure(self) -> Hashable:
        """Passes of one structure have their tensors in the same arguments. A text's mask may come and go."""
        ranks = ((name, tuple(tensor.ndim for tensor in tensors_in(value))) for name, value in self.arguments.items())
        in_lists = isinstance(self.sample, list)
        named = ((name, own[:1] if in_lists else own) for name, own in ranks if own and name != self.mask)
        return self.call.network, frozenset(named)

    @property
    def has_own_objects(self) -> bool:
        """Such as a request's own cache of keys and values. No other call's arguments can equal them."""
        return not all(isinstance(leaf, Tensor | _Plain) for leaf in pytree.tree_leaves(self.arguments))

    def is_list_of_rows(self, value: Any) -> bool:
        is_fitting_list = isinstance(value, list) and len(value) == self.rows
        return is_fitting_list and (isinstance(self.sample, list) or not tensors_in(value))

    def has_rows(self, name: str) -> bool:
        value = self.arguments.get(name)
        if self.is_list_of_rows(value):
            return True
        tensors = tensors_in(value)
        return bool(tensors) and all(tensor.ndim and len(tensor) == self.rows for tensor in tensors)

    @property
    def text_lengths(self) -> list[int]:
        """Those that a ragged layout lets differ."""
        if self.mask:
            return [self.arguments[_TEXT].shape[1]]
        lists = (value for value in self.arguments.values() if value is not self.sample and self.is_list_of_rows(value))
        return [len(tensor) for value in lists for tensor in tensors_in(value)[:1]]

    def key(self, layout: Layout) -> Hashable:
        """Passes with equal keys can be merged. Those with other adapters never are: a layer may flatten its rows."""
        if not self.rows or not all(map(self.has_rows, layout.batched - {self.mask})):
            return self
        described = []
        for name, value in self.arguments.items():
            if name == self.mask and layout.ragged:
                if value is not None and value.shape != self.arguments[_TEXT].shape[:2]:
                    return self
            elif name in layout.batched and self.has_rows(name):
                described.append((name, self._describe_rows(name, value, layout.ragged)))
            else:
                described.append((name, _describe(value)))
        return self.call.network, frozenset(self.call.scales.items()), frozenset(described)

    def _describe_rows(self, name: str, value: Any, ragged: bool) -> Hashable:
        if self.is_list_of_rows(value):
            if not tensors_in(value):  # such as the pictures' shapes, of which a network may read only the first
                return frozenset(map(_describe, value))
            free = int(ragged and value is not self.sample)
            return frozenset(_describe(row, lambda tensor: tensor.shape[free:]) for row in value)
        free = 2 if ragged and name == _TEXT and self.mask else 1
        return _describe(value, lambda tensor: tensor.shape[free:])


def _by_value(tensor: Tensor) -> Hashable:
    return tensor.shape, bytes_of(tensor)


def _describe(tree: Any, of_tensor: Callable[[Tensor], Hashable] = _by_value) -> Hashable:
    def describe(leaf: Any) -> Hashable:
        if isinstance(leaf, Tensor):
            return leaf.dtype, leaf.device, of_tensor(leaf)
        return repr(leaf) if isinstance(leaf, _Plain) else id(leaf)

    leaves, structure = pytree.tree_flatten(tree)
    return str(structure), *map(describe, leaves)


def guess_layouts(passes: Sequence[Pass]) -> Iterator[Layout]:
    """The layouts to try for passes of one structure, the most general first."""
    first = passes[0]
    fitting = frozenset(name for name in first.arguments if all(own.has_rows(name) for own in passes))
    # An axis of one may be there for broadcasting. Such an argument is the same in every call.
    varying = frozenset(name for name in fitting if len({_describe(own.arguments[name]) for own in passes}) > 1)
    lengths_differ = len({length for own in passes for length in own.text_lengths}) > 1
    for batched in dict.fromkeys([fitting, varying]):
        if lengths_differ:
            yield Layout(batched, ragged=True)
        yield Layout(batched, ragged=False)


def run_merged(passes: Sequence[Pass], layout: Layout) -> list[Any]:
    """Runs passes with equal keys as one, and returns each one's rows of the output."""
    first = passes[0]
    device = tensors_in(first.sample)[0].device

    def join(leaf: Any, *others: Any) -> Any:
        # A scheduler may keep its timesteps on the host, and a network moves only a single one by itself.
        return torch.cat([leaf, *others]).to(device) if isinstance(leaf, Tensor) else leaf

    arguments = dict(first.arguments)
    padded = _padded_texts(passes) if layout.ragged and first.mask else {}
    for name in layout.batched - padded.keys():
        values = [own.arguments.get(name) for own in passes]
        if first.is_list_of_rows(values[0]):
            arguments[name] = list(chain.from_iterable(values))  # type: ignore[arg-type]
        else:
            arguments[name] = pytree.tree_map(join, *values)
    return _split(
        first.call.function(**arguments | padded), [own.rows for own in passes], isinstance(first.sample, list)
    )


def _padded_texts(passes: Sequence[Pass]) -> dict[str, Any]:
    name, longest = str(passes[0].mask), max(own.text_lengths[0] for own in passes)
    given = [own.arguments.get(name) for own in passes]
    texts, masks = [], []
    for own, mask in zip(passes, given, strict=True):
        text = own.arguments[_TEXT]
        padding = longest - text.shape[1]
        texts.append(F.pad(text, (0, 0) * (text.ndim - 2) + (0, padding)))
        masks.append(F.pad(text.new_ones(text.shape[:2]) if mask is None else mask, (0, padding)))
    dtypes = [mask.dtype for mask in given if mask is not None]
    if not dtypes and all(own.text_lengths[0] == longest for own in passes):  # attention is faster with no mask
        return {_TEXT: torch.cat(texts), name: None}
    return {_TEXT: torch.cat(texts), name: torch.cat([mask.to([*dtypes, torch.bool][0]) for mask in masks])}


def _split(output: Any, rows: list[int], in_lists: bool) -> list[Any]:
    def is_rows(value: Any) -> bool:
        return in_lists and isinstance(value, list) and len(value) == sum(rows)

    def parts(leaf: Any) -> Sequence[Any]:
        if is_rows(leaf):
            return [leaf[start:stop] for start, stop in pairwise(accumulate(rows, initial=0))]
        if isinstance(leaf, Tensor):
            return leaf.split(rows)
        if leaf is None:
            return [None] * len(rows)
        raise TypeError(f"its output holds a {type(leaf).__name__}, which has no rows")

    leaves, structure = pytree.tree_flatten(output, is_leaf=is_rows)
    return [pytree.tree_unflatten(own, structure) for own in zip(*map(parts, leaves), strict=True)]
