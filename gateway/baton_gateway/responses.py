"""Turns one request's stage events into the client's events."""

import time
from collections.abc import Iterator

from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import Report, RunResponse, Tokens
from baton_gateway.prompts import Work
from baton_gateway.replicas import Replica
from baton_gateway.request import Request
from baton_gateway.resume import ResumeToken
from baton_gateway.stop_strings import StopStrings


class Responses:
    def __init__(
        self,
        request: Request,
        work: Work,
        part_after: dict[int, pb.TextPart],
        route: list[Replica],
        request_id: str,
        arrived: float,
        waited: float,
    ) -> None:
        """`waited` is the request's time before it reached the gateway, at `arrived`."""
        self._work = work
        self._route = {replica.stage.id: replica for replica in route}
        self._last_token: int | None = None
        self._text = work.text
        self._stops = StopStrings(request.stop)
        self._silent_ids = set(request.stop_token_ids)
        self._part = work.first_part
        self._part_after = part_after
        self._notices = work.notices
        self._arrived = arrived - waited
        self._early_report = Report()  # stands in for the last one when a stop string ends the call
        self._done = pb.Done(request_id=request_id, seed=request.seed, finish_reason=pb.FINISH_REASON_STOP)
        self._done.usage.prompt_tokens = work.prompt_tokens
        self._done.timings.queue_s = waited

    @property
    def stopped(self) -> bool:
        """A stop string has come, so the stages' further events are not wanted."""
        return self._stops.found

    def translate(self, event: RunResponse) -> Iterator[pb.GenerateResponse]:
        for notice in self._notices:  # not sooner: a proxy can retry only a call that has sent nothing
            yield pb.GenerateResponse(notice=pb.Notice(message=notice))
        self._notices = ()
        match event.WhichOneof("event"):
            case "tokens":
                if event.tokens.HasField("report"):
                    self._done.timings.first_token_s, self._early_report = self._elapsed(), event.tokens.report
                self._done.usage.completion_tokens += len(event.tokens.ids)
                yield from (pb.GenerateResponse(text=delta) for delta in self._deltas(event.tokens))
            case "progress":
                yield pb.GenerateResponse(progress=event.progress)
            case "preview":
                yield pb.GenerateResponse(preview=event.preview)
            case "image":
                yield pb.GenerateResponse(image=event.image)
            case "output":
                yield pb.GenerateResponse(output=event.output)
            case "report":
                if rest := self._stops.add(self._text.flush()) + self._stops.flush():
                    yield pb.GenerateResponse(text=pb.TextDelta(text=rest, part=self._part))
                self._record(event.report)

    def done(self) -> pb.GenerateResponse:
        timings = self._done.timings
        if not timings.stages:
            self._early_report.timing.run_s += self._elapsed() - timings.first_token_s
            self._record(self._early_report)
        if (ar := self._work.ar) and ar.hold_as:
            [replica], usage = self._route.values(), self._done.usage
            # A follow-up's template ends the turn in its own way.
            length = usage.prompt_tokens + usage.completion_tokens - (self._last_token in ar.script[0].sample.stop_ids)
            self._done.resume_token = str(ResumeToken(replica.number, length, ar.hold_as))
            self._done.resumable_s = replica.info.resume_seconds
        timings.total_s = self._elapsed()
        return pb.GenerateResponse(done=self._done)

    def _record(self, report: Report) -> None:
        report.timing.replica = self._route[report.timing.stage].number
        self._done.timings.stages.append(report.timing)
        self._done.timings.queue_s += report.timing.queue_s
        self._done.timings.handoff_s += report.handoff_s
        self._done.steps.MergeFrom(report.steps)
        self._done.usage.cached_tokens += report.cached_tokens
        if report.HasField("step_cache"):
            self._done.step_cache.CopyFrom(report.step_cache)
        if report.truncated and not self.stopped:
            self._done.finish_reason = pb.FINISH_REASON_LENGTH

    def _deltas(self, tokens: Tokens) -> Iterator[pb.TextDelta]:
        delta = pb.TextDelta(part=self._part)
        if tokens.HasField("logprob"):
            delta.logprobs.append(tokens.logprob)
            for entry in (delta.logprobs[0], *delta.logprobs[0].top):
                entry.text = self._text.spell(entry.token_id)
        for token in tokens.ids:
            delta.token_ids.append(token)
            self._last_token = token
            delta.text += "" if token in self._silent_ids else self._stops.add(self._text.add(token))
            if token in self._part_after:
                delta.text += self._stops.flush()
                yield delta
                self._part = self._part_after[token]
                delta = pb.TextDelta(part=self._part)
        if delta.token_ids:
            yield delta

    def _elapsed(self) -> float:
        return time.perf_counter() - self._arrived
