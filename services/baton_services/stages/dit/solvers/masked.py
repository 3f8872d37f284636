"""Inpainting with a model that takes no mask: after each step, the latents outside the mask are put back."""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton_services.models import flow
from baton_services.stages.dit.solvers import Solver


@dataclass(frozen=True)
class Masked:
    """Wraps a solver. Outside the mask, the latents are the input picture's at each step's noise level."""

    solver: Solver
    sigmas: list[float]
    picture: Tensor  # its latents
    noise: Tensor
    mask: Tensor  # bool [h, w]; True is redrawn

    def step(self, index: int, latents: Tensor, prediction: Tensor) -> Tensor:
        kept = flow.noised(self.picture, self.noise, self.sigmas[index + 1])
        return torch.where(self.mask, self.solver.step(index, latents, prediction), kept)

    def denoised(self, index: int, latents: Tensor, prediction: Tensor) -> Tensor:
        return torch.where(self.mask, self.solver.denoised(index, latents, prediction), self.picture)
