"""OpenTelemetry spans. With no exporter's address in the environment there are none, and headers pass unchanged."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import grpc
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton.errors import unusable

_W3C = TraceContextTextMapPropagator()
_FLUSH_MS = 2000
_tracer: trace.Tracer | None = None


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def configure(role: str) -> None:
    global _tracer
    if not _setting("ENDPOINT"):
        return
    if _setting("PROTOCOL") not in ("", "grpc"):
        raise unusable(f"OTEL_EXPORTER_OTLP_PROTOCOL: must be grpc, got {_setting('PROTOCOL')!r}")
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    os.environ.setdefault("OTEL_SERVICE_NAME", f"baton-{role}")
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    _tracer = provider.get_tracer("baton")


def flush() -> None:
    if _tracer:
        trace.get_tracer_provider().force_flush(_FLUSH_MS)  # type: ignore[attr-defined]


@contextmanager
def serving(method: str, headers: dict[str, str]) -> Iterator[None]:
    """Opens a call's span as a child of its caller's, and updates `headers` in place for nested calls."""
    if _tracer is None:
        yield
        return
    with _tracer.start_as_current_span(  # an error's text may quote the request, so only its code is recorded
        method, _W3C.extract(headers), trace.SpanKind.SERVER, record_exception=False, set_status_on_exception=False
    ):
        _W3C.inject(headers)
        yield


def describe(**facts: str | int | float) -> None:
    trace.get_current_span().set_attributes({f"baton.{name}": value for name, value in facts.items()})


def event(name: str, **facts: str) -> None:
    trace.get_current_span().add_event(name, facts)


def conclude(code: grpc.StatusCode) -> None:
    span = trace.get_current_span()
    span.set_attributes({"rpc.system": "grpc", "rpc.grpc.status_code": code.value[0]})
    if code not in (grpc.StatusCode.OK, grpc.StatusCode.CANCELLED):
        span.set_status(trace.StatusCode.ERROR, code.name)


def phase(name: str, started: float, ended: float) -> None:
    """Records a span for a finished part of the current call. The times are from `time.perf_counter`."""
    if _tracer:
        offset = time.time_ns() - time.perf_counter_ns()
        _tracer.start_span(name, start_time=offset + int(started * 1e9)).end(offset + int(ended * 1e9))
