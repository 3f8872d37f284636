"""Inpainting with a model that takes no mask: after each step, the latents outside the mask are put back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton_services.models import flow
from baton_services.stages.dit.solvers.base import Solver


class Masked(Solver):
    """Wraps a solver. Outside the mask, the latents are the input picture's at each step's noise level."""

    def __init__(self, solver: Solver, picture: Tensor, noise: Tensor, mask: Tensor) -> None:
        """`picture` is the input's latents. `mask` is bool [h, w], and True is redrawn."""
        super().__init__(solver.sigmas)
        self._solver, self._picture, self._noise, self._mask = solver, picture, noise, mask

    def step(self, index: int, latents: Tensor, prediction: Tensor, rows: Sequence[Tensor] = ()) -> Tensor:
        kept = flow.noised(self._picture, self._noise, self.sigmas[index + 1])
        return torch.where(self._mask, self._solver.step(index, latents, prediction, rows), kept)

    def denoised(self, index: int, latents: Tensor, prediction: Tensor) -> Tensor:
        return torch.where(self._mask, self._solver.denoised(index, latents, prediction), self._picture)
