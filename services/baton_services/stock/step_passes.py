"""Collects the outputs of one step's passes, with which another call can take that step without the networks."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from baton_services.stock.merging import Pass
from baton_services.stock.networks import NetworkCall, cloned
from baton_services.weights.components import CONTROLNET


def shapes_of(output: Any) -> Any:
    """In a record, these come back as zeros."""
    return pytree.tree_map_only(Tensor, lambda tensor: torch.empty_like(tensor, device="meta"), output)


class StepPasses:
    def __init__(self) -> None:
        self.step = 0  # the scheduler's calls before these passes
        self._outputs: list[Any] = []
        self._must_run = False

    def add(self, request: NetworkCall, output: Any, step: int) -> None:
        self.step = step
        # A first pass may fill an object that later ones read, such as a cache of the prompt's keys and values.
        makes_objects = not all(isinstance(leaf, Tensor | None) for leaf in pytree.tree_leaves(output))
        self._must_run |= makes_objects or (step == 0 and Pass(request).has_own_objects)
        # A ControlNet's outputs are large, and only the denoiser's passes of the same step read them.
        self._outputs.append(shapes_of(output) if request.network.startswith(CONTROLNET) else cloned(output))

    def have_ended(self, steps_taken: int) -> bool:
        return bool(self._outputs) and steps_taken > self.step

    def take(self) -> list[Any]:
        """Returns no outputs for a step that has to run again."""
        outputs = [] if self._must_run else self._outputs
        self._outputs, self._must_run = [], False
        return outputs
