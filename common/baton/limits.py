"""The limits on a request that hold for every model and pipeline."""

import re

from baton.errors import check_range, invalid
from baton.step_caches import backend_name
from baton.v1 import gateway_pb2 as pb

MAX_TEXT_BYTES = 1 << 20
MIN_SIDE, MAX_SIDE = 16, 8192
MAX_INT = 2**31 - 1
RANGES = {
    "steps": (1, 1000),
    "guidance": (0, 100),
    "temperature": (0, 100),
    "max_tokens": (1, MAX_INT),
    "top_k": (0, MAX_INT),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "logprobs": (0, 20),
    "priority": (-1000, 1000),
    "n": (1, 16),
    "quality": (1, 100),
    "previews": (0, 100),
}
_MAX_ENTRIES = {"messages": 10_000, "stop": 32, "stop_token_ids": 256}
_MAX_BYTES = {"prompt": MAX_TEXT_BYTES, "negative_prompt": MAX_TEXT_BYTES, "system": MAX_TEXT_BYTES, "cache_salt": 256}
_MAX_CACHE_CONFIG_BYTES = 64 << 10
FORMATS = ("png", "jpeg", "webp")
_MAX_STOP_CHARACTERS = 256
_ROLE = re.compile(r"[a-z_]{1,32}")  # a template writes it into the prompt as it is
MODES = {"direct": pb.MODE_DIRECT, "recaption": pb.MODE_RECAPTION, "think": pb.MODE_THINK}

_SIZE = re.compile(r"(\d{1,9})\s*[x\N{MULTIPLICATION SIGN}]\s*(\d{1,9})")


def check_limits(message: pb.GenerateRequest) -> None:
    for name, most in _MAX_ENTRIES.items():
        if (count := len(getattr(message, name))) > most:
            raise invalid(name, f"has {count} entries; the limit is {most}")
    for name, most in _MAX_BYTES.items():
        if (size := len(getattr(message, name).encode())) > most:
            raise invalid(name, f"has {size} bytes; the limit is {most}")
    if message.messages:
        _check_messages(message)
    elif not message.prompt.strip():
        raise invalid("prompt", "is empty")
    if not all(0 < len(text) <= _MAX_STOP_CHARACTERS for text in message.stop):
        raise invalid("stop", f"each must have 1 to {_MAX_STOP_CHARACTERS} characters")
    if message.mode and message.mode not in MODES.values():
        raise invalid("mode", f"unknown mode {message.mode}; the modes are {', '.join(MODES)}")
    for field, value in message.ListFields():
        if field.name in RANGES:
            check_range(field.name, value, *RANGES[field.name])
    parse_size(message.size)
    if parse_format(message.format) == "png" and message.HasField("quality"):
        raise invalid("quality", "is for the formats jpeg and webp; png loses nothing")
    if message.cache_backend:
        backend_name(message.cache_backend)
    if (size := message.cache_config.ByteSize()) > _MAX_CACHE_CONFIG_BYTES:
        raise invalid("cache_config", f"has {size} bytes; the limit is {_MAX_CACHE_CONFIG_BYTES}")


def _check_messages(request: pb.GenerateRequest) -> None:
    if request.prompt:
        raise invalid("messages", "cannot go with a prompt; give one of the two")
    if request.HasField("system") and request.messages[0].role == "system":
        raise invalid("system", "cannot go with messages that start with a system message")
    if (size := sum(len(message.content.encode()) for message in request.messages)) > MAX_TEXT_BYTES:
        raise invalid("messages", f"have {size} bytes; the limit is {MAX_TEXT_BYTES}")
    for message in request.messages:
        if not _ROLE.fullmatch(message.role):
            raise invalid("messages", f"a role is a lower-case word such as user, got {message.role[:40]!r}")


def parse_format(text: str) -> str:
    name = text.strip().lower().replace("jpg", "jpeg") or "png"
    if name not in FORMATS:
        raise invalid("format", f"must be one of {', '.join(FORMATS)}, got {text[:40]!r}")
    return name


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
