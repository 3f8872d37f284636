"""The fitted solver: after each pass, the latents are a weighted sum of the first noise and all the predictions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton.config.solvers import FittedConfig
from baton_services.stages.dit.solvers.base import Solver

OTHER_SCHEDULE = "The fitted solver was calibrated for another size or pipeline, so the full schedule runs."


def directions_of(prediction: Tensor, rows: Sequence[Tensor]) -> list[Tensor]:
    """What one pass adds to the sum. The second lets the weights choose the guidance anew for each term."""
    return [prediction, rows[0] - rows[1]] if len(rows) == 2 else [prediction]


class Fitted(Solver):
    def __init__(self, sigmas: list[float], config: FittedConfig) -> None:
        super().__init__(sigmas)
        self._config = config
        self._terms: list[Tensor] = []

    def step(self, index: int, latents: Tensor, prediction: Tensor, rows: Sequence[Tensor] = ()) -> Tensor:
        if index == len(self._config.weights):  # a calibration wants only this pass's prediction
            return latents
        if not self._terms:
            self._terms.append(latents)
        self._terms += directions_of(prediction, rows)[: self._config.directions]
        total = torch.zeros_like(latents)
        for term, weight in zip(self._terms, self._config.weights[index], strict=True):
            total.add_(term, alpha=weight)
        return total
