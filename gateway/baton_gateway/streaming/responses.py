"""Turns one request's stage events into the client's events."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import Report, RunResponse, Tokens
from baton_gateway.planning.families import Work
from baton_gateway.planning.request import Request
from baton_gateway.planning.resume import ResumeToken
from baton_gateway.routing.failover import Route
from baton_gateway.streaming.deduplicator import EventDeduplicator
from baton_gateway.streaming.deltas import TextDeltas


class Responses:
    def __init__(
        self,
        request: Request,
        work: Work,
        part_after: Mapping[int, pb.TextPart],
        request_id: str,
        arrived: float,
        waited: float,
    ) -> None:
        """`waited` is the request's time before it reached the gateway, at `arrived`."""
        self._work = work
        self.token_ids: list[int] = []  # those received so far
        self.token_ids_by_stage: dict[str, list[int]] = defaultdict(list)
        self.redone = 0  # see `Steps.redone`
        self._pieces: list[str] = []
        self._deduplicator = EventDeduplicator()
        self._deltas = TextDeltas(work.text, request, work, part_after) if work.text else None
        self._notices = work.notices
        self._reported_notices: set[str] = set()  # both stages, or two attempts, may report the same
        self._arrived = arrived - waited
        self._done = pb.Done(request_id=request_id, seed=request.seed, finish_reason=pb.FINISH_REASON_STOP)
        self._done.usage.prompt_tokens = work.prompt_tokens
        self._done.usage.image_tokens = sum(feature.length for feature in work.prompt.features if feature.views)
        self._done.timings.queue_s = waited

    def begin_attempt(self, route: Route) -> None:
        self._route = route
        self._reports: list[Report] = []
        self._early_report = Report(), 0.0  # with its time. It stands in for the last when a stop string ends the call
        self._deduplicator.begin_attempt()

    @property
    def text(self) -> str:
        """What the model wrote, without its thought."""
        return "".join(self._pieces)

    @property
    def stopped(self) -> bool:
        """Whether a stop string has been found, after which the stages' events are not wanted."""
        return self._deltas is not None and self._deltas.stopped

    def translate(self, event: RunResponse) -> Iterator[pb.GenerateResponse]:
        for notice in self._notices:  # not sooner: a proxy can retry only a call that has sent nothing
            yield pb.GenerateResponse(notice=pb.Notice(message=notice))
        self._notices = ()
        match event.WhichOneof("event"):
            case "tokens":
                if event.tokens.HasField("report"):
                    self._early_report = event.tokens.report, self._elapsed()
                    self._done.timings.first_token_s = self._done.timings.first_token_s or self._elapsed()
                yield from self._send(self._read_tokens(event.tokens))
            case "report":
                yield from self._end_text()
                self._reports.append(event.report)
                for notice in event.report.notices:
                    if notice not in self._reported_notices:
                        self._reported_notices.add(notice)
                        yield pb.GenerateResponse(notice=pb.Notice(message=notice))
            case "progress":
                yield from self._end_text()
                yield from self._deduplicator.filter(event)
            case _:
                yield from self._deduplicator.filter(event)

    def done(self) -> pb.GenerateResponse:
        timings, usage = self._done.timings, self._done.usage
        early, early_at = self._early_report
        early.timing.run_s += self._elapsed() - early_at
        for report in self._reports or [early]:
            self._record(report)
        self._done.retries = self._route.retries
        if self.redone:
            self._done.steps.redone += self.redone
        usage.completion_tokens = len(self.token_ids)
        usage.cached_tokens = min(usage.cached_tokens, usage.prompt_tokens)  # a retry may reuse its own text too
        if (ar := self._work.ar) and ar.hold_as:
            holder = self._route.last.info
            length = usage.prompt_tokens + usage.completion_tokens
            if self.token_ids and self.token_ids[-1] in ar.script[0].sample.stop_ids:
                length -= 1  # the stop token is left out, since a follow-up's template ends the turn in its own way
            self._done.resume_token = str(ResumeToken(holder.instance, length, ar.hold_as))
            self._done.resumable_s = holder.resume_seconds
        timings.total_s = self._elapsed()
        return pb.GenerateResponse(done=self._done)

    def _record(self, report: Report) -> None:
        report.timing.replica = self._route.replicas[report.timing.stage].number
        self._done.timings.stages.append(report.timing)
        self._done.timings.queue_s += report.timing.queue_s
        self._done.timings.handoff_s += report.handoff_s
        self._done.steps.MergeFrom(report.steps)
        self._done.usage.cached_tokens += report.cached_tokens
        if report.HasField("step_cache"):
            self._done.step_cache.CopyFrom(report.step_cache)
        if report.truncated and self._deltas and not self.stopped:  # image tokens always run to their count
            self._done.finish_reason = pb.FINISH_REASON_LENGTH

    def _read_tokens(self, tokens: Tokens) -> Iterable[pb.TextDelta]:
        self.token_ids.extend(tokens.ids)
        self.token_ids_by_stage[tokens.stage].extend(tokens.ids)
        if self._deltas:
            return self._deltas.add(tokens)
        logprobs = [tokens.logprob] if tokens.HasField("logprob") else []
        return [pb.TextDelta(token_ids=tokens.ids, part=self._work.first_part, logprobs=logprobs)]

    def _end_text(self) -> Iterator[pb.GenerateResponse]:
        return self._send(self._deltas.flush() if self._deltas else ())

    def _send(self, deltas: Iterable[pb.TextDelta]) -> Iterator[pb.GenerateResponse]:
        for delta in deltas:
            if delta.part != pb.TEXT_PART_THOUGHT:
                self._pieces.append(delta.text)
            yield pb.GenerateResponse(text=delta)

    def _elapsed(self) -> float:
        return time.perf_counter() - self._arrived
