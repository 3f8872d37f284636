"""Solvers: how an image's latents move, given the model's prediction. Each has a file of its own."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from baton_services.stages.dit.solvers.euler import Euler


class Solver(Protocol):
    """One object serves one image, so it may keep earlier predictions. Tensors have the latents' shape."""

    def step(self, index: int, latents: Tensor, prediction: Tensor) -> Tensor:
        """Returns the latents after step `index`. It must not change its arguments."""

    def denoised(self, index: int, latents: Tensor, prediction: Tensor) -> Tensor:
        """Returns the finished latents that step `index` aims at, for a preview."""


# Each is made from the noise levels: one before each step, and then 0.
SOLVERS: dict[str, Callable[[list[float]], Solver]] = {"euler": Euler}
