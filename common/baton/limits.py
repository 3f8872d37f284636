"""The limits on a request that hold for every model and pipeline."""

import re

from baton.errors import check_range, invalid
from baton.v1 import gateway_pb2 as pb

MAX_TEXT_BYTES = 256 << 10
MIN_SIDE, MAX_SIDE = 16, 8192
RANGES = {"steps": (1, 1000), "guidance": (0, 100), "temperature": (0, 100), "max_tokens": (1, 2**31 - 1)}
MODES = {"direct": pb.MODE_DIRECT, "recaption": pb.MODE_RECAPTION, "think": pb.MODE_THINK}

_SIZE = re.compile(r"(\d{1,9})\s*[x\N{MULTIPLICATION SIGN}]\s*(\d{1,9})")


def check_limits(message: pb.GenerateRequest) -> None:
    if not message.prompt.strip():
        raise invalid("prompt", "is empty")
    for name in ("prompt", "system"):
        if (size := len(getattr(message, name).encode())) > MAX_TEXT_BYTES:
            raise invalid(name, f"has {size} bytes; the limit is {MAX_TEXT_BYTES}")
    if message.mode and message.mode not in MODES.values():
        raise invalid("mode", f"unknown mode {message.mode}; the modes are {', '.join(MODES)}")
    for field, value in message.ListFields():
        if field.name in RANGES:
            check_range(field.name, value, *RANGES[field.name])
    parse_size(message.size)


def parse_size(text: str) -> tuple[int, int] | None:
    """(width, height), or None for auto and for no size."""
    text = text.strip().lower()
    if text in ("", "auto"):
        return None
    match = _SIZE.fullmatch(text)
    if match is None:
        raise invalid("size", f"must be WIDTHxHEIGHT or auto, got {text[:40]!r}")
    width, height = map(int, match.groups())
    if not (min(width, height) >= MIN_SIDE and max(width, height) <= MAX_SIDE):
        raise invalid("size", f"each side must be from {MIN_SIDE} to {MAX_SIDE}, got {width}x{height}")
    return width, height
