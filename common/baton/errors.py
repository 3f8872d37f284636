"""The one error type, and its way into and out of a gRPC status."""

import re
from collections.abc import Iterator
from datetime import timedelta

import grpc
from google.protobuf.message import Message
from google.rpc import status_pb2
from google.rpc.error_details_pb2 import BadRequest, ErrorInfo, RetryInfo
from grpc_status import rpc_status
from pydantic import ValidationError

_MESSAGE_CHARACTERS = 1000  # a status travels in metadata, which receivers refuse from 8 KiB on


class BatonError(Exception):
    """A failure, with its gRPC status code.

    `field` names the field that is to blame, if one is. `retry_after` gives the seconds after which to try again,
    when the server is full or unavailable.
    """

    def __init__(
        self, code: grpc.StatusCode, message: str, field: str | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.field = field
        self.retry_after = retry_after

    def to_status(self) -> grpc.Status:
        message = str(self).encode(errors="replace")[:_MESSAGE_CHARACTERS].decode(errors="ignore")
        status = status_pb2.Status(code=self.code.value[0], message=message)
        for detail in self._details(message):
            status.details.add().Pack(detail)
        return rpc_status.to_status(status)

    def _details(self, message: str) -> Iterator[Message]:
        if self.field:
            yield BadRequest(field_violations=[BadRequest.FieldViolation(field=self.field, description=message)])
        if self.retry_after is not None:
            yield RetryInfo(retry_delay=timedelta(seconds=self.retry_after))

    @staticmethod
    def from_call(error: grpc.RpcError, peer: str) -> "BatonError":
        """The error that `peer` raised or, when the transport failed, one that says so."""
        if (status := rpc_status.from_call(error)) is None:
            return _from_transport(error, peer)
        bad, retry, origin = BadRequest(), RetryInfo(), ErrorInfo()
        for detail in status.details:
            any(map(detail.Unpack, (bad, retry, origin)))
        delay = retry.retry_delay.ToTimedelta().total_seconds() if retry.HasField("retry_delay") else None
        found = BatonError(error.code(), status.message, next((v.field for v in bad.field_violations), None), delay)
        return StageFailure(found, origin.metadata["stage"], origin.reason == "LOST") if origin.reason else found


class StageFailure(BatonError):
    """One replica could not serve a request, which another may. It travels as far as the gateway.

    `lost` means that the worker took the request, and then died or fell silent.
    """

    def __init__(self, error: BatonError, stage: str, lost: bool) -> None:
        super().__init__(error.code, str(error), error.field)
        self.stage = stage
        self.lost = lost

    def _details(self, message: str) -> Iterator[Message]:
        yield from super()._details(message)
        yield ErrorInfo(domain="baton", reason="LOST" if self.lost else "REFUSED", metadata={"stage": self.stage})


def _from_transport(error: grpc.RpcError, peer: str) -> BatonError:
    details = error.details() or ""
    match error.code():
        case grpc.StatusCode.UNAVAILABLE if re.search(r"\b(tls|ssl)\b|verification|peer name", details, re.IGNORECASE):
            return unavailable(f"{peer} is unavailable: the TLS handshake failed; check both sides' certificates")
        case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:  # a server that stops cancels its calls
            return unavailable(f"{peer} is unavailable: it is not running, it went away, or it wants TLS")
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return BatonError(error.code(), f"the deadline passed while waiting for {peer}")
    return BatonError(error.code(), f"{peer}: {details}")


def unavailable(message: str) -> BatonError:
    return BatonError(grpc.StatusCode.UNAVAILABLE, message)


def overloaded(message: str) -> BatonError:
    return BatonError(grpc.StatusCode.RESOURCE_EXHAUSTED, f"{message}; try again later")


def invalid(field: str, problem: str) -> BatonError:
    return BatonError(grpc.StatusCode.INVALID_ARGUMENT, f"{field}: {problem}", field)


def unusable(message: str) -> BatonError:
    """Settings, files or stages that do not fit."""
    return BatonError(grpc.StatusCode.FAILED_PRECONDITION, message)


def summary(error: Exception) -> str:
    """A library's exception in one line."""
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]


def check_range(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails too
        raise invalid(field, f"must be from {low} to {high}, got {value}")


def explain(source: object, error: ValidationError) -> BatonError:
    return unusable(f"{source}: {list_findings(error)}")


def list_findings(error: ValidationError) -> str:
    """pydantic's findings in one line, each behind its key."""
    findings = []
    for finding in error.errors():
        problem = (
            "unknown key" if finding["type"] == "extra_forbidden" else finding["msg"].removeprefix("Value error, ")
        )
        if finding["type"] == "literal_error":
            problem += f", got {finding['input']!r}"
        findings.append(": ".join(filter(None, [".".join(map(str, finding["loc"])), problem])))
    return "; ".join(findings)
