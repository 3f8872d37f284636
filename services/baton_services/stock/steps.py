"""Follows a call's progress through its scheduler's `step`, which every pipeline calls."""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor


class StepWatcher:
    def __init__(self, forced: Tensor | None = None) -> None:
        """With `forced`, every step ends at those latents."""
        self.scheduler: Any = None
        self.taken = 0  # calls of `step`. A scheduler of a higher order has several for each of the request's steps
        self.planned = 0  # the same in all, once the first has been taken
        self.left_out = 0  # the schedule's first timesteps, which a strength below 1 leaves out
        self.latents = self.sample = self.prediction = torch.empty(0)  # the last step's result, and its inputs
        self._forced = forced
        self._last: tuple[Any, ...] = ()

    @property
    def total(self) -> int:
        return math.ceil(self.planned / getattr(self.scheduler, "order", 1))

    @contextmanager
    def watching(self, scheduler: Any) -> Iterator[None]:
        """Takes one call's own copy of the scheduler, if the pipeline has one."""
        if not hasattr(scheduler, "step"):
            yield
            return
        self.scheduler, step = scheduler, scheduler.step
        signature = inspect.signature(step)

        @wraps(step)
        def watched(*args: Any, **kwargs: Any) -> Any:
            output = step(*args, **kwargs)
            prediction, timestep, sample, *_ = signature.bind(*args, **kwargs).arguments.values()
            self._note(prediction, timestep, sample, output)
            if self._forced is None:
                return output
            if isinstance(output, tuple):
                return (self._forced,) * len(output)
            return type(output)(**dict.fromkeys(output.keys(), self._forced))

        scheduler.step = watched
        try:
            yield
        finally:
            del scheduler.step  # it refers to the scheduler, and the cycle would keep both
            self._last = ()

    def _note(self, prediction: Tensor, timestep: Any, sample: Tensor, output: Any) -> None:
        if not self.taken:
            timesteps = torch.as_tensor(self.scheduler.timesteps).cpu().double()
            first = float(torch.as_tensor(timestep).flatten()[0])
            distances = (timesteps - first).abs()  # of a timestep that comes twice, a call starts at the second
            self.left_out = len(distances) - 1 - int(distances.flip(0).argmin()) if timesteps.ndim == 1 else 0
            self.planned = timesteps.shape[-1] - self.left_out
        self.taken += 1
        self.latents, self.sample, self.prediction = output[0], sample, prediction
        self._last = timestep, output

    @property
    def _is_flow(self) -> bool:
        return not hasattr(self.scheduler, "alphas_cumprod") or self.scheduler.config.get("use_flow_sigmas")

    def noise_share(self, index: int) -> float:
        """The noise's weight in the latents before a step, when it and the picture's add up to 1."""
        timesteps = torch.as_tensor(self.scheduler.timesteps).flatten()
        timestep = float(timesteps[min(self.left_out + index, len(timesteps) - 1)])
        if self._is_flow:
            return timestep / self.scheduler.config.get("num_train_timesteps", 1000)
        alpha = float(self.scheduler.alphas_cumprod[int(timestep)])
        return (1 - alpha) ** 0.5 / ((1 - alpha) ** 0.5 + alpha**0.5)

    def guess(self) -> Tensor:
        """The last step's guess at the finished latents or, where the scheduler's form is unknown, its result."""
        prediction, sample, (timestep, output) = self.prediction, self.sample, self._last
        scheduler, config = self.scheduler, self.scheduler.config
        own = output[1] if len(output) > 1 else None
        if isinstance(own, Tensor) and own.shape == sample.shape:
            return own
        if prediction.shape != sample.shape:
            return self.latents
        if self._is_flow:
            index = getattr(scheduler, "step_index", None)
            if not index or config.get("invert_sigmas") or not 0 <= (sigma := float(scheduler.sigmas[index - 1])) <= 1:
                return self.latents
            return (sample - sigma * prediction).to(self.latents.dtype)
        alpha = float(scheduler.alphas_cumprod[int(timestep)])
        if config.get("prediction_type") == "v_prediction":
            return alpha**0.5 * sample - (1 - alpha) ** 0.5 * prediction
        if config.get("prediction_type") == "sample":
            return prediction
        return (sample - (1 - alpha) ** 0.5 * prediction) / alpha**0.5
