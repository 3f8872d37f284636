"""The serving side of gRPC: a server with health and reflection, and the frame around each request."""

import asyncio
import re
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton.channels import TRACE_HEADERS, Caller
from baton.errors import BatonError, invalid, unusable
from baton.limits import MAX_REQUEST_BYTES

log = structlog.get_logger()

_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would share a busy port without complaint
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),  # below our channels' interval
]
_REQUEST_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")


class Server:
    """Health: "liveness" is SERVING from the start; "" and the service's name follow `set_ready`."""

    def __init__(self, service: str) -> None:
        # A plan holds a request's embeddings in float32, and its decoded images.
        largest = MAX_REQUEST_BYTES * (1 if service == "baton.v1.Gateway" else 3)
        self.grpc = grpc.aio.server(options=[*_OPTIONS, ("grpc.max_receive_message_length", largest)])
        self._service = service
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        reflection.enable_server_reflection([service, health.SERVICE_NAME, reflection.SERVICE_NAME], self.grpc)

    async def start(self, host: str, port: int) -> str:
        """Returns the address, with the true port when `port` is 0."""
        host = f"[{host}]" if ":" in host and not host.startswith("[") else host
        try:
            port = self.grpc.add_insecure_port(f"{host}:{port}")
        except RuntimeError as error:
            raise unusable(
                f"cannot listen on {host}:{port}: the port is in use, or the host is not this machine"
            ) from error
        await self._health.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        await self.set_ready(False)
        await self.grpc.start()
        log.info("listening", address=f"{host}:{port}")
        return f"{host}:{port}"

    async def set_ready(self, ready: bool) -> None:
        for name in ("", self._service):
            await self._health.set(name, "SERVING" if ready else "NOT_SERVING")

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        await self.grpc.stop(grace=None)


@asynccontextmanager
async def handle_request(context: grpc.aio.ServicerContext[Any, Any], given_id: str = "") -> AsyncIterator[Caller]:
    """Names the request in the log, logs how it ended, and turns an exception into its status."""
    headers = dict(tuple(context.invocation_metadata() or ()))
    request_id = given_id or str(headers.get("x-request-id") or uuid.uuid4().hex)
    started = time.perf_counter()
    failure = None
    code = grpc.StatusCode.CANCELLED
    try:
        if not _REQUEST_ID.fullmatch(request_id):
            raise invalid("request_id" if given_id else "x-request-id", "must be 1 to 128 of A-Z a-z 0-9 . _ : -")
        structlog.contextvars.bind_contextvars(request_id=request_id)  # each call has its own task, and so context
        if trace := _TRACEPARENT.match(str(headers.get("traceparent", ""))):
            structlog.contextvars.bind_contextvars(trace_id=trace[1])
        yield Caller(request_id, tuple((k, str(headers[k])) for k in TRACE_HEADERS if k in headers), context)
        code = grpc.StatusCode.OK
    except BatonError as error:
        failure, code = error, error.code
    except (grpc.aio.InternalError, asyncio.InvalidStateError):  # a write found that the caller has gone
        pass
    except Exception:
        log.exception("request crashed")
        code = grpc.StatusCode.INTERNAL
        failure = BatonError(code, f"internal error; the server's log has the cause under request id {request_id}")
    finally:
        log.info("request ended", code=code.name, seconds=round(time.perf_counter() - started, 4))
    if failure:
        await context.abort_with_status(failure.to_status())
