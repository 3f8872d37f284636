"""Tells a stuck engine from a long step: a step that goes on keeps entering the model's layers."""

import asyncio
from collections.abc import AsyncIterator

from torch import nn

from baton_services.runtime.device import CoreShare

_POLLS = 8  # in the time that it takes to be stuck


def mark_progress_in_layers(model: object, cores: CoreShare) -> None:
    """`model` is a module, or has modules as attributes."""
    if isinstance(model, nn.Module):
        roots = [model]
    else:
        roots = [value for value in vars(model).values() if isinstance(value, nn.Module)]
    stacks = [stack for root in roots for stack in root.modules() if isinstance(stack, nn.ModuleList | nn.Sequential)]
    for layer in {layer for stack in stacks for layer in stack.children()}:
        if next(layer.children(), None) is not None:  # a block, and not a single operation
            layer.register_forward_pre_hook(lambda *_: cores.mark_progress())


async def stall_ratios(cores: CoreShare, seconds: float) -> AsyncIterator[float]:
    """Again and again, how long a busy thread has stood still, as a multiple of `seconds`.

    It counts its own looks, so a process that was paused as a whole is not stuck.
    """
    polls: dict[int, int] = {}  # by beat
    while True:
        await asyncio.sleep(seconds / _POLLS)
        polls = {mark: polls.get(mark, -1) + 1 for mark in cores.progress_marks()}
        yield max(polls.values(), default=0) / _POLLS
