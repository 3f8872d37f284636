"""The AR stage's step: one pass for the first jobs in the queue that fit, whether they prefill or decode."""

import math
from collections import Counter
from functools import partial
from operator import attrgetter

from baton.fairness.share import Share
from baton_services.backends.sampling import SampleBatch, sample_on_host
from baton_services.kv.forward import Span, commit, compute
from baton_services.kv.prefill import StepBudget
from baton_services.kv.store import KvStore
from baton_services.models.interfaces import SequenceModel
from baton_services.runtime.engine import run_bisecting
from baton_services.runtime.fair_queue import heavier_keys
from baton_services.stages.ar.job import ArJob
from baton_services.stages.ar.sessions import SessionStore


class Scheduler:
    def __init__(
        self,
        model: SequenceModel,
        store: KvStore,
        max_batch: int,
        sessions: SessionStore,
        sample: SampleBatch = sample_on_host,
    ) -> None:
        self._model = model
        self._store = store
        self._max_batch = max_batch
        self._sessions = sessions
        self._sample = sample

    def step(self, ready: list[ArJob], stalled: list[ArJob]) -> dict[ArJob, int]:
        self._sessions.expire()
        spans = self._schedule(ready, stalled)
        run_bisecting(list(spans), partial(self._run, spans))
        return {job: max(1, sum(span.stop - span.start for span in own)) for job, own in spans.items()}

    def _schedule(self, ready: list[ArJob], stalled: list[ArJob]) -> dict[ArJob, list[Span]]:
        """Chooses the step's jobs and their spans.

        Some job always runs: each fits alone, and one may pre-empt all the others.
        """
        budget = StepBudget(self._store)
        spans: dict[ArJob, list[Span]] = {}
        blocked_from: dict[Share, float] = {}  # the sort key of a job that found no room. Later ones wait behind it
        # On a GPU, more rows barely slow a step.
        sitting_out = heavier_keys(ready) if ready and self._store.state.is_cpu else set()
        for job in ready:
            if len(spans) == self._max_batch:
                break
            if job.share in sitting_out and ready[0] in spans:
                continue
            admitting = job.sort_key < blocked_from.get(job.share, math.inf)
            if not ((job.resident or admitting) and budget.can_move(job.rows)):
                continue
            # A newcomer leaves those ahead of it a block each to grow into, or it would soon be pre-empted.
            needed = self._store.missing_blocks(job.rows) + (0 if job.resident else len(spans))
            self._sessions.make_room(needed)
            if needed > self._store.free:
                behind = [other for other in _behind_for_memory(job, ready) if other not in spans]
                if not self._preempt(needed, behind + stalled):
                    blocked_from[job.share] = min(job.sort_key, blocked_from.get(job.share, math.inf))
                    continue
            job.start()
            job.resident = True
            spans[job] = budget.take(job.rows)
        return spans

    def _preempt(self, needed: int, behind: list[ArJob]) -> bool:
        """Pre-empts these jobs, last first, until enough blocks are free.

        It pre-empts none, and returns False, if all their blocks would not be enough.
        """
        holders = [job for job in behind if any(row.block_table for row in job.rows)]
        if self._store.free + self._store.freed_by(row for job in holders for row in job.rows) < needed:
            return False
        while self._store.free < needed:
            victim = holders.pop()
            victim.preempt()
            victim.log.debug("job pre-empted", tokens=len(victim.rows[0].ids))
        return True

    def _run(self, spans: dict[ArJob, list[Span]], jobs: list[ArJob]) -> None:
        own_spans = [span for job in jobs for span in spans[job]]
        outputs = compute(self._model, self._store, own_spans)
        job_of = {job.rows[0]: job for job in jobs}
        requests = [job_of[row].pick_request() for row in outputs.rows]
        picks = dict(zip(outputs.rows, self._sample(outputs.device_logits, requests), strict=True))
        commit(self._model, self._store, own_spans)  # only now, since a batch that fails is run again in halves
        for job in jobs:
            with job.failing_alone():
                if job.rows[0] in outputs.hidden:
                    job.take_hidden(outputs.hidden[job.rows[0]])
                if job.rows[0] in picks:
                    job.take_pick(picks[job.rows[0]])
                if not job.finished:
                    job.emit()


def _behind_for_memory(job: ArJob, jobs: list[ArJob]) -> list[ArJob]:
    """The jobs with a weaker claim to blocks than this one: every key's first job counts before any key's second.

    The queue's own order changes at every step, so by that order two jobs would keep pre-empting each other.
    """
    counts = Counter[Share]()
    ranks = {}
    for other in sorted(jobs, key=attrgetter("sort_key")):
        ranks[other] = (counts[other.share] / other.share.weight, other.created_at)
        counts[other.share] += 1
    ranked = sorted(ranks, key=ranks.__getitem__)
    return ranked[ranked.index(job) + 1 :]
