"""The state of one image during denoising: its latents, its place in the schedule and its step caches."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from baton_services.models import flow
from baton_services.models.interfaces import Condition, DitModel, Rows, StepInputs
from baton_services.stages.dit.caches.base import LOST, Reuses, Step, StepCache
from baton_services.stages.dit.redrawing import Source
from baton_services.stages.dit.solvers import SolverChoice, shares_by_step
from baton_services.stages.dit.solvers.fitted import OTHER_SCHEDULE, directions_of
from baton_services.stages.dit.solvers.masked import Masked
from baton_services.stages.dit.trajectory import Trajectory

_OWN_SOLVER = SolverChoice()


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
        choice: SolverChoice = _OWN_SOLVER,
        trajectory: Trajectory | None = None,
    ) -> None:
        """`sigmas` is the whole schedule. An image with a `source` joins it at that one's first step."""
        self.latents = noise  # float32. Never changed in place, so others may keep it
        self.groups = groups
        self.notices = source.notices if source else ()
        self.journal: list[Any] | None = None
        self.refills: set[int] = set()
        self._earlier: deque[Any] = deque()  # the entries of an earlier worker's journal that are still to be taken
        self._left_out = source.first_step if source else 0
        self._shares: list[float] = []  # for each pass so far, the fraction of the blocks that ran
        self._trajectory = trajectory

        rows = sum(len(group.conditions) for group in groups)
        if choice.fitted and not (choice.fitted.has_levels(sigmas[:-1]) and choice.fitted.directions <= rows):
            choice, self.notices = _OWN_SOLVER, (*self.notices, OTHER_SCHEDULE)
        if choice == _OWN_SOLVER:
            choice = SolverChoice(model.solver)
        self.total = len(sigmas) - 1 - self._left_out
        self._visits = choice.visits(self.total)
        times = model.times(sigmas)
        self._times = [times[self._left_out + step] for step in self._visits]
        self._sigmas = [*(sigmas[self._left_out + step] for step in self._visits), sigmas[-1]]
        self._solver = choice.solver(self._sigmas)
        if source:
            self.latents = flow.noised(source.latents, noise, self._sigmas[0])
            if source.mask is not None:
                self._solver = Masked(self._solver, source.latents, noise, source.mask)
        self._guide = model.guide
        self._guidance = guidance
        self.computed: list[float] = []
        self._ask_caches()

    @property
    def done(self) -> bool:
        return len(self._shares) == len(self._visits) or bool(self._trajectory and self._trajectory.is_full)

    @property
    def is_replaying(self) -> bool:
        return bool(self._earlier)

    @property
    def step_inputs(self) -> tuple[float, float, float, float]:
        return self.step.sigma, self._sigmas[len(self._shares) + 1], self._guidance, self.step.time

    @property
    def will_skip(self) -> bool:
        return all(group.skips for group in self.groups)

    @property
    def needs_model(self) -> bool:
        return not (self.will_skip and self.groups[0].cache.reuses is Reuses.PREDICTION)

    @property
    def denoised(self) -> Tensor:
        return self._solver.denoised(len(self._shares) - 1, *self._last_pass)

    @property
    def result(self) -> Tensor | Trajectory:
        return self._trajectory or self.latents

    @property
    def measured(self) -> list[dict[str, list[float]]]:
        return [group.cache.measured for group in self.groups]

    def close(self) -> None:
        pass

    def skip_step(self) -> bool:
        if self.needs_model:
            return False
        self._take([Prediction(group.cache.reuse(self.step), True, 0) for group in self.groups])
        return True

    def advance(self, predictions: list[Prediction]) -> None:
        """Takes one pass, from each group's prediction."""
        if self.is_replaying:
            self._take_earlier(predictions)
            return self._replay()
        if self.journal is not None:  # copies, since each is a view of the whole batch's
            self.journal.append([(prediction.velocities.clone(), prediction.share) for prediction in predictions])
        self._take(predictions)

    def resume(self, journal: Sequence[Any]) -> None:
        self._earlier.extend(journal)
        if len(journal) < len(self._visits):
            for number, group in enumerate(self.groups):
                self.refills |= group.cache.steps_to_refill({at: entry[number][1] for at, entry in enumerate(journal)})
        self._replay()

    def _replay(self) -> None:
        """Takes the earlier journal's passes, up to its end or to one that has to run again."""
        lost = LOST if self.groups[0].cache.reuses is Reuses.RESIDUAL else None
        while self._earlier and len(self._shares) not in self.refills:
            self._take_earlier([Prediction(LOST, False, 1, lost, lost)] * len(self.groups))
            while not self.done and self.skip_step():
                pass
        if self.is_replaying:
            for group in self.groups:
                group.skips = False

    def _take_earlier(self, predictions: list[Prediction]) -> None:
        """Only the residuals come from `predictions`. The rest is the journal's."""
        pairs = zip(predictions, self._earlier.popleft(), strict=True)
        self._take(
            [replace(own, velocities=old.float(), skipped=share < 1, share=share) for own, (old, share) in pairs]
        )

    def _take(self, predictions: list[Prediction]) -> None:
        for group, prediction in zip(self.groups, predictions, strict=True):
            cache = group.cache
            cache.skipped_in_a_row = cache.skipped_in_a_row + 1 if prediction.skipped else 0
            if not prediction.skipped and cache.reuses is not Reuses.NOTHING:
                value = prediction.velocities.clone() if prediction.residual is None else prediction.residual
                cache.store(self.step, value, prediction.probe)

        rows = [row for prediction in predictions for row in prediction.velocities]
        before, velocity = self.latents, self._guide(rows, self._guidance)
        self.latents = self._solver.step(len(self._shares), before, velocity, rows)
        self._last_pass = before, velocity
        if self._trajectory:
            self._trajectory.add(self.step.sigma, before, directions_of(velocity, rows), self.latents)
        self._shares.append(sum(prediction.share for prediction in predictions) / len(predictions))
        self.computed = shares_by_step(self._visits, self._shares, self.total)
        if not self.done:
            self._ask_caches()

    def _ask_caches(self) -> None:
        index, passes = len(self._shares), len(self._visits)
        sigma, time = self._sigmas[index], self._times[index]
        self.step = Step(index, passes, sigma, self._guidance, self.latents, time, self._left_out)
        for group in self.groups:
            group.skips = group.cache.skips(self.step)
