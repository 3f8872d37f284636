"""The calling side of gRPC: channel options, and the one way in which a service calls a stage."""

from collections.abc import AsyncIterable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import grpc

from baton.errors import BatonError
from baton.v1.stage_pb2 import RunRequest, RunResponse
from baton.v1.stage_pb2_grpc import StageServiceStub

CHANNEL_OPTIONS = [
    # It takes all four to notice a frozen peer on a silent stream.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit an old one's back-off
    ("grpc.enable_http_proxy", 0),  # http_proxy would apply even to loopback
    ("grpc.max_receive_message_length", 256 << 20),  # for `Embed`
]
_B3 = ("b3", "x-b3-traceid", "x-b3-spanid", "x-b3-parentspanid", "x-b3-sampled", "x-b3-flags")
TRACE_HEADERS = ("traceparent", "tracestate", "baggage", *_B3)


@dataclass(frozen=True)
class Caller:
    """What a nested call inherits. gRPC forwards neither headers nor deadlines by itself."""

    request_id: str
    trace_headers: tuple[tuple[str, str], ...]
    context: grpc.aio.ServicerContext[Any, Any]


def stage_stub(address: str, parse: Callable[[bytes], object] = RunResponse.FromString) -> StageServiceStub:
    """`parse` reads the messages of `Run`."""
    channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
    stub = StageServiceStub(channel)
    stub.Run = channel.unary_stream("/baton.v1.StageService/Run", RunRequest.SerializeToString, parse)
    return stub


@contextmanager
def run_stage(stub: StageServiceStub, plan: RunRequest, caller: Caller) -> Iterator[AsyncIterable[Any]]:
    """Calls `Run`, and cancels the call however the block ends."""
    headers = (("x-request-id", caller.request_id), *caller.trace_headers)
    call = stub.Run(plan, timeout=caller.context.time_remaining(), metadata=headers)
    try:
        yield call
    except grpc.RpcError as error:
        raise BatonError.from_call(error, f"stage {plan.stage!r}") from error
    finally:
        call.cancel()
