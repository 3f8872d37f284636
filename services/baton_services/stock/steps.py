"""Follows a call's progress through its scheduler's `step`, which every pipeline calls."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def is_flow(scheduler: Any) -> bool:
    return not hasattr(scheduler, "alphas_cumprod") or bool(scheduler.config.get("use_flow_sigmas"))


def levels_of(scheduler: Any) -> list[float]:
    """A number from 1 to 0 for each timestep, by which two schedules can be compared."""
    if is_flow(scheduler):
        return scheduler.sigmas[:-1].tolist()
    return (scheduler.timesteps / scheduler.config.num_train_timesteps).tolist()


class _WatchedStep:
    """Takes the place of one scheduler's `step`. A pipeline may copy its scheduler, as LTX-2 does for the sound."""

    def __init__(self, watcher: "StepWatcher", scheduler: Any) -> None:
        self._watcher, self._number = watcher, len(watcher.schedulers)
        self.__wrapped__ = type(scheduler).step.__get__(scheduler)  # pipelines inspect its signature
        self._signature = inspect.signature(self.__wrapped__)
        watcher.schedulers.append(scheduler)

    def __deepcopy__(self, copied: dict[int, Any]) -> "_WatchedStep":
        return _WatchedStep(self._watcher, copied[id(self._watcher.schedulers[self._number])])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        watcher, output = self._watcher, self.__wrapped__(*args, **kwargs)
        watcher.results[self._number] = output[0]
        if not self._number:
            named = {name: value for name, value in kwargs.items() if name in self._signature.parameters}
            prediction, timestep, sample, *_ = self._signature.bind(*args, **named).arguments.values()
            watcher.note(prediction, timestep, sample, output)
        if (forced := watcher.forced.get(self._number)) is None:
            return output
        if isinstance(output, tuple):
            return (forced,) * len(output)
        return type(output)(**dict.fromkeys(output.keys(), forced))


class StepWatcher:
    def __init__(self, forced: dict[int, Tensor] | None = None) -> None:
        """With `forced`, every step ends at those latents. Its keys are those of `results`."""
        self.forced = forced or {}
        self.schedulers: list[Any] = []  # the call's own, and then the pipeline's copies of it
        self.results: dict[int, Tensor] = {}  # of each one's last step, by its place in that list
        self.scheduler: Any = None
        self.scales_input = False  # the pipeline has called `scale_model_input`
        self.on_step: Callable[[], None] | None = None
        self.taken = 0  # calls of `step`. A scheduler of a higher order has several for each of the request's steps
        self.planned = 0  # the same in all, once the first has been taken
        self.left_out = 0  # the schedule's first timesteps, which a strength below 1 leaves out
        self.latents = self.sample = self.prediction = torch.empty(0)  # the last step's result, and its inputs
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
        self.scheduler = scheduler
        scheduler.step = _WatchedStep(self, scheduler)
        if not is_flow(scheduler) and hasattr(scheduler, "scale_model_input"):
            scheduler.scale_model_input = self._scale_input
        try:
            yield
        finally:
            for own in self.schedulers:  # these refer to their scheduler, and the cycles would keep both
                del own.step
                vars(own).pop("scale_model_input", None)
            self._last, self.on_step = (), None

    def _scale_input(self, *args: Any, **kwargs: Any) -> Tensor:
        self.scales_input = True
        return type(self.scheduler).scale_model_input(self.scheduler, *args, **kwargs)

    def note(self, prediction: Tensor, timestep: Any, sample: Tensor, output: Any) -> None:
        if not self.taken:
            timesteps = torch.as_tensor(self.scheduler.timesteps).cpu().double()
            first = float(torch.as_tensor(timestep).flatten()[0])
            distances = (timesteps - first).abs()  # of a timestep that comes twice, a call starts at the second
            self.left_out = len(distances) - 1 - int(distances.flip(0).argmin()) if timesteps.ndim == 1 else 0
            self.planned = timesteps.shape[-1] - self.left_out
        self.taken += 1
        self.latents, self.sample, self.prediction = output[0], sample, prediction
        self._last = timestep, output
        if self.on_step:
            self.on_step()

    def noise_share(self, index: int) -> float:
        """The noise's weight in the latents before a step, when it and the picture's add up to 1."""
        timesteps = torch.as_tensor(self.scheduler.timesteps).flatten()
        timestep = float(timesteps[min(self.left_out + index, len(timesteps) - 1)])
        if is_flow(self.scheduler):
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
        if is_flow(self.scheduler):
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
