"""diffusers' multistep solvers, on the model's own noise levels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton_services.stages.dit.solvers.base import Solver

_HIGHEST = 1 - 1e-6  # they take the logarithm of 1 - sigma


class Multistep(Solver):
    scheduler_name: str

    def __init__(self, sigmas: list[float]) -> None:
        import diffusers  # slow to import, and HunyuanImage-3 needs it for nothing else

        super().__init__(sigmas)
        kind = getattr(diffusers, self.scheduler_name)
        self._scheduler = kind(use_flow_sigmas=True, prediction_type="flow_prediction")
        self._scheduler.set_timesteps(len(sigmas) - 1)
        self._scheduler.sigmas = torch.tensor(sigmas).clamp(max=_HIGHEST)
        self._scheduler.set_begin_index(0)

    def step(self, index: int, latents: Tensor, prediction: Tensor, rows: Sequence[Tensor] = ()) -> Tensor:
        return self._scheduler.step(prediction[None], self._scheduler.timesteps[index], latents[None]).prev_sample[0]


class DpmSolver(Multistep):
    scheduler_name = "DPMSolverMultistepScheduler"


class UniPc(Multistep):
    scheduler_name = "UniPCMultistepScheduler"
