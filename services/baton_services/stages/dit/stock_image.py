"""The `ImageState` of a stock pipeline: one call of it, which waits at its next pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from baton.v1.stage_pb2 import DitWork, SizeChoice
from baton_services.stages.dit.caches import config_of
from baton_services.stages.dit.runner import pixels_of
from baton_services.stages.dit.solvers import SolverChoice, shares_by_step
from baton_services.stages.dit.stock_cache import StockCache
from baton_services.stages.dit.trajectory import Trajectory
from baton_services.stages.dit.video_files import NO_SOUND
from baton_services.stock.blocks import Plan
from baton_services.stock.networks import NetworkCall
from baton_services.stock.pipeline_call import PipelineCall
from baton_services.stock.previews import Outputs, Preview, kind_of
from baton_services.stock.step_passes import StepPasses
from baton_services.stock.steps import StepWatcher, levels_of

# The engine waits this long for a pipeline's own code. Then it goes on with other requests, and looks again each step.
_PATIENCE_S, _GLANCE_S = 0.25, 0.005


class StockImage:
    def __init__(self, start: Callable[[StepWatcher], PipelineCall], work: DitWork, size: SizeChoice) -> None:
        """`start` makes a call for this image."""
        config, choice, steps = config_of(work), SolverChoice.of(work), StepWatcher()
        self.computed: list[float] = []
        self.pixels = pixels_of(size)
        self.journal: list[Any] | None = None
        self.refills: set[int] = set()
        self._trajectory = Trajectory(choice) if work.emit_trajectory else None
        if self._trajectory:
            steps.on_step = partial(_trace, steps, self._trajectory)
        self.call = start(steps)
        self.cache = StockCache(config, self.call, size.height / size.width) if config else None
        self._start, self._steps, self._is_fitted = start, work.steps, bool(choice.fitted)
        self._outputs: Outputs | None = {} if work.previews else None
        self._format = work.video.format
        self._passes = StepPasses()
        self._replayed: dict[int, list[Any]] = {}  # an earlier worker's outputs, by the scheduler's calls before them

    @property
    def plan(self) -> Plan | None:
        """What the pass that it waits for does with its blocks."""
        return self.cache.plan if self.cache else None

    @property
    def will_skip(self) -> bool:
        return bool(self.cache and self.cache.skips and self.request)

    @property
    def measured(self) -> list[dict[str, list[float]]]:
        return [self.cache.measured] if self.cache else []

    @property
    def request(self) -> NetworkCall | None:
        """The pass that it waits for. None while the pipeline's own code runs."""
        return self.call.request

    @property
    def done(self) -> bool:
        steps = self.call.steps
        if self._trajectory and not self.call.is_busy:  # it needs no picture
            return self._trajectory.is_full or 0 < steps.planned == steps.taken or self.call.done
        return self.call.done

    @property
    def is_replaying(self) -> bool:
        return self.call.steps.taken in self._replayed

    @property
    def total(self) -> int:
        if self._visits:
            return self._steps
        return min(self.call.steps.total, self._steps) or self._steps  # PNDM has a timestep more than its steps

    @property
    def latents(self) -> Tensor:
        return self.call.steps.latents

    @property
    def notices(self) -> list[str]:
        has_sound = self.done and getattr(self.call.result, "sound", None) is not None
        return self.call.notices + ([NO_SOUND] if has_sound and self._format != "mp4" else [])

    @property
    def denoised(self) -> Preview:
        return Preview(self._start, self.call.steps.guess(), dict(self._outputs or {}))

    @property
    def result(self) -> Any:
        return self._trajectory or self.call.result

    @property
    def _visits(self) -> list[int] | None:
        """The steps that have a pass, if the fitted solver runs."""
        return getattr(self.call.steps.scheduler, "visits", None) if self._is_fitted else None

    def begin(self) -> None:
        self._run_on(_PATIENCE_S)

    def resume(self, journal: Sequence[Any]) -> None:
        self.refills = {step for step, _, outputs in journal if not outputs}
        if self.cache:
            self.refills = self.cache.resume({step: share for step, share, _ in journal}, self.refills)
        self._replayed = {step: [] if step in self.refills else outputs for step, _, outputs in journal}
        self._replay()

    def advance(self, prediction: Any) -> None:
        """`prediction` is the pass's output, or what the pass raised. It is None if the image had no pass."""
        if isinstance(prediction, Exception):
            raise prediction
        if self.request is None:
            self._run_on(_GLANCE_S)
        else:
            self._answer(self.request, prediction)
        self._replay()

    def _replay(self) -> None:
        """Answers passes from the earlier journal, up to its end or to a step that has to run again."""
        while (request := self.request) and (outputs := self._replayed.get(self.call.steps.taken)):
            self._answer(request, outputs.pop(0))

    def _answer(self, request: NetworkCall, output: Any) -> None:
        steps = self.call.steps
        if self._outputs is not None:
            self._outputs[kind_of(request)] = output
        if self.cache:
            self.cache.note(output)
        if self.journal is not None and steps.scheduler is not None and not self.is_replaying:
            self._passes.add(request, output, steps.taken)
        self.call.resume(output)
        self._run_on(_PATIENCE_S)

    def _run_on(self, patience: float) -> None:
        """Runs the pipeline up to its next pass. Its encoding and decoding happen on the way."""
        steps = self.call.steps
        self.call.run_until(lambda request: request.is_pass or bool(self._trajectory and steps.taken), patience)
        if self.call.is_busy:
            return
        if self.cache:
            self.cache.reach(self.request)
        if self.journal is not None and self._passes.have_ended(steps.taken):
            share = self.cache.shares[-1] if self.cache else 1.0
            self.journal.append((self._passes.step, share, self._passes.take()))
        self._count_steps()

    def _count_steps(self) -> None:
        """Only the pipeline's return ends the last step."""
        steps, total = self.call.steps, self.total
        if visits := self._visits:
            by_step = shares_by_step(visits, [1.0] * steps.taken, total)
            self.computed = by_step if self.done else by_step[: total - 1]
            return
        ended = total if self.done else min(steps.taken * total // max(1, steps.planned), total - 1)
        self.computed += [1.0] * (ended - len(self.computed))
        if self.cache and self.done and len(self.cache.shares) >= total:
            self.computed = [float(part.mean()) for part in np.array_split(self.cache.shares, total)]

    def skip_step(self) -> bool:
        return False

    def close(self) -> None:
        self.call.close()


def _trace(steps: StepWatcher, trajectory: Trajectory) -> None:
    level = levels_of(steps.scheduler)[steps.left_out + steps.taken - 1]
    trajectory.add(level, steps.sample, [steps.prediction], steps.latents)
