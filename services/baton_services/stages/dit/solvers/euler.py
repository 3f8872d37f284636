"""Euler's method."""

from collections.abc import Sequence

from torch import Tensor

from baton_services.stages.dit.solvers.base import Solver


class Euler(Solver):
    def step(self, index: int, latents: Tensor, prediction: Tensor, rows: Sequence[Tensor] = ()) -> Tensor:
        return latents + (self.sigmas[index + 1] - self.sigmas[index]) * prediction
