"""Heun's method: each Euler step is taken again, with the mean of the predictions at its two ends."""

from collections.abc import Sequence

from torch import Tensor

from baton_services.stages.dit.solvers.base import Solver


class Heun(Solver):
    @staticmethod
    def visits(steps: int) -> list[int]:
        """0, 1, 1, 2, 2 and so on. The last step ends at no noise, where the model has no prediction."""
        return [(index + 1) // 2 for index in range(2 * steps - 1)]

    def step(self, index: int, latents: Tensor, prediction: Tensor, rows: Sequence[Tensor] = ()) -> Tensor:
        if index % 2 == 0:
            self._start, self._first = latents, prediction
            return latents + (self.sigmas[index + 1] - self.sigmas[index]) * prediction
        return self._start + (self.sigmas[index] - self.sigmas[index - 1]) * (self._first + prediction) / 2
