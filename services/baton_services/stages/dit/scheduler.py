"""The DiT stage's step.

Only images with equal batch keys can share a pass, so each key is a lane. Prefixes that the stage computes itself are
one more. Lanes share the device by time, not by steps: a small image takes many steps for each step of a large one.
"""

import time
from collections import defaultdict
from collections.abc import Hashable
from functools import partial

from baton_services.runtime.engine import run_bisecting
from baton_services.stages.dit.job import DitJob
from baton_services.stages.dit.runner import ImageState, Runner

Lane = Hashable  # a batch key, or None for prefixes

_MAX_HALVINGS = 6  # each point of priority below the highest halves a lane's share of the time, up to this often


class Scheduler:
    def __init__(self, runner: Runner, max_batch: int) -> None:
        self._runner = runner
        self._max_batch = max_batch
        self._used: dict[Lane, float] = {}  # the seconds that each lane is ahead of the one that has had the least

    def step(self, ready: list[DitJob], stalled: list[DitJob]) -> list[DitJob]:
        lanes: dict[Lane, list[DitJob]] = defaultdict(list)
        for job in ready:
            lanes[None if job.own_prefix else job.batch_key].append(job)
        lane = self._next_lane(list(lanes))
        started = time.perf_counter()
        batch = self._prefill(lanes[lane][0]) if lane is None else self._denoise(lanes[lane])
        behind = max(job.priority for job in ready) - max(job.priority for job in lanes[lane])
        self._used[lane] += (time.perf_counter() - started) * 2 ** min(behind, _MAX_HALVINGS)
        return batch

    def _next_lane(self, lanes: list[Lane]) -> Lane:
        """Picks the lane that has used the least time; a new one wins a tie.

        An idle lane saves up no time, and is forgotten once it is no longer ahead.
        """
        known = self._used
        least = min((known[lane] for lane in lanes if lane in known), default=max(known.values(), default=0))
        self._used = dict.fromkeys(lanes, 0.0) | {lane: used - least for lane, used in known.items() if used > least}
        return min(lanes, key=lambda lane: (self._used[lane], lane in known))

    def _prefill(self, job: DitJob) -> list[DitJob]:
        assert job.own_prefix
        job.start()
        with job.failing_alone():
            if (kv := job.own_prefix.advance()) is not None:
                job.begin(kv)
        return [job]

    def _denoise(self, jobs: list[DitJob]) -> list[DitJob]:
        batch: dict[DitJob, list[ImageState]] = {}
        room = self._max_batch
        for job in jobs:
            if not room:
                break
            job.start()
            if not job.states:
                with job.failing_alone():
                    job.begin()
            if not job.finished:
                job.denoising_from = job.denoising_from or time.perf_counter()
                batch[job] = [state for state in job.states if not state.done][:room]
                room -= len(batch[job])
        # Steps that are sure to be skipped go first and by themselves. So they do not wait for the blocks of others,
        # and the passes that do run the blocks are full.
        cheap = {job: own for job in batch if (own := [state for state in batch[job] if state.will_skip])}
        if chosen := cheap or batch:
            run_bisecting(list(chosen), partial(self._run, chosen))
        return list(batch)

    def _run(self, batch: dict[DitJob, list[ImageState]], jobs: list[DitJob]) -> None:
        members = [(job, state) for job in jobs for state in batch[job]]
        predictions = self._runner.predict([state for _, state in members])
        for (job, state), prediction in zip(members, predictions, strict=True):
            with job.failing_alone():
                if not job.finished:
                    job.advance(state, prediction)
