"""The AR stage's step: one pass for the first jobs in the queue that fit, whether they prefill or decode."""

import math
import time
from collections import Counter
from functools import partial
from operator import attrgetter

from torch import Tensor

from baton.fairness.share import Share
from baton.telemetry import metrics
from baton_services.backends.sampling import Pick, SampleBatch, sample_on_host
from baton_services.kv.forward import Span, commit, compute
from baton_services.kv.prefill import StepBudget
from baton_services.kv.row import Row
from baton_services.kv.store import KvStore
from baton_services.models.interfaces import SequenceModel
from baton_services.runtime.engine import run_bisecting
from baton_services.runtime.fair_queue import heavier_keys
from baton_services.stages.ar.job import ArJob
from baton_services.stages.ar.sessions import SessionStore
from baton_services.stages.ar.speculation import DraftCost


class Scheduler:
    def __init__(
        self,
        model: SequenceModel,
        store: KvStore,
        max_batch: int,
        sessions: SessionStore,
        sample: SampleBatch = sample_on_host,
        max_draft: int = 0,
    ) -> None:
        self._model = model
        self._store = store
        self._max_batch = max_batch
        self._sessions = sessions
        self._sample = sample
        self._max_draft = max_draft
        self.draft_cost = DraftCost()

    def step(self, ready: list[ArJob], stalled: list[ArJob]) -> dict[ArJob, int]:
        self._sessions.expire()
        spans = self._schedule(ready, stalled)
        only_decodes = all(own and own[0].row is job.rows[0] and own[0].count == 1 for job, own in spans.items())
        if self._max_draft and spans and only_decodes:
            self._run_with_drafts(spans)
        else:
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

    def _run_with_drafts(self, spans: dict[ArJob, list[Span]]) -> None:
        started, min_chance = time.perf_counter(), self.draft_cost.min_chance(len(spans))
        for job, own in spans.items():
            row = job.rows[0]
            row.draft = job.draft(self._max_draft, min_chance) if row.pending == 1 else []
            if self._store.missing_blocks([row]) > self._store.free:
                row.draft = []
            self._store.reserve(row)
            own[0] = Span(row, own[0].start, own[0].stop + len(row.draft))
        drafted = sum(len(job.rows[0].draft) for job in spans)
        run_bisecting(list(spans), partial(self._run, spans))
        for job in spans:
            self._store.drop_draft(job.rows[0])
        if all(len(own) == 1 for own in spans.values()):  # an unconditional row adds a block now and then
            self.draft_cost.note(len(spans), drafted, time.perf_counter() - started)
        metrics.DRAFTED_TOKENS.inc(drafted)

    def _run(self, spans: dict[ArJob, list[Span]], jobs: list[ArJob]) -> None:
        own_spans = [span for job in jobs for span in spans[job]]
        outputs = compute(self._model, self._store, own_spans)
        job_of, logits = {job.rows[0]: job for job in jobs}, outputs.device_logits
        places: dict[Row, int] = {}  # of each row's first logits. Those of its draft follow them
        for place, row in enumerate(outputs.rows):
            places.setdefault(row, place)
        first_logits = logits if len(places) == len(logits) else logits[list(places.values())]
        requests = [job_of[row].pick_request() for row in places]
        picks = dict(zip(places, self._sample(first_logits, requests), strict=True))
        commit(self._model, self._store, own_spans)  # only now, since a batch that fails is run again in halves
        for row, job in job_of.items():
            with job.failing_alone():
                if row in outputs.hidden:
                    job.take_hidden(outputs.hidden[row])
                if row in picks:
                    self._take_picks(job, picks[row], logits[places[row] + 1 :])
                if not job.finished:
                    job.emit()

    def _take_picks(self, job: ArJob, pick: Pick | None, later_logits: Tensor) -> None:
        """For as long as the picks are the draft's tokens, the pass has the logits of the next one too."""
        for number, drafted in enumerate(job.rows[0].draft):
            if not job.take_drafted(pick, drafted):
                return
            metrics.ACCEPTED_TOKENS.inc()
            [pick] = self._sample(later_logits[number : number + 1], [job.pick_request()])
        job.take_pick(pick)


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
