"""Turns one request's stage events into the client's events."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping

from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import Report, RunResponse, Tokens
from baton_gateway.planning.families import Work
from baton_gateway.planning.request import Request
from baton_gateway.planning.resume import ResumeToken
from baton_gateway.routing.failover import Route
from baton_gateway.streaming.deduplicator import EventDeduplicator
from baton_gateway.streaming.stop_strings import StopStrings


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
        self.token_ids: list[int] = []  # those sent so far
        self.token_ids_by_stage: dict[str, list[int]] = defaultdict(list)
        self._pieces: list[str] = []
        self._deduplicator = EventDeduplicator()
        self._text = work.text
        self._stops = StopStrings(request.stop)
        self._silent_ids = set(request.stop_token_ids)
        self._part = work.first_part
        self._part_after = part_after
        self._notices = work.notices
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
        return "".join(self._pieces)

    @property
    def stopped(self) -> bool:
        """Whether a stop string has been found, after which the stages' events are not wanted."""
        return self._stops.found

    def translate(self, event: RunResponse) -> Iterator[pb.GenerateResponse]:
        for notice in self._notices:  # not sooner: a proxy can retry only a call that has sent nothing
            yield pb.GenerateResponse(notice=pb.Notice(message=notice))
        self._notices = ()
        match event.WhichOneof("event"):
            case "tokens":
                if event.tokens.HasField("report"):
                    self._early_report = event.tokens.report, self._elapsed()
                    self._done.timings.first_token_s = self._done.timings.first_token_s or self._elapsed()
                for delta in self._deltas(event.tokens):
                    self._pieces.append(delta.text)
                    yield pb.GenerateResponse(text=delta)
            case "report":
                if rest := self._stops.add(self._text.flush() if self._text else "") + self._stops.flush():
                    self._pieces.append(rest)
                    yield pb.GenerateResponse(text=pb.TextDelta(text=rest, part=self._part))
                self._reports.append(event.report)
            case _:
                yield from self._deduplicator.filter(event)

    def done(self) -> pb.GenerateResponse:
        timings, usage = self._done.timings, self._done.usage
        early, early_at = self._early_report
        early.timing.run_s += self._elapsed() - early_at
        for report in self._reports or [early]:
            self._record(report)
        self._done.retries = self._route.retries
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
        if report.truncated and self._text and not self.stopped:  # image tokens always run to their count
            self._done.finish_reason = pb.FINISH_REASON_LENGTH

    def _deltas(self, tokens: Tokens) -> Iterator[pb.TextDelta]:
        delta = pb.TextDelta(part=self._part)
        if tokens.HasField("logprob"):
            delta.logprobs.append(tokens.logprob)
            for entry in (delta.logprobs[0], *delta.logprobs[0].top):
                entry.text = self._text.token_text(entry.token_id) if self._text else ""
        self.token_ids_by_stage[tokens.stage].extend(tokens.ids)
        for token in tokens.ids:
            delta.token_ids.append(token)
            self.token_ids.append(token)
            if self._text and token not in self._silent_ids:
                delta.text += self._stops.add(self._text.add(token))
            if token in self._part_after:
                delta.text += self._stops.flush()
                yield delta
                self._part = self._part_after[token]
                delta = pb.TextDelta(part=self._part)
        if delta.token_ids:
            yield delta

    def _elapsed(self) -> float:
        return time.perf_counter() - self._arrived
