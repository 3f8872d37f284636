"""The one error type, and its way into and out of a gRPC status."""

from typing import Self

import grpc
from google.protobuf.any_pb2 import Any as AnyMessage
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status
from pydantic import ValidationError

_MESSAGE_CHARACTERS = 1000  # a status travels in metadata, which receivers refuse from 8 KiB on


class BatonError(Exception):
    """A failure, with its gRPC status code and, when one is to blame, the name of the field."""

    def __init__(self, code: grpc.StatusCode, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.field = field

    def to_status(self) -> grpc.Status:
        message = str(self).encode(errors="replace")[:_MESSAGE_CHARACTERS].decode(errors="ignore")
        status = status_pb2.Status(code=self.code.value[0], message=message)
        if self.field:
            violation = error_details_pb2.BadRequest.FieldViolation(field=self.field, description=message)
            detail = AnyMessage()
            detail.Pack(error_details_pb2.BadRequest(field_violations=[violation]))
            status.details.append(detail)
        return rpc_status.to_status(status)

    @classmethod
    def from_call(cls, error: grpc.RpcError, peer: str) -> Self:
        """The error that `peer` raised or, when the transport failed, one that says so."""
        status = rpc_status.from_call(error)
        if status is not None:
            bad = error_details_pb2.BadRequest()
            fields = [v.field for detail in status.details if detail.Unpack(bad) for v in bad.field_violations]
            return cls(error.code(), status.message, fields[0] if fields else None)
        match error.code():
            case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:  # a server that stops cancels its calls
                return cls(grpc.StatusCode.UNAVAILABLE, f"{peer} is unavailable: it is not running, or it went away")
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                return cls(error.code(), f"the deadline passed while waiting for {peer}")
        return cls(error.code(), f"{peer}: {error.details()}")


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
