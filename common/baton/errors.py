"""The one error type, and the errors that many modules raise."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import grpc

if TYPE_CHECKING:
    from pydantic import ValidationError

OUT_OF_MEMORY = "the worker's device has no memory left for this request"
BLOCKED = "moderation_blocked"  # OpenAI's code, which starts the message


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

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes the error picklable, so that it can come back from a caller's process pool."""
        return BatonError, (self.code, str(self), self.field, self.retry_after)


class StageFailure(BatonError):
    """One replica could not serve a request, which another may. It travels as far as the gateway.

    `lost` means that the worker took the request, and then died or fell silent.
    """

    def __init__(self, error: BatonError, stage: str, lost: bool) -> None:
        super().__init__(error.code, str(error), error.field)
        self.stage = stage
        self.lost = lost


def unavailable(message: str) -> BatonError:
    return BatonError(grpc.StatusCode.UNAVAILABLE, message)


def not_found(message: str) -> BatonError:
    return BatonError(grpc.StatusCode.NOT_FOUND, message)


def overloaded(message: str) -> BatonError:
    return BatonError(grpc.StatusCode.RESOURCE_EXHAUSTED, f"{message}; try again later")


def invalid(field: str, problem: str) -> BatonError:
    return BatonError(grpc.StatusCode.INVALID_ARGUMENT, f"{field}: {problem}", field)


def blocked(field: str) -> BatonError:
    """It names no filter and no score, which would teach a caller how to get past them."""
    return BatonError(
        grpc.StatusCode.INVALID_ARGUMENT, f"{BLOCKED}: a filter has blocked this request's {field}", field
    )


def unusable(message: str) -> BatonError:
    """Returns the error for settings, files or stages that do not fit together."""
    return BatonError(grpc.StatusCode.FAILED_PRECONDITION, message)


def summary(error: Exception) -> str:
    """Returns a library's exception as one line."""
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]


def check_range(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails too
        raise invalid(field, f"must be from {low} to {high}, got {value}")


def explain(source: object, error: "ValidationError") -> BatonError:
    return unusable(f"{source}: {describe_errors(error)}")


def describe_errors(error: "ValidationError") -> str:
    """Returns pydantic's errors as one line, each after its key."""
    return "; ".join(map(describe_error, error.errors()))


def describe_error(detail: Mapping[str, Any]) -> str:
    problem = "unknown key" if detail["type"] == "extra_forbidden" else detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "literal_error":
        problem += f", got {detail['input']!r}"
    key = ".".join(map(str, detail["loc"]))
    return ": ".join(filter(None, [key, problem]))
