"""The serving side of gRPC: a server with health and reflection, and the logging and errors around each request."""

import asyncio
import re
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Sequence
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from typing import Any, Protocol

import grpc
import structlog
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton.config.settings import ServiceSettings
from baton.errors import BatonError, invalid, unavailable, unusable
from baton.rpc.channels import LIVENESS, TRACE_HEADERS
from baton.rpc.credentials import Headers, bearer_digest
from baton.rpc.statuses import to_status
from baton.telemetry import metrics, tracing

log = structlog.get_logger()

Context = grpc.aio.ServicerContext[Any, Any]
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # so that a second server on a busy port fails to start
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),  # below our channels' interval
    ("grpc.keepalive_time_ms", 60_000),  # frees the requests of a caller that is frozen or cut off
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.server_handshake_timeout_ms", 15_000),  # closes a connection that never speaks
    # Past these, gRPC cancels the calls of a burst by itself, with no hint and health checks among them.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
]
REQUEST_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")
_LAST_WRITES_S = 1


class Link(Protocol):
    """A caller's end of one call. gRPC's context is one, and the HTTP API has its own."""

    def invocation_metadata(self) -> Any: ...

    def time_remaining(self) -> float | None: ...

    async def write(self, message: Any) -> None: ...


class Caller:
    """One call, and what a nested call inherits from it. gRPC forwards neither headers nor deadlines by itself."""

    def __init__(self, request_id: str, trace_headers: dict[str, str], link: Link) -> None:
        self.request_id = request_id
        self.trace_headers = tuple(trace_headers.items())
        self.link = link
        self.labels = "", ""  # the model and the key for the metrics, once a gateway knows them
        self._writing = asyncio.Lock()  # gRPC takes one write at a time

    async def write(self, message: object) -> None:
        async with self._writing:
            await self.link.write(message)


@lru_cache(64)
def _refusal_status(message: str, retry_after: float | None) -> grpc.Status:
    """Cached, since an overload repeats one status thousands of times."""
    return to_status(BatonError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, retry_after=retry_after))


@asynccontextmanager
async def as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
        return
    except BatonError as error:
        is_refusal = type(error) is BatonError and error.code == grpc.StatusCode.RESOURCE_EXHAUSTED and not error.field
        status = _refusal_status(str(error), error.retry_after) if is_refusal else to_status(error)
    await context.abort_with_status(
        status
    )  # outside `except`, so that its exception does not keep the request's frames


class AuthInterceptor(grpc.aio.ServerInterceptor):
    """Refuses a call with no known secret before its message is read. Health and reflection stay open."""

    def __init__(self, digests: Container[bytes | None], wanted: str) -> None:
        self._digests = digests
        self._wanted = wanted

    def refusal(self, headers: Headers | None) -> BatonError | None:
        if bearer_digest(headers) in self._digests:
            return None
        return BatonError(grpc.StatusCode.UNAUTHENTICATED, f"this server wants {self._wanted}")

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        call = handler_call_details
        if call.method.startswith("/grpc.") or not (refusal := self.refusal(call.invocation_metadata)):
            return await continuation(call)

        async def refuse(unread: object, context: Context) -> None:
            metrics.REQUESTS.labels(refusal.code.name, "", "").inc()
            await context.abort_with_status(to_status(refusal))

        return grpc.stream_stream_rpc_method_handler(refuse)


class Server:
    """A gRPC server with health checks.

    The health name "liveness" follows `set_alive`, and starts as SERVING. "" and the service's name follow `set_ready`.
    """

    def __init__(
        self,
        service: str,
        settings: ServiceSettings,
        options: Sequence[tuple[str, int]],
        credentials: grpc.ServerCredentials | None,
        auth: AuthInterceptor | None,
    ) -> None:
        self.grpc = grpc.aio.server(options=[*_OPTIONS, *options], interceptors=[auth] if auth else [])
        self.ready = self.draining = False
        self.in_flight = 0
        self.port, self.is_secure = settings.port, bool(credentials)
        self._service, self._settings, self._credentials = service, settings, credentials
        self._health = health.aio.HealthServicer()
        self._probes: grpc.aio.Server | None = None
        self._request_s = 0.0  # a moving mean
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        reflection.enable_server_reflection([service, health.SERVICE_NAME, reflection.SERVICE_NAME], self.grpc)
        metrics.IN_FLIGHT.set_function(lambda: self.in_flight)

    async def start(self) -> str:
        """Starts listening, and returns the address, with the actual port when the setting is 0."""
        await self.set_alive(True)
        await self.set_ready(False)
        address = self._bind(self.grpc, self._settings.port, self._credentials)
        self.port = int(address.rpartition(":")[2])
        if self._settings.health_port is not None:  # Kubernetes' probes cannot use TLS
            self._probes = grpc.aio.server(options=_OPTIONS)
            health_pb2_grpc.add_HealthServicer_to_server(self._health, self._probes)
            for_probes = self._bind(self._probes, self._settings.health_port, None)
            await self._probes.start()
            log.info("serving health", address=for_probes)
        await self.grpc.start()
        log.info("listening", address=address)
        return address

    def _bind(self, server: grpc.aio.Server, port: int, credentials: grpc.ServerCredentials | None) -> str:
        host = self._settings.host
        host = f"[{host}]" if ":" in host and not host.startswith("[") else host
        wanted = f"{host}:{port}"
        try:
            port = server.add_secure_port(wanted, credentials) if credentials else server.add_insecure_port(wanted)
        except RuntimeError as error:
            raise unusable(f"cannot listen on {wanted}: the port is in use, or the host is not this machine") from error
        return f"{host}:{port}"

    async def set_alive(self, alive: bool) -> None:
        await self._health.set(LIVENESS, "SERVING" if alive else "NOT_SERVING")

    async def set_ready(self, ready: bool) -> None:
        self.ready = ready and not self.draining
        for name in ("", self._service):
            await self._health.set(name, "SERVING" if self.ready else "NOT_SERVING")

    async def drain(self) -> None:
        """Takes no more requests, and gives those in flight `drain_seconds` to end."""
        self.draining = True
        await self.set_ready(False)
        log.info("draining", requests=self.in_flight)
        # GOAWAY moves clients on with no error. But it closes the port, so health must be answered elsewhere.
        closing = asyncio.create_task(self.grpc.stop(self._settings.drain_seconds)) if self._probes else None
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_seconds):
                while self.in_flight:  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
        await asyncio.wait([closing or asyncio.create_task(self.grpc.stop(_LAST_WRITES_S))], timeout=_LAST_WRITES_S)

    @asynccontextmanager
    async def request(self, method: str, link: Link, given_id: str = "") -> AsyncIterator[Caller]:
        """Names the request in the log, records how it ended, and turns any failure into a `BatonError`."""
        headers = dict(tuple(link.invocation_metadata() or ()))
        request_id = given_id or str(headers.get("x-request-id") or uuid.uuid4().hex)
        trace_headers = {name: str(headers[name]) for name in TRACE_HEADERS if name in headers}
        started, code = time.perf_counter(), grpc.StatusCode.CANCELLED
        self.in_flight += 1
        with tracing.serving(f"{self._service}/{method}", trace_headers):
            caller = Caller(request_id, trace_headers, link)  # with the headers that name this span
            try:
                _name_in_logs(request_id, "request_id" if given_id else "x-request-id", trace_headers)
                if self.draining:
                    raise unavailable("the server is shutting down")
                yield caller
                code = grpc.StatusCode.OK
            except BatonError as error:
                code = error.code
                self.add_retry_hint(error)
                raise
            except (grpc.aio.InternalError, asyncio.InvalidStateError):  # a write found that the caller has gone
                pass
            except Exception:
                code = grpc.StatusCode.INTERNAL
                raise crashed(request_id) from None
            finally:
                self.in_flight -= 1
                self._record(code, time.perf_counter() - started, caller.labels)

    def add_retry_hint(self, error: BatonError) -> None:
        if error.code in (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE) and not error.retry_after:
            error.retry_after = round(min(max(self._request_s / 4, 0.5), 30), 2)  # by then, some have ended

    def _record(self, code: grpc.StatusCode, seconds: float, labels: tuple[str, str]) -> None:
        log.info("request ended", code=code.name, seconds=round(seconds, 4))
        tracing.conclude(code)
        metrics.REQUESTS.labels(code.name, *labels).inc()
        if code == grpc.StatusCode.OK:
            metrics.REQUEST_TIME.labels(*labels).observe(seconds)
            self._request_s += (seconds - self._request_s) / (8 if self._request_s else 1)


def crashed(request_id: str) -> BatonError:
    """Logs the exception that is being handled. Its text stays out of the answer."""
    log.exception("request crashed", request_id=request_id)
    problem = f"internal error; the server's log has the cause under request id {request_id}"
    return BatonError(grpc.StatusCode.INTERNAL, problem)


def _name_in_logs(request_id: str, field: str, trace_headers: dict[str, str]) -> None:
    if not REQUEST_ID.fullmatch(request_id):
        raise invalid(field, "must be 1 to 128 of A-Z a-z 0-9 . _ : -")
    structlog.contextvars.bind_contextvars(request_id=request_id)  # each call has its own task and context
    tracing.describe(request_id=request_id)
    if trace := _TRACEPARENT.match(trace_headers.get("traceparent", "")):
        structlog.contextvars.bind_contextvars(trace_id=trace[1])
