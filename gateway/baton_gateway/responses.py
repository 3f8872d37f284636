"""Turns one request's stage events into the client's events."""

import time
from collections.abc import Iterable, Iterator

from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import RunResponse
from baton_gateway.prompts import Prompter, Work


class Responses:
    def __init__(self, prompter: Prompter, work: Work, done: pb.Done, arrived: float) -> None:
        self._prompter = prompter
        self._text = prompter.tokenizer.text_stream()
        self._part = work.first_part
        self._notice = work.notice
        self._arrived = arrived
        self._done = done
        done.usage.prompt_tokens = work.prompt_tokens
        done.finish_reason = pb.FINISH_REASON_STOP

    def translate(self, event: RunResponse) -> Iterator[pb.GenerateResponse]:
        if self._notice:  # not sooner: a proxy can retry only a call that has sent nothing
            yield pb.GenerateResponse(notice=pb.Notice(message=self._notice))
            self._notice = None
        match event.WhichOneof("event"):
            case "tokens":
                self._done.timings.first_token_s = self._done.timings.first_token_s or self._elapsed()
                self._done.usage.completion_tokens += len(event.tokens.ids)
                yield from (pb.GenerateResponse(text=delta) for delta in self._deltas(event.tokens.ids))
            case "progress":
                yield pb.GenerateResponse(progress=event.progress)
            case "image":
                yield pb.GenerateResponse(image=event.image)
            case "report":
                if rest := self._text.flush():
                    yield pb.GenerateResponse(text=pb.TextDelta(text=rest, part=self._part))
                self._done.timings.stages.append(event.report.timing)
                self._done.timings.handoff_s += event.report.handoff_s
                self._done.steps.MergeFrom(event.report.steps)
                if event.report.truncated:
                    self._done.finish_reason = pb.FINISH_REASON_LENGTH

    def done(self) -> pb.GenerateResponse:
        self._done.timings.total_s = self._elapsed()
        return pb.GenerateResponse(done=self._done)

    def _deltas(self, ids: Iterable[int]) -> Iterator[pb.TextDelta]:
        delta = pb.TextDelta(part=self._part)
        for token in ids:
            delta.token_ids.append(token)
            delta.text += self._text.flush() if token in self._prompter.tokenizer.special_ids else self._text.add(token)
            if token in self._prompter.part_after:
                yield delta
                self._part = self._prompter.part_after[token]
                delta = pb.TextDelta(part=self._part)
        if delta.token_ids:
            yield delta

    def _elapsed(self) -> float:
        return time.perf_counter() - self._arrived
