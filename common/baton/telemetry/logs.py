"""Logging to stderr: readable on a terminal, and one JSON object a line anywhere else."""

import logging
import re
import sys
from typing import Literal

from baton.errors import BatonError

LogLevel = Literal["debug", "info", "warning", "error"]


def configure(service: str, level: LogLevel) -> None:
    import structlog  # slow to import, and a client logs nothing

    shared: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        lambda logger, method, event: {**event, "service": service},
    ]
    render: list[structlog.typing.Processor] = [
        structlog.processors.format_exc_info,
        structlog.processors.JSONRenderer(),
    ]
    if sys.stderr.isatty():
        # The plain formatter prints no local variables, which could hold a prompt.
        render = [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
    structlog.configure(
        processors=[*shared, *render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler()  # libraries' warnings, in the same form
    strip = structlog.stdlib.ProcessorFormatter.remove_processors_meta
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(foreign_pre_chain=shared, processors=[strip, *render]))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


def printable(text: str) -> str:
    """Replaces control characters, so that text from users and models cannot send commands to a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def print_failure(error: BatonError) -> None:
    print("error:", printable(" ".join(str(error).split())), f"[{error.code.name}]", file=sys.stderr)
