"""The state of one image during denoising: its latents, its place in the schedule and its step caches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from baton_services.models import flow
from baton_services.models.interfaces import Condition, DitModel, Rows, StepInputs
from baton_services.stages.dit.caches.base import Reuses, Step, StepCache
from baton_services.stages.dit.redrawing import Source
from baton_services.stages.dit.solvers import SOLVERS
from baton_services.stages.dit.solvers.masked import Masked


@dataclass(frozen=True)
class FamilyView:
    """A hand-written family and some guidance rows, as a step cache's `Network`."""

    model: DitModel
    conditions: Sequence[Condition] = ()

    @property
    def depth(self) -> int:
        return self.model.depth

    @property
    def signal_uses_latents(self) -> bool:
        return self.model.signal_uses_latents

    def signal(self, step: Step) -> Tensor:
        rows, grid = len(self.conditions), tuple(step.latents.shape[1:])
        inputs = StepInputs(*step.latents.new_tensor([[step.sigma, step.sigma, step.guidance, step.time]] * rows).T)
        return self.model.cache_signal(step.latents[None], Rows(self.conditions, inputs, [0] * rows, grid))

    def guide(self, velocities: Sequence[Tensor], guidance: float) -> Tensor:
        return self.model.guide(velocities, guidance)

    def image_part(self, residual: Tensor) -> Tensor:
        return residual[:, max(row.leading for row in self.conditions) :]


@dataclass
class CacheGroup:
    """The guidance rows that share a step cache, and so skip together."""

    conditions: Sequence[Condition]  # one for each row
    cache: StepCache[Any]
    skips: bool | None = False  # the cache's decision for the next step; None leaves it to `is_close`


@dataclass(frozen=True)
class Prediction:
    """One cache group's output in a step."""

    velocities: Tensor  # [rows, *latent shape]
    skipped: bool
    share: float  # the fraction of the blocks that ran
    residual: Tensor | None = None
    probe: Tensor | None = None


class DenoiseState:
    def __init__(
        self,
        noise: Tensor,
        sigmas: list[float],
        guidance: float,
        groups: list[CacheGroup],
        model: DitModel,
        source: Source | None = None,
    ) -> None:
        """`sigmas` is the whole schedule. An image with a `source` joins it at that one's first step."""
        self.latents = noise  # float32. Never changed in place, so others may keep it
        self.groups = groups
        self.computed: list[float] = []  # for each step so far, the fraction of the blocks that ran
        self.notices = source.notices if source else ()
        self._left_out = source.first_step if source else 0
        self._sigmas, self._times = sigmas[self._left_out :], model.times(sigmas)[self._left_out :]
        self._solver = SOLVERS[model.solver](self._sigmas)
        if source:
            self.latents = flow.noised(source.latents, noise, self._sigmas[0])
            if source.mask is not None:
                self._solver = Masked(self._solver, self._sigmas, source.latents, noise, source.mask)
        self._guide = model.guide
        self._guidance = guidance
        self._ask_caches()

    @property
    def total(self) -> int:
        return len(self._sigmas) - 1

    @property
    def done(self) -> bool:
        return len(self.computed) == self.total

    @property
    def step_inputs(self) -> tuple[float, float, float, float]:
        return self.step.sigma, self._sigmas[self.step.index + 1], self._guidance, self.step.time

    @property
    def will_skip(self) -> bool:
        return all(group.skips for group in self.groups)

    @property
    def needs_model(self) -> bool:
        return not (self.will_skip and self.groups[0].cache.reuses is Reuses.PREDICTION)

    @property
    def denoised(self) -> Tensor:
        return self._solver.denoised(self._last_step.index, self._last_step.latents, self._velocity)

    @property
    def result(self) -> Tensor:
        return self.latents

    @property
    def measured(self) -> list[dict[str, list[float]]]:
        return [group.cache.measured for group in self.groups]

    def close(self) -> None:
        pass

    def skip_step(self) -> bool:
        if self.needs_model:
            return False
        self.replay()
        return True

    def replay(self) -> None:
        """Takes a step that does not need the model."""
        self.advance([Prediction(group.cache.reuse(self.step), True, 0) for group in self.groups])

    def advance(self, predictions: list[Prediction]) -> None:
        """Takes one step, from each group's prediction."""
        for group, prediction in zip(self.groups, predictions, strict=True):
            cache = group.cache
            cache.skipped_in_a_row = cache.skipped_in_a_row + 1 if prediction.skipped else 0
            if not prediction.skipped and cache.reuses is not Reuses.NOTHING:
                value = prediction.velocities.clone() if prediction.residual is None else prediction.residual
                cache.store(self.step, value, prediction.probe)
        velocities = [row for prediction in predictions for row in prediction.velocities]
        self._velocity = self._guide(velocities, self._guidance)
        self.latents = self._solver.step(self.step.index, self.latents, self._velocity)
        self._last_step = self.step
        self.computed.append(sum(prediction.share for prediction in predictions) / len(predictions))
        if not self.done:
            self._ask_caches()

    def _ask_caches(self) -> None:
        index = len(self.computed)
        sigma, time = self._sigmas[index], self._times[index]
        self.step = Step(index, self.total, sigma, self._guidance, self.latents, time, self._left_out)
        for group in self.groups:
            group.skips = group.cache.skips(self.step)
