"""A model's defaults for request options, as an operator writes them."""

from typing import Any, cast

from baton.client.requests import build_request
from baton.config.limits import parse_format
from baton.config.options import OPTIONS, Options
from baton.config.request_checks import check_limits
from baton.errors import BatonError
from baton.v1.gateway_pb2 import GenerateRequest

_NAMES = [name for name, option in OPTIONS.items() if option.in_defaults]


def as_message(defaults: dict[str, Any]) -> GenerateRequest:
    return build_request("", cast(Options, defaults))


def check_defaults(defaults: dict[str, Any]) -> dict[str, Any]:
    """Checks what holds for every model. The gateway tries them on its model when the workers are ready."""
    for name in defaults:
        if name not in _NAMES:
            problem = "belongs to one request" if name in OPTIONS or name == "prompt" else "is no option"
            raise ValueError(f"{name[:40]} {problem}; those that take a default are {', '.join(_NAMES)}")
    try:
        message = as_message(defaults)
        parse_format(message.format)  # first, since a default quality replaces it below
        if "quality" in defaults:
            message.format = "jpeg"  # a request may choose the format that the quality is for
        check_limits(message)
    except BatonError as error:
        raise ValueError(str(error)) from None
    return defaults
