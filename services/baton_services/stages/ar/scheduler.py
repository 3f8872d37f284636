"""The AR stage's step: one pass for the first jobs in the queue that fit, whether they prefill or decode."""

from functools import partial

from baton_services.backends.sampling import SampleBatch, sample_on_host
from baton_services.kv.forward import Span, commit, compute
from baton_services.kv.prefill import StepBudget
from baton_services.kv.store import KvStore
from baton_services.models.interfaces import SequenceModel
from baton_services.runtime.engine import run_bisecting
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

    def step(self, ready: list[ArJob], stalled: list[ArJob]) -> list[ArJob]:
        self._sessions.expire()
        spans = self._schedule(ready, stalled)
        run_bisecting(list(spans), partial(self._run, spans))
        return list(spans)

    def _schedule(self, ready: list[ArJob], stalled: list[ArJob]) -> dict[ArJob, list[Span]]:
        """Chooses the step's jobs and their spans.

        The first job always runs: it fits alone, and may pre-empt all the others.
        """
        budget = StepBudget(self._store)
        spans: dict[ArJob, list[Span]] = {}
        admitting = True
        for index, job in enumerate(ready):
            if len(spans) == self._max_batch:
                break
            if not ((job.resident or admitting) and budget.can_move(job.rows)):
                continue
            # A newcomer leaves those ahead of it a block each to grow into, or it would soon be pre-empted.
            needed = self._store.missing_blocks(job.rows) + (0 if job.resident else len(spans))
            self._sessions.make_room(needed)
            if needed > self._store.free and not self._preempt(needed, ready[index + 1 :] + stalled):
                admitting = False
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
