"""Tells a stuck engine from a long step: a step that is making progress keeps entering the model's layers."""

import asyncio
from collections.abc import AsyncIterator

from torch import nn

from baton_services.runtime.device import CoreShare

_POLLS = 8  # in each `stuck_seconds`


def mark_progress_in_layers(model: object, cores: CoreShare) -> None:
    """Marks progress whenever a block of the model starts. `model` is a module, or has modules as attributes."""
    if isinstance(model, nn.Module):
        roots = [model]
    else:
        roots = [value for value in vars(model).values() if isinstance(value, nn.Module)]
    stacks = [stack for root in roots for stack in root.modules() if isinstance(stack, nn.ModuleList | nn.Sequential)]
    for layer in {layer for stack in stacks for layer in stack.children()}:
        if next(layer.children(), None) is not None:  # a block, and not a single operation
            layer.register_forward_pre_hook(lambda *_: cores.mark_progress())


async def stall_ratios(cores: CoreShare, seconds: float) -> AsyncIterator[float]:
    """Yields, at each poll, the longest that a busy thread has made no progress, as a multiple of `seconds`.

    It counts polls and not wall time, so a process that was suspended as a whole does not seem stuck.
    """
    polls: dict[int, int] = {}  # for each progress mark, the polls since it was first seen
    while True:
        await asyncio.sleep(seconds / _POLLS)
        polls = {mark: polls.get(mark, -1) + 1 for mark in cores.progress_marks()}
        yield max(polls.values(), default=0) / _POLLS
