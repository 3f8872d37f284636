"""Records what a transformer's blocks add to their inputs, and skips them by adding that again.

A block returns some of its arguments, changed: these are its streams, such as the image's and the text's. Which ones
they are is seen the first time that it runs. What the network adds between its blocks, as for a ControlNet, is no part
of a residual, so it stays fresh in a pass that skips them.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from baton_services.stock.networks import tensors_in

Stream = tuple[str, int]  # a list of blocks, and the place of a block's argument
Residual = dict[Stream, Tensor]  # float32


@dataclass
class Plan:
    """What one pass does with its blocks, which are numbered in the order in which they run."""

    skipped: dict[range, Residual] = field(default_factory=dict)  # with what stands in for them
    recorded: range = range(0)
    stop: int | None = None  # the pass is given up before this block
    wants_signal: bool = False  # it is given up at its first attention, whose input is the `signal`
    # The pass fills these in.
    residual: Residual = field(default_factory=dict)
    signal: Tensor | None = None
    count: int = 0


class _GivenUp(BaseException):
    pass


_plan: ContextVar[Plan | None] = ContextVar("plan", default=None)


@contextmanager
def following(plan: Plan | None) -> Iterator[None]:
    """Takes one pass."""
    token = _plan.set(plan)
    try:
        with suppress(_GivenUp):
            yield
    finally:
        _plan.reset(token)


@contextmanager
def following_together(plans: Sequence[Plan], rows: Sequence[int]) -> Iterator[None]:
    """Takes the merged pass of calls whose plans differ only in their residuals, or that have none."""
    if not plans:
        yield
        return
    skipped = {
        blocks: {stream: torch.cat([plan.skipped[blocks][stream] for plan in plans]) for stream in residual}
        for blocks, residual in plans[0].skipped.items()
    }
    joined = Plan(skipped, plans[0].recorded)
    with following(joined):
        yield
    for stream, change in joined.residual.items():
        for plan, own in zip(plans, change.split(list(rows)), strict=True):
            plan.residual[stream] = own


def wants_signal() -> bool:
    return bool((plan := _plan.get()) and plan.wants_signal)


def stacks_of(network: nn.Module) -> dict[str, nn.ModuleList]:
    """The network's own lists of attention blocks. Its refiners are few, and always run."""
    lists = ((name, part) for name, part in network.named_children() if isinstance(part, nn.ModuleList))
    return {name: stack for name, stack in lists if "refiner" not in name and _attention_in(stack)}


def patch_blocks(network: nn.Module) -> None:
    """Makes the network's blocks follow plans."""
    for name, stack in stacks_of(network).items():
        for block in stack:
            block.forward = _Block(name, block)
        if attention := _attention_in(stack[0]):
            attention.forward = partial(_take_signal, attention.forward)


def _attention_in(module: nn.Module) -> nn.Module | None:
    return next((part for part in module.modules() if type(part).__name__.endswith("Attention")), None)


def _take_signal(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and (plan := _plan.get()) and plan.wants_signal:
        plan.signal = kwargs["hidden_states"] if "hidden_states" in kwargs else tensors_in([args, kwargs])[0]
        raise _GivenUp
    return forward(*args, **kwargs)


class _Block:
    def __init__(self, stack: str, block: nn.Module) -> None:
        self._stack, self._forward = stack, block.forward
        self._names = list(inspect.signature(type(block).forward).parameters)[1:]
        self._streams: list[int | None] = []  # for each leaf of its output, the argument that it continues
        self._structure: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (plan := _plan.get()) is None:
            return self._forward(*args, **kwargs)
        index, plan.count = plan.count, plan.count + 1
        if index == plan.stop:
            raise _GivenUp
        inputs: list[Any] = [*args, *map(kwargs.get, self._names[len(args) :])]
        for blocks, residual in plan.skipped.items():
            if index in blocks:
                return self._skip(inputs, residual)
        if index not in plan.recorded:
            return self._forward(*args, **kwargs)
        for place in self._streams or range(len(inputs)):  # a block may add to its input in place
            if place is not None and isinstance(inputs[place], Tensor):
                inputs[place] = inputs[place].clone()
        output = self._forward(*args, **kwargs)
        self._record(inputs, output, plan.residual)
        return output

    def _skip(self, inputs: list[Any], residual: Residual) -> Any:
        """The first skipped block of a list takes all of that list's residual."""
        for place in self._streams:
            if place is not None and (change := residual.pop((self._stack, place), None)) is not None:
                inputs[place] = (inputs[place] + change).to(inputs[place].dtype)
        leaves = [None if place is None else inputs[place] for place in self._streams]
        return pytree.tree_unflatten(leaves, self._structure)

    def _record(self, inputs: list[Any], output: Any, residual: Residual) -> None:
        leaves, structure = pytree.tree_flatten(output)
        if not self._streams:
            self._structure = structure
            self._streams = [None if leaf is None else _continued(leaf, inputs) for leaf in leaves]
        for place, leaf in zip(self._streams, leaves, strict=True):
            if place is not None:
                residual[self._stack, place] = leaf.float() - inputs[place] + residual.get((self._stack, place), 0)


def _continued(output: Tensor, inputs: list[Any]) -> int:
    """The place of the nearest input of the same shape."""
    alike = [place for place, own in enumerate(inputs) if isinstance(own, Tensor) and own.shape == output.shape]
    if not alike:
        raise ValueError("its blocks change the shapes of their inputs")
    return min(alike, key=lambda place: float((output.float() - inputs[place]).norm()))
