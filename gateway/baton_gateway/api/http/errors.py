"""Errors in OpenAI's shape."""

import json
import math
import re
from collections.abc import Mapping

from fastapi import Response
from grpc import StatusCode

from baton.errors import BLOCKED, BatonError

_MESSAGE_CHARACTERS = 1000
_KINDS = {  # the status and OpenAI's type
    StatusCode.INVALID_ARGUMENT: (400, "invalid_request_error"),
    StatusCode.FAILED_PRECONDITION: (400, "invalid_request_error"),
    StatusCode.UNAUTHENTICATED: (401, "invalid_request_error"),
    StatusCode.PERMISSION_DENIED: (403, "invalid_request_error"),
    StatusCode.NOT_FOUND: (404, "invalid_request_error"),
    StatusCode.UNIMPLEMENTED: (405, "invalid_request_error"),
    StatusCode.ALREADY_EXISTS: (409, "invalid_request_error"),
    StatusCode.OUT_OF_RANGE: (413, "invalid_request_error"),
    StatusCode.RESOURCE_EXHAUSTED: (429, "rate_limit_error"),
    StatusCode.UNAVAILABLE: (503, "server_error"),
}
_OTHER = (500, "server_error")
_CODES = {
    StatusCode.UNAUTHENTICATED: "invalid_api_key",
    StatusCode.OUT_OF_RANGE: "request_too_large",
    StatusCode.RESOURCE_EXHAUSTED: "rate_limit_exceeded",
}


def _kind(error: BatonError) -> tuple[int, str]:
    is_server_fault = error.code == StatusCode.FAILED_PRECONDITION and not error.field  # its workers do not fit
    return _KINDS.get(StatusCode.UNAVAILABLE if is_server_fault else error.code, _OTHER)


def describe(error: BatonError, params: Mapping[str, str]) -> dict[str, object]:
    """Returns the error's JSON body. `params` maps the fields of Baton's messages to the caller's names for them."""
    message, param = str(error)[:_MESSAGE_CHARACTERS], error.field
    if param:
        head = param if param in params else re.split(r"[.\[]", param)[0]
        if head in params:
            param = params[head] + param.removeprefix(head)
            if message.startswith(head):
                message = params[head] + message.removeprefix(head)
    code = _CODES.get(error.code, error.code.name.lower())
    if (error.code, param) == (StatusCode.NOT_FOUND, "model"):
        code = "model_not_found"
    elif message.startswith(BLOCKED):
        code = BLOCKED
    return {"error": {"message": message, "type": _kind(error)[1], "param": param, "code": code}}


def response(error: BatonError, params: Mapping[str, str]) -> Response:
    headers = {"x-should-retry": "false"}  # otherwise OpenAI's clients would retry a request that kills workers
    if error.retry_after is not None:
        headers = {
            "retry-after": str(math.ceil(error.retry_after)),
            "retry-after-ms": str(int(1000 * error.retry_after)),
        }
    if error.code == StatusCode.UNAUTHENTICATED:
        headers["www-authenticate"] = "Bearer"
    return Response(json.dumps(describe(error, params)), _kind(error)[0], headers, "application/json")
