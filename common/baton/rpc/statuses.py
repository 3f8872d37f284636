"""Converts errors to and from gRPC statuses."""

import re
from collections.abc import Iterator
from datetime import timedelta

import grpc
from google.protobuf.message import Message
from google.rpc import status_pb2
from google.rpc.error_details_pb2 import BadRequest, ErrorInfo, RetryInfo
from grpc_status import rpc_status

from baton.errors import BatonError, StageFailure, unavailable

_MESSAGE_CHARACTERS = 1000  # a status travels in metadata, which receivers refuse from 8 KiB on
_DOMAIN = "baton"


def to_status(error: BatonError) -> grpc.Status:
    message = str(error).encode(errors="replace")[:_MESSAGE_CHARACTERS].decode(errors="ignore")
    status = status_pb2.Status(code=error.code.value[0], message=message)
    for detail in _details(error, message):
        status.details.add().Pack(detail)
    return rpc_status.to_status(status)


def _details(error: BatonError, message: str) -> Iterator[Message]:
    if error.field:
        yield BadRequest(field_violations=[BadRequest.FieldViolation(field=error.field, description=message)])
    if error.retry_after is not None:
        yield RetryInfo(retry_delay=timedelta(seconds=error.retry_after))
    if isinstance(error, StageFailure):
        yield ErrorInfo(domain=_DOMAIN, reason="LOST" if error.lost else "REFUSED", metadata={"stage": error.stage})


def from_call(error: grpc.RpcError, peer: str) -> BatonError:
    """Returns the error that `peer` raised or, when the transport failed, one that says so."""
    if (status := rpc_status.from_call(error)) is None:
        return _from_transport(error, peer)
    bad, retry, origin = BadRequest(), RetryInfo(), ErrorInfo()
    for detail in status.details:
        for known in (bad, retry, origin):
            detail.Unpack(known)  # does nothing when the detail is of another type
    delay = retry.retry_delay.ToTimedelta().total_seconds() if retry.HasField("retry_delay") else None
    field = bad.field_violations[0].field if bad.field_violations else None
    found = BatonError(error.code(), status.message, field, delay)
    if origin.domain == _DOMAIN and origin.reason in ("LOST", "REFUSED"):  # a proxy may add an ErrorInfo of its own
        return StageFailure(found, origin.metadata["stage"], origin.reason == "LOST")
    return found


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
