"""One request in the DiT worker: its inputs, and the images that are denoised from them."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean
from typing import Any

from torch import Tensor

from baton.errors import invalid
from baton.v1.gateway_pb2 import Progress, StepCacheReport, Steps
from baton.v1.stage_pb2 import DitWork, Report
from baton_services.kv.row import LoraSelection
from baton_services.runtime.engine import Job
from baton_services.runtime.fair_queue import size_class
from baton_services.runtime.faults import not_finite
from baton_services.stages.dit.journal import JournalPart, read_journal, take_journals
from baton_services.stages.dit.own_prefix import OwnPrefix
from baton_services.stages.dit.runner import ImageState, Runner
from baton_services.transfer.handoff import Handoff

PROGRESS_INTERVAL_S = 0.1  # an event wakes three processes, which would slow a small model's steps


@dataclass(frozen=True)
class PreviewLatents:
    """What a preview is made from."""

    index: int
    step: int
    latents: Any  # from `ImageState.denoised`


def length_class(work: DitWork) -> int:
    return size_class(work.n * work.steps)


class DitJob(Job[Progress | PreviewLatents | list[JournalPart]]):
    """It finishes when every image is denoised. With an `own_prefix`, that is computed first."""

    def __init__(
        self,
        work: DitWork,
        handoff: Handoff,
        runner: Runner,
        priority: int,
        loras: LoraSelection,
        own_prefix: OwnPrefix | None,
    ) -> None:
        super().__init__(priority)
        last_token = handoff.last_token()
        sizes = [size for size in work.sizes if len(work.sizes) == 1 or size.token_id == last_token]
        if not sizes:
            raise invalid("sizes", f"none stands for the upstream's last token, {last_token}")
        handoff.add_values(work.values)
        self.size = sizes[0]
        self.batch_key = runner.batch_key(self.size)
        self.lane = (self.batch_key, length_class(work))
        self.own_prefix = own_prefix
        self.states: Sequence[ImageState] = []  # empty until `begin`
        self.denoising_from = 0.0  # the start of its first denoise step
        self.results: list[Any] = []  # for `Runner.decode`, once it has finished
        self.report = Report()
        self._work = work
        self._handoff = handoff
        self._runner = runner
        self._scales = loras.scales
        self._reported_at = -math.inf

    @property
    def width(self) -> int:
        return self._work.n

    def begin(self, own_kv: Sequence[Tensor] = ()) -> None:
        """Makes the images. `own_kv` is each row's state from `own_prefix`."""
        own: list[dict[str, Tensor]] = [{"kv": kv} for kv in own_kv]
        rows = [(given or {}) | (computed or {}) for given, computed in zip_longest(self._handoff.take(), own)]
        self.own_prefix = None
        self.states = self._runner.start(self._work, self.size, rows or [{}], self._scales)
        for index, state in enumerate(self.states):
            state.journal = [] if self._work.sends_journal else None
            if earlier := read_journal(self._work, index, self._runner.model):
                state.resume(earlier)
        self._work.ClearField("journal")
        self._report_progress()

    def advance(self, state: ImageState, prediction: Any) -> None:
        """Takes the pass that the model has run, and those after it that do not need the model."""
        ended, was_replaying = len(state.computed), state.is_replaying
        state.advance(prediction)
        if was_replaying:  # the client has had those steps' previews
            ended = len(state.computed)
        previews = _preview_steps(state.total, self._work.previews)
        while not state.done:
            if not previews.isdisjoint(range(ended + 1, len(state.computed) + 1)):  # a pass may end several steps
                self.outbox.append(PreviewLatents(self.states.index(state), len(state.computed), state.denoised))
            ended = len(state.computed)
            if not state.skip_step():
                break
        if not state.latents.isfinite().all():
            return self.finish(not_finite())
        self._report_progress()

    def _report_progress(self) -> None:
        ended = sum(len(own.computed) for own in self.states) // len(self.states)
        done, now = all(own.done for own in self.states), time.perf_counter()
        is_due = ended > self.steps_run and (now - self._reported_at >= PROGRESS_INTERVAL_S or done)
        self.steps_run = ended
        if parts := take_journals(self.states, everything=is_due):  # first, so that no step is reported and then lost
            self.outbox.append(parts)
        if is_due:
            self._reported_at = now
            self.outbox.append(Progress(step=ended, total=self.states[0].total))
        if done:
            self.results = [own.result for own in self.states]
            self.report = self._summary()
            self.finish()

    def release(self) -> None:
        for state in self.states:
            state.close()
        self._handoff.clear()
        self.own_prefix = None
        self.states = []

    def _summary(self) -> Report:
        computed = _means([state.computed for state in self.states])
        report = Report(steps=Steps(total=len(computed), computed=round(sum(computed), 9)))
        report.steps.redone = max(len(state.refills) for state in self.states)
        report.notices.extend(dict.fromkeys(notice for state in self.states for notice in state.notices))
        if self._work.cache_backend:
            report.step_cache.CopyFrom(StepCacheReport(backend=self._work.cache_backend, computed=computed))
            measured = [own for state in self.states for own in state.measured]
            report.step_cache.measured.update({name: _means([own[name] for own in measured]) for name in measured[0]})
        return report


def _preview_steps(total: int, previews: int) -> set[int]:
    return {max(1, total * (index + 1) // (previews + 1)) for index in range(previews)}


def _means(lists: list[list[float]]) -> list[float]:
    return [fmean(column) for column in zip(*lists, strict=True)]
