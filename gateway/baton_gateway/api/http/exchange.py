"""One HTTP request's calls to the gateway's endpoints, and its answer: whole, or as server-sent events."""

import asyncio
import copy
import json
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json

from baton.client.events import Event, EventReader, Result
from baton.errors import BatonError
from baton.v1 import gateway_pb2 as pb
from baton_gateway.api.endpoints import Endpoints
from baton_gateway.api.http import errors
from baton_gateway.api.keys import Tenant
from baton_gateway.api.prepared import SharedPlan
from baton_gateway.jobs.service import Jobs
from baton_gateway.planning.request import TemplateOptions
from baton_gateway.planning.served_model import ServedModel

Chunk = dict[str, Any] | None  # None stands for an event that this API does not report
_Item = tuple[int, pb.GenerateResponse] | BatonError | None  # None ends one call
Events = AsyncIterator[tuple[int, Event | None]]  # with their choice's index. None is a keep-alive
_KEEPALIVE_S = 10  # a proxy would drop a stream that is silent for long
_UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}


@dataclass
class _Link:
    headers: dict[str, str]
    outbox: asyncio.Queue[_Item]
    index: int = 0

    def invocation_metadata(self) -> Any:
        return self.headers.items()

    def time_remaining(self) -> None:
        """HTTP has no deadlines. A caller who gives up closes the connection."""

    async def write(self, message: pb.GenerateResponse) -> None:
        await self.outbox.put((self.index, message))


class Exchange:
    def __init__(self, endpoints: Endpoints, request: Request, headers: dict[str, str]) -> None:
        self.endpoints = endpoints
        self.request = request
        self.id = headers["x-request-id"]
        self.params: dict[str, str] = {}  # the caller's names for the messages' fields
        self.notices: list[str] = []  # about the body, for every choice
        self.dispatched = False
        self.upload = ExitStack()  # holds its place under its key's limit until the endpoints count it
        self._headers = headers
        self._outbox = asyncio.Queue[_Item](1)  # so a slow reader holds up its stages, as over gRPC
        self._calls: list[asyncio.Task[None]] = []

    @property
    def tenant(self) -> Tenant:
        """Read it only once the key has been checked."""
        return self.endpoints.tenant(self._headers.items())

    @property
    def link(self) -> _Link:
        return _Link(self._headers, self._outbox)

    @property
    def jobs(self) -> Jobs:
        return self.request.app.state.jobs

    def find(self, alias: str) -> ServedModel:
        return self.endpoints.find(self.tenant, alias)

    def _dispatch(self) -> None:
        self.dispatched = True
        self.upload.close()

    def cancel(self) -> None:
        for call in self._calls:
            call.cancel()

    async def embed(self, message: pb.EmbedRequest) -> pb.EmbedResponse:
        self._dispatch()
        return await self.endpoints.embed(message, self.link)

    async def responses(
        self, messages: Sequence[pb.GenerateRequest], template: TemplateOptions, n: int = 1
    ) -> AsyncIterator[tuple[int, pb.GenerateResponse]]:
        """Runs `n` choices of each message, until the first failure. A long silence yields an empty response."""
        slots = asyncio.Semaphore(self.endpoints.max_concurrency(self.tenant, messages[0].model))

        async def call(index: int, plan: SharedPlan) -> None:
            try:
                async with slots:
                    message = _choice(messages[index // n], index % n)
                    await self.endpoints.generate(message, _Link(self._headers, self._outbox, index), template, plan)
                await self._outbox.put(None)
            except BatonError as error:
                await self._outbox.put(error)

        async def start_calls() -> None:
            """Plans one prompt at a time, and each once. So a refused prompt is the last one that costs anything."""
            for first in range(0, n * len(messages), n):
                plan = SharedPlan()
                for index in range(first, first + n):
                    self._calls.append(asyncio.create_task(call(index, plan)))
                    await plan.filled.wait()

        self._dispatch()
        self._calls.append(asyncio.create_task(start_calls()))
        for _ in range(n * len(messages)):
            while item := await self._next():
                if isinstance(item, BatonError):
                    raise item
                yield item

    async def _next(self) -> _Item:
        try:
            async with asyncio.timeout(_KEEPALIVE_S):
                return await self._outbox.get()
        except TimeoutError:
            return 0, pb.GenerateResponse()

    async def events(self, messages: Sequence[pb.GenerateRequest], template: TemplateOptions, n: int = 1) -> Events:
        readers = [EventReader() for _ in range(n * len(messages))]
        async for index, response in self.responses(messages, template, n):
            events: list[Event | None] = [*readers[index].read(response)]
            for event in events or [None]:
                if isinstance(event, Result):
                    event.notices.extend(self.notices)
                yield index, event

    async def stream(self, chunks: AsyncIterator[Chunk], ending: str = "") -> Response:
        """Answers with server-sent events. It waits for the first chunk, so a refusal still gets its HTTP status."""
        first = await anext(chunks)

        async def frames() -> AsyncIterator[str]:
            yield _frame(first)
            sent_at = time.monotonic()
            try:
                async for chunk in chunks:
                    if chunk or time.monotonic() - sent_at >= _KEEPALIVE_S:
                        yield _frame(chunk)
                        sent_at = time.monotonic()
                yield ending
            except BatonError as error:
                yield _frame(errors.describe(error, self.params))

        return StreamingResponse(frames(), media_type="text/event-stream", headers=_UNBUFFERED)


def _choice(message: pb.GenerateRequest, number: int) -> pb.GenerateRequest:
    """The seeds count up. None is made up here, since that would hide a request from the quarantine."""
    if not (number and message.HasField("seed")):
        return message
    own = copy.copy(message)
    own.seed = (message.seed + number * max(message.n, 1)) % 2**64  # each image takes one
    return own


def _frame(chunk: Chunk) -> str:
    """Formats one server-sent event. It is all ASCII, so no character of a model's text can end a line."""
    if not chunk:
        return ":\n\n"
    return (f"event: {chunk['type']}\n" if "type" in chunk else "") + f"data: {json.dumps(chunk)}\n\n"


def whole(answer: object) -> Response:
    return Response(to_json(answer), media_type="application/json")


async def _current(request: Request) -> Exchange:
    return request.state.exchange


Current = Annotated[Exchange, Depends(_current)]
