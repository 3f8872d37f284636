"""One image: a call of the pipeline that pauses wherever it would run its denoiser."""

import copy
import inspect
from functools import wraps
from typing import Any

import PIL.Image
import torch
from torch import nn

from baton_services.models.interfaces import StockModel
from baton_services.stages.dit.stock.merging import DenoiserCall
from baton_services.stages.dit.stock.paused_call import Pause, PausedCall


class _PausingDenoiser(nn.Module):
    """Stands in for the denoiser in one copy of the pipeline."""

    dtype = torch.float32  # a pipeline draws its noise in this, so a seed means the same in any dtype

    def __init__(self, model: StockModel, pause: Pause[DenoiserCall]) -> None:
        super().__init__()
        self._model = model
        self._pause = pause
        self._signature = inspect.signature(model.denoiser.forward)
        self.device = model.device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model.denoiser, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._pause(DenoiserCall(self._signature, args, kwargs))


class PipelineCall:
    """The `ImageState` of a stock pipeline."""

    will_skip = False

    def __init__(self, model: StockModel, steps: int, seed: int) -> None:
        """Runs the pipeline up to its first call of the denoiser."""
        self.computed: list[float] = []
        self.measured: list[dict[str, list[float]]] = []
        self.latents = torch.empty(0)  # from the scheduler's last step
        self.denoised: Any = None  # the same step's guess at the finished image, if the scheduler makes one
        self._steps = steps
        self._scheduler_steps = 0
        self._progress = 0  # the same, counted in the request's steps
        self._call = PausedCall[DenoiserCall](lambda pause: self._run(model, seed, pause), model.device)

    @property
    def done(self) -> bool:
        return self._call.request is None

    @property
    def denoiser_call(self) -> DenoiserCall:
        assert self._call.request
        return self._call.request

    @property
    def result(self) -> PIL.Image.Image:
        return self._call.result

    def advance(self, prediction: Any) -> None:
        self._call.resume(prediction)
        # Some schedulers have more timesteps than the request has steps. Only the pipeline's return ends the last.
        ended = self._steps if self.done else min(self._progress, self._steps - 1)
        self.computed += [1.0] * (ended - len(self.computed))

    def skip_step(self) -> bool:
        return False

    def close(self) -> None:
        self._call.close()

    def _run(self, model: StockModel, seed: int, pause: Pause[DenoiserCall]) -> Any:
        pipeline = copy.copy(model.pipeline)
        scheduler = copy.deepcopy(pipeline.scheduler)
        # Not through setattr, which would record the stand-in's class in the pipeline's configuration.
        vars(pipeline).update({model.denoiser_name: _PausingDenoiser(model, pause), "scheduler": scheduler})
        step = scheduler.step

        @wraps(step)
        def recording_step(*args: Any, **kwargs: Any) -> Any:
            output = step(*args, **kwargs)
            self._note_step(output, len(scheduler.timesteps))
            return output

        scheduler.step = recording_step
        try:
            # The generator is on the CPU, so that a seed means the same on every device.
            return pipeline(num_inference_steps=self._steps, generator=torch.Generator().manual_seed(seed))[0][0]
        finally:
            del scheduler.step  # it refers to the scheduler, and the cycle would keep both

    def _note_step(self, output: Any, timesteps: int) -> None:
        self.latents = output[0]
        self.denoised = getattr(output, "pred_original_sample", None)
        self._scheduler_steps += 1
        self._progress = self._scheduler_steps * self._steps // timesteps
