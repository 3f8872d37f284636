"""One request in the DiT worker: a prefix, and the images that are denoised against it."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, zip_longest
from statistics import fmean

import grpc
import torch
from torch import Tensor

from baton.config.information import initial_latents, sigmas_of
from baton.errors import BatonError, invalid
from baton.v1.gateway_pb2 import Progress, StepCacheReport, Steps
from baton.v1.stage_pb2 import DitWork, Report
from baton_services.kv.row import NO_LORAS, LoraSelection
from baton_services.models import flow
from baton_services.models.interfaces import DitModel, Source
from baton_services.runtime.engine import Job
from baton_services.stages.dit.caches import new_cache
from baton_services.stages.dit.checks import cache_config
from baton_services.stages.dit.denoise_state import CacheGroup, DenoiseState, Prediction
from baton_services.stages.dit.own_prefix import OwnPrefix
from baton_services.transfer.handoff import Handoff

PROGRESS_INTERVAL_S = 0.05  # an event wakes three processes, which would slow a small model's steps


@dataclass(frozen=True)
class PreviewLatents:
    """What a preview is made from."""

    index: int
    step: int
    latents: Tensor


class DitJob(Job[Progress | PreviewLatents]):
    """It gets its prefix from `source`, and finishes when it has every image's latents."""

    def __init__(
        self,
        work: DitWork,
        source: Handoff | OwnPrefix,
        model: DitModel,
        priority: int = 0,
        loras: LoraSelection = NO_LORAS,
    ) -> None:
        super().__init__(priority)
        self._tokens = source.tokens if isinstance(source, Handoff) else []
        last_token = self._tokens[-1] if self._tokens else None
        sizes = [size for size in work.sizes if len(work.sizes) == 1 or size.token_id == last_token]
        if not sizes:
            raise invalid("sizes", f"none stands for the upstream's last token, {last_token}")
        self.size, self.priority = sizes[0], priority
        self._shape = model.latent_shape(self.size.width, self.size.height)
        self._work = work
        self._scales = loras.scales
        self._reported_at = -math.inf
        self._preview_steps = {max(1, work.steps * (i + 1) // (work.previews + 1)) for i in range(work.previews)}
        self.grid = self._shape[1:]
        self.source: Handoff | OwnPrefix | None = source
        self.states: list[DenoiseState] = []
        self.denoising_from = 0.0  # the start of its first denoise step
        self.latents: list[Tensor] = []  # the result, like `report`
        self.report = Report()

    def begin(self, prefix: Sequence[Tensor], model: DitModel) -> None:
        """prefix: each row's state. All the images share it."""
        work, config = self._work, cache_config(self._work)
        rows = [model.condition(source, self.grid) for source in self._sources(prefix)]
        row_groups = [[row] for row in rows] if new_cache(config, model).row_by_row else [rows]
        sigmas = sigmas_of(work.additional_information) or model.schedule(work.steps, self.grid, work.flow_shift)
        given = initial_latents(work.additional_information)
        for index in range(work.n):
            seed = (work.seed + index) % 2**64
            noise = flow.noise(self._shape, seed) if given is None else torch.from_numpy(given[index])
            groups = [CacheGroup(group, new_cache(config, model, group)) for group in row_groups]
            self.states.append(DenoiseState(noise.to(model.device), sigmas, work.guidance, groups, model))
        self.source = None

    def _sources(self, prefix: Sequence[Tensor]) -> Iterator[Source]:
        work = self._work
        for row, (state, own) in enumerate(zip_longest(prefix, work.lettering)):
            texts = [own.ids[start:stop] for start, stop in pairwise(accumulate(own.lengths, initial=0))] if own else []
            yield Source(state, self._scales, row == 0, self._tokens, texts, work.embedded_guidance)

    def advance(self, state: DenoiseState, predictions: list[Prediction]) -> None:
        """Takes the step that the model has run, and those after it that do not need the model."""
        state.advance(predictions)
        while not state.done:
            if len(state.computed) in self._preview_steps:
                self.outbox.append(PreviewLatents(self.states.index(state), len(state.computed), state.guess))
            if state.needs_model:
                break
            state.replay()
        if not state.latents.isfinite().all():
            self.finish(BatonError(grpc.StatusCode.INTERNAL, "the image's values are not finite"))
            return
        ended, now = sum(len(own.computed) for own in self.states) // len(self.states), time.perf_counter()
        if ended > self.steps_run and (now - self._reported_at >= PROGRESS_INTERVAL_S or ended == self._work.steps):
            self._reported_at = now
            self.outbox.append(Progress(step=ended, total=self._work.steps))
        self.steps_run = ended
        if ended == self._work.steps:
            self.latents, self.report = [own.latents for own in self.states], self._summary()
            self.finish()

    def release(self) -> None:
        self.source, self.states = None, []

    def _summary(self) -> Report:
        computed = _means([state.computed for state in self.states])
        report = Report(steps=Steps(total=self._work.steps, computed=round(sum(computed), 9)))
        if self._work.cache_backend:
            report.step_cache.CopyFrom(StepCacheReport(backend=self._work.cache_backend, computed=computed))
            measured = [group.cache.measured for state in self.states for group in state.groups]
            report.step_cache.measured.update({name: _means([own[name] for own in measured]) for name in measured[0]})
        return report


def _means(lists: list[list[float]]) -> list[float]:
    return [fmean(column) for column in zip(*lists, strict=True)]
