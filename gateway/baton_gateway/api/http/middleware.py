"""Wraps every HTTP request: checks its key and size, cancels it when the caller leaves, and formats its errors."""

import asyncio
import uuid
from contextlib import AbstractContextManager, ExitStack

import grpc
from fastapi import Request
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.errors import BatonError
from baton.fairness.places import Places
from baton.rpc.channels import HEADER_VALUE, TRACE_HEADERS
from baton.rpc.server import REQUEST_ID, AuthInterceptor, Server, crashed
from baton.telemetry import metrics
from baton_gateway.api.endpoints import Endpoints
from baton_gateway.api.http import errors
from baton_gateway.api.http.connections import request_cap
from baton_gateway.api.http.exchange import Exchange
from baton_gateway.api.http.uploads import BodyReader
from baton_gateway.jobs import links

_OPEN = ("/", "/health")


class RequestMiddleware:
    def __init__(self, app: ASGIApp, endpoints: Endpoints, server: Server, auth: AuthInterceptor | None) -> None:
        self._app, self._endpoints, self._server, self._auth = app, endpoints, server, auth
        self._places = Places()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reader = BodyReader(receive)
        exchange = Exchange(self._endpoints, Request(scope, reader), _forwarded(Headers(scope=scope)))
        tasks = [asyncio.create_task(self._answer(exchange, reader, send)), asyncio.create_task(reader.closed())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            exchange.cancel()
            reader.close()

    async def _answer(self, exchange: Exchange, reader: BodyReader, send: Send) -> None:
        async def with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"] = exchange.id
                if self._server.draining:  # so that the client's next try finds another gateway
                    MutableHeaders(scope=message)["connection"] = "close"
            await send(message)

        request = exchange.request
        request.state.exchange = exchange
        request.state.body = reader
        try:
            with exchange.upload, ExitStack() as held:
                if request.scope["path"] not in _OPEN and not request.scope["path"].startswith(links.PATH):
                    self._check_caller(request)
                    held.enter_context(self._take_place(exchange))
                    self._admit_body(exchange, reader)
                return await self._app(request.scope, request.receive, with_id)
        except ClientDisconnect:
            return
        except BatonError as error:
            failure = error
        except Exception:
            failure = crashed(exchange.id)
        if not exchange.dispatched:  # `Server.request` counts those that reached the endpoints
            metrics.REQUESTS.labels(failure.code.name, "", "").inc()
            self._server.add_retry_hint(failure)
        await errors.response(failure, exchange.params)(request.scope, request.receive, with_id)

    def _take_place(self, exchange: Exchange) -> AbstractContextManager[None]:
        """Keeps one key's requests from holding every connection."""
        cap = request_cap(self._endpoints.max_requests)
        return self._places.take(exchange.tenant.share, cap, f"the gateway is full, with {cap} HTTP requests")

    def _admit_body(self, exchange: Exchange, reader: BodyReader) -> None:
        """Applies the key's limits before the body is read."""
        if exchange.request.method == "POST":
            reader.key_limit = exchange.tenant.max_request_bytes
            reader.check_size(int(exchange.request.headers.get("content-length", 0)))
            exchange.upload.enter_context(exchange.tenant.upload())

    def _check_caller(self, request: Request) -> None:
        if self._auth and (refusal := self._auth.refusal(request.headers.items())):
            raise refusal
        # Any page that a user opens may post a form to this machine. It cannot add a key.
        if not self._auth and _from_another_site(request.headers):
            problem = "a page from another site may call only a gateway that has API keys"
            raise BatonError(grpc.StatusCode.PERMISSION_DENIED, problem)


def _from_another_site(headers: Headers) -> bool:
    """Whether a browser sent the request for a page of another site.

    Browsers send `Sec-Fetch-Site` only to HTTPS and localhost. Comparing `Origin` needs a proxy to keep `Host`.
    """
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] in ("cross-site", "same-site")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


def _forwarded(headers: Headers) -> dict[str, str]:
    """Returns the headers that a gRPC call would bring as metadata.

    Proxies write trace headers and request ids as they like, so one that gRPC cannot carry is dropped.
    """
    kept = {name: headers[name] for name in TRACE_HEADERS if HEADER_VALUE.fullmatch(headers.get(name, "\n"))}
    given = headers.get("x-request-id", "")
    kept["x-request-id"] = given if REQUEST_ID.fullmatch(given) else uuid.uuid4().hex
    return kept | {"authorization": dict(headers.items()).get("authorization", "")}  # as `_check_caller` reads it
