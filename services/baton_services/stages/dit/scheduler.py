"""The DiT stage's step: one pass for the first job in the queue, and for those that can share it.

Only images with equal batch keys can share a pass. Each batch key has lanes of its own in the queue, so sizes share the
device by time: a small image takes many steps for each step of a large one.
"""

import time
from functools import partial

from baton_services.runtime.engine import run_bisecting
from baton_services.runtime.fair_queue import heavier_keys
from baton_services.stages.dit.job import DitJob
from baton_services.stages.dit.runner import ImageState, Runner


class Scheduler:
    def __init__(self, runner: Runner, max_batch: int) -> None:
        self._runner = runner
        self._max_batch = max_batch

    def step(self, ready: list[DitJob], stalled: list[DitJob]) -> dict[DitJob, int]:
        first = ready[0]
        # Those behind it in its lane never come first while it runs, and must have their prefixes to join its passes.
        room = self._max_batch
        for job in ready:
            if room <= 0 or (job.share, job.lane) != (first.share, first.lane):
                break
            if job.own_prefix:
                return self._prefill(job)
            room -= job.width
        alike = [job for job in ready if job.batch_key == first.batch_key and not job.own_prefix]
        sitting_out = heavier_keys(alike)
        return self._denoise([job for job in alike if job.share not in sitting_out])

    def _prefill(self, job: DitJob) -> dict[DitJob, int]:
        assert job.own_prefix
        job.start()
        with job.failing_alone():
            if (kv := job.own_prefix.advance()) is not None:
                job.begin(kv)
        return {job: 1}

    def _denoise(self, jobs: list[DitJob]) -> dict[DitJob, int]:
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
        return {job: len(states) for job, states in batch.items()}

    def _run(self, batch: dict[DitJob, list[ImageState]], jobs: list[DitJob]) -> None:
        members = [(job, state) for job in jobs for state in batch[job]]
        predictions = self._runner.predict([state for _, state in members])
        for (job, state), prediction in zip(members, predictions, strict=True):
            with job.failing_alone():
                if not job.finished:
                    job.advance(state, prediction)
