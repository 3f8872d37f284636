"""The DiT stage's step.

Only images of one size can share a pass, so each size is a lane, and prefixes that the stage computes itself are one
more. Lanes share the device by time, not by turns: a small image takes many steps for each step of a large one.
"""

import time
from collections import defaultdict
from functools import partial

from baton_services.models.interfaces import DitModel
from baton_services.runtime.engine import run_bisecting
from baton_services.stages.dit.denoise import predict
from baton_services.stages.dit.denoise_state import DenoiseState
from baton_services.stages.dit.job import DitJob
from baton_services.stages.dit.own_prefix import OwnPrefix
from baton_services.transfer.handoff import Handoff

Lane = tuple[int, int] | None  # a grid, or None for prefixes

_MOST_HALVINGS = 6  # each point of priority below the highest halves a lane's share of the time, so far and no further


class Scheduler:
    def __init__(self, model: DitModel, max_batch: int) -> None:
        self._model = model
        self._max_batch = max_batch
        self._used: dict[Lane, float] = {}  # the seconds that each lane is ahead of the one that has had the least

    def step(self, ready: list[DitJob], stalled: list[DitJob]) -> list[DitJob]:
        lanes: dict[Lane, list[DitJob]] = defaultdict(list)
        for job in ready:
            lanes[None if isinstance(job.source, OwnPrefix) else job.grid].append(job)
        lane, started = self._next_lane(list(lanes)), time.perf_counter()
        batch = self._denoise(lanes[lane], lane) if lane else self._read(lanes[lane][0])
        behind = max(job.priority for job in ready) - max(job.priority for job in lanes[lane])
        self._used[lane] += (time.perf_counter() - started) * 2 ** min(behind, _MOST_HALVINGS)
        return batch

    def _next_lane(self, lanes: list[Lane]) -> Lane:
        """An idle lane saves up no time, and is forgotten once it is no longer ahead. A new one wins a tie."""
        known = self._used
        least = min((known[lane] for lane in lanes if lane in known), default=max(known.values(), default=0))
        self._used = dict.fromkeys(lanes, 0.0) | {lane: used - least for lane, used in known.items() if used > least}
        return min(lanes, key=lambda lane: (self._used[lane], lane in known))

    def _read(self, job: DitJob) -> list[DitJob]:
        assert isinstance(job.source, OwnPrefix)
        job.start()
        with job.failing_alone():
            if (prefix := job.source.advance()) is not None:
                job.begin(prefix, self._model)
        return [job]

    def _denoise(self, jobs: list[DitJob], grid: tuple[int, int]) -> list[DitJob]:
        batch: dict[DitJob, list[DenoiseState]] = {}
        room = self._max_batch
        for job in jobs:
            if not room:
                break
            job.start()
            with job.failing_alone():
                if isinstance(job.source, Handoff):
                    job.begin(job.source.take(), self._model)
                job.denoising_from = job.denoising_from or time.perf_counter()
                batch[job] = [state for state in job.states if not state.done][:room]
                room -= len(batch[job])
        # Steps that are sure to be skipped go first and by themselves. So they do not wait for the blocks of others,
        # and the passes that do run the blocks are full.
        cheap = {job: own for job in batch if (own := [state for state in batch[job] if state.will_skip])}
        if chosen := cheap or batch:
            run_bisecting(list(chosen), partial(self._run, chosen, grid))
        return list(batch)

    def _run(self, batch: dict[DitJob, list[DenoiseState]], grid: tuple[int, int], jobs: list[DitJob]) -> None:
        members = [(job, state) for job in jobs for state in batch[job]]
        predictions = predict(self._model, [state for _, state in members], grid)
        for (job, state), own in zip(members, predictions, strict=True):
            with job.failing_alone():
                if not job.finished:
                    job.advance(state, own)
