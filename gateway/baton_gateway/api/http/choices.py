"""What chat and completions share. Each choice is a request of its own, and they run side by side."""

import asyncio
import codecs
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Protocol, Self

from fastapi import Response
from pydantic import BeforeValidator, Field, model_validator

from baton.client.events import Result, TextDelta, TokenLogprob
from baton.config.limits import MAX_REQUEST_BYTES
from baton.errors import invalid
from baton.v1 import gateway_pb2 as pb
from baton_gateway.api.http.bodies import Fields, ListOf, listed
from baton_gateway.api.http.exchange import Chunk, Events, Exchange, whole
from baton_gateway.api.http.options import Writing
from baton_gateway.planning.request import TemplateOptions

MAX_CHOICES = 64
_MIN_LOGPROB = -9999.0  # OpenAI's stand-in, since JSON has no infinity


class _StreamOptions(Fields):
    HINTS: ClassVar = {"include_obfuscation": [False]}

    include_usage: bool = False


class Choices(Writing):
    NEUTRAL: ClassVar = {"frequency_penalty": [0], "presence_penalty": [0], "logit_bias": [{}]}

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Annotated[ListOf[str], BeforeValidator(listed, str | list[str])] = Field(default_factory=list)
    stream_options: _StreamOptions | None = None

    @model_validator(mode="after")
    def _streams(self) -> Self:
        if self.stream_options and not self.stream:
            raise ValueError("stream_options", "would do nothing without stream")
        return self

    def request_options(self) -> dict[str, Any]:
        return super().request_options() | {"stop": self.stop}

    def checked(self, messages: list[pb.GenerateRequest]) -> list[pb.GenerateRequest]:
        """Limits the messages' size, since each choice sends its own copy to a worker."""
        if self.n > 1 and self.n * sum(message.ByteSize() for message in messages) > MAX_REQUEST_BYTES:
            raise invalid("n", f"the choices' prompts together have more than the limit of {MAX_REQUEST_BYTES} bytes")
        return messages


class ChoiceFormatter(Protocol):
    """Formats a choice for one route, whole or as streamed pieces."""

    prefix: str
    whole_kind: str
    chunk_kind: str
    opening: dict[str, Any]  # a streamed choice's first piece, if it has one

    def whole(self, deltas: list[TextDelta], result: Result) -> dict[str, Any]: ...

    def pieces(self, index: int, event: TextDelta | Result) -> Iterable[dict[str, Any]]: ...


async def answer(
    exchange: Exchange,
    body: Choices,
    messages: list[pb.GenerateRequest],
    template: TemplateOptions,
    formatter: ChoiceFormatter,
) -> Response:
    alias = exchange.find(body.model).alias
    head = {"id": f"{formatter.prefix}-{exchange.id}", "created": int(time.time()), "model": alias}
    events = exchange.events(messages, template, body.n)
    if body.stream:
        chunks = _chunks(events, body, head | {"object": formatter.chunk_kind}, formatter)
        return await exchange.stream(chunks, "data: [DONE]\n\n")
    deltas: list[list[TextDelta]] = [[] for _ in range(body.n * len(messages))]
    results: dict[int, Result] = {}
    async for index, event in events:
        if isinstance(event, TextDelta):
            deltas[index].append(event)
        elif isinstance(event, Result):
            results[index] = event

    def respond() -> Response:
        choices = [{"index": i} | formatter.whole(deltas[i], results[i]) | _ending(results[i]) for i in sorted(results)]
        return whole(head | {"object": formatter.whole_kind, "choices": choices, "usage": _usage(results, body.n)})

    return await asyncio.to_thread(respond)


async def _chunks(
    events: Events, body: Choices, head: dict[str, Any], formatter: ChoiceFormatter
) -> AsyncIterator[Chunk]:
    results: dict[int, Result] = {}
    unopened = list(range(body.n)) if formatter.opening else []
    async for index, event in events:
        while unopened:  # all at once and in order, since OpenAI's clients index a list with these
            yield head | {"choices": [{"index": unopened.pop(0), "finish_reason": None} | formatter.opening]}
        formatted = formatter.pieces(index, event) if isinstance(event, TextDelta | Result) else ()
        pieces = [{"index": index, "finish_reason": None} | piece for piece in formatted]
        if not pieces:
            yield None
        if isinstance(event, Result):
            results[index] = event
            pieces[-1] |= _ending(event)
        for piece in pieces:
            yield head | {"choices": [piece]}
    if body.stream_options and body.stream_options.include_usage:
        yield head | {"choices": [], "usage": _usage(results, body.n)}


def _ending(result: Result) -> dict[str, Any]:
    return {"finish_reason": result.finish_reason, "seed": result.seed, "notices": result.notices}


def _usage(results: dict[int, Result], n: int) -> dict[str, Any]:
    """Sums the choices' usage. A prompt counts once, however many choices it has."""
    firsts = [result.usage for index, result in results.items() if index % n == 0]
    read = sum(usage.prompt_tokens for usage in firsts)
    cached = sum(usage.cached_tokens for usage in firsts)
    written = sum(result.usage.completion_tokens for result in results.values())
    totals = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return totals | {"prompt_tokens_details": {"cached_tokens": cached}}


def as_written(entries: list[TokenLogprob]) -> list[TokenLogprob]:
    """Gives each sampled token the characters that it completes, so that the tokens join to the text."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    last = next((entry for entry in reversed(entries) if entry.utf8), None)
    written = []
    for entry in entries:
        own = replace(entry, text=decoder.decode(bytes(entry.utf8), final=entry is last))
        written.append(replace(own, top=[own if other.token_id == entry.token_id else other for other in entry.top]))
    return written


def finite(logprob: float) -> float:
    return max(logprob, _MIN_LOGPROB)
