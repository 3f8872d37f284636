"""Samples of one image's latents and predictions, to which `baton calibrate` fits a solver."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton.errors import invalid
from baton.v1.stage_pb2 import DitWork
from baton_services.stages.dit.solvers import SolverChoice

_SAMPLES = 8192  # of each tensor. A step has a few dozen weights at most, so more would not change them
_BYTES_PER_STEP = 2 * 3 * 4 * _SAMPLES  # two passes of three float32 tensors


def check_trajectory(work: DitWork) -> None:
    if work.emit_trajectory and (work.n > 1 or work.emit_latents or work.previews):
        raise invalid("outputs", "trajectory is for one image, with no latents and no previews")


def trajectory_bytes(work: DitWork) -> int:
    return _BYTES_PER_STEP * work.steps if work.emit_trajectory else 0


class Trajectory:
    def __init__(self, choice: SolverChoice) -> None:
        self._max_passes = len(choice.fitted.weights) + 1 if choice.fitted else None
        self._levels: list[float] = []
        self._rows: list[Tensor] = []

    @property
    def is_full(self) -> bool:
        """Whether it has the first pass that a fitted solver has no weights for."""
        return len(self._levels) == self._max_passes

    def add(self, level: float, before: Tensor, directions: Sequence[Tensor], after: Tensor) -> None:
        if not self._rows:
            self._places = torch.randperm(before.numel(), generator=torch.Generator().manual_seed(0))[:_SAMPLES].clone()
            self._rows.append(self._sampled([before] * (1 + len(directions))))
        self._levels.append(level)
        self._rows.append(self._sampled([after, *directions]))

    def outputs(self) -> dict[str, Tensor]:
        """ "trajectory" is [1 + passes, 1 + directions, samples]: the noise, and each pass's result and directions."""
        return {"trajectory": torch.stack(self._rows), "levels": torch.tensor(self._levels)}

    def _sampled(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack([tensor.flatten().cpu()[self._places].float() for tensor in tensors])
