"""The limits on a request that hold for every model and pipeline."""

import re
import time

from baton.config.step_caches import backend_name
from baton.errors import check_range, invalid
from baton.v1 import gateway_pb2 as pb

MAX_TEXT_BYTES = 1 << 20
MAX_REQUEST_BYTES = 256 << 20
MAX_IMAGES, MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS = 16, 64 << 20, 100_000_000
MAX_REQUEST_PIXELS = 250_000_000
MIN_SIDE, MAX_SIDE = 16, 8192
NO_ID = -1  # stands among a prompt's ids where an embedding is given
MAX_INT = 2**31 - 1
RANGES = {
    "steps": (1, 1000),
    "guidance": (0, 100),
    "true_cfg_scale": (0, 100),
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
    "truncate_prompt_tokens": (1, MAX_INT),
}
MAX_ENTRIES = {
    "messages": 10_000,
    "stop": 32,
    "stop_token_ids": 256,
    "prompt_token_ids": 1 << 20,
    "additional_information": 64,
    "outputs": 16,
    "adapters": 8,
    "inputs": 2048,
}
_MAX_BYTES = dict.fromkeys(["prompt", "negative_prompt", "system"], MAX_TEXT_BYTES)
_MAX_NAME_BYTES = 256  # any other string
_MAX_EMBED_BYTES = 16 << 20
_CHOICES = {"truncation_side": ("left", "right"), "pooling": ("last", "mean")}
PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids", "prompt_embeds")
_CLOCK_SKEW_S = 3600
_MAX_CACHE_CONFIG_BYTES = 64 << 10
FORMATS = ("png", "jpeg", "webp")
_MAX_STOP_CHARACTERS = 256
_ROLE = re.compile(r"[a-z_]{1,32}")  # a template writes it into the prompt as it is
MODES = {"direct": pb.MODE_DIRECT, "recaption": pb.MODE_RECAPTION, "think": pb.MODE_THINK}

_SIZE = re.compile(r"(\d{1,9})\s*[x\N{MULTIPLICATION SIGN}]\s*(\d{1,9})")


def _check_fields(message: pb.GenerateRequest | pb.EmbedRequest) -> None:
    for field, value in message.ListFields():
        name = field.name
        if name in MAX_ENTRIES and len(value) > MAX_ENTRIES[name]:
            raise invalid(name, f"has {len(value)} entries; the limit is {MAX_ENTRIES[name]}")
        if isinstance(value, str):
            _check_bytes(name, len(value.encode()), _MAX_BYTES.get(name, _MAX_NAME_BYTES))
        if name in RANGES:
            check_range(name, value, *RANGES[name])
        if name in _CHOICES and value not in _CHOICES[name]:
            raise invalid(name, f"must be {' or '.join(_CHOICES[name])}, got {value[:40]!r}")
    if message.truncation_side and not message.HasField("truncate_prompt_tokens"):
        raise invalid("truncation_side", "would do nothing without truncate_prompt_tokens")
    for adapter in message.adapters:
        check_range("adapters.scale", adapter.scale, -100, 100)


def _check_bytes(name: str, size: int, most: int) -> None:
    if size > most:
        raise invalid(name, f"has {size} bytes; the limit is {most}")


def check_embed_limits(message: pb.EmbedRequest) -> None:
    _check_fields(message)
    if not message.inputs:
        raise invalid("inputs", "is empty")
    _check_bytes("inputs", message.ByteSize(), _MAX_EMBED_BYTES)
    for number, entry in enumerate(message.inputs):
        if bool(entry.text) == bool(entry.token_ids):
            raise invalid(f"inputs[{number}]", "must have either text or token_ids")
        _check_bytes(f"inputs[{number}]", len(entry.text.encode()), MAX_TEXT_BYTES)


def check_limits(message: pb.GenerateRequest) -> None:
    _check_fields(message)
    forms = [field.name for field, _ in message.ListFields() if field.name in PROMPT_FIELDS]
    if len(forms) > 1:
        raise invalid(forms[1], f"cannot go with {forms[0]}; give one of {', '.join(PROMPT_FIELDS)}")
    if forms in ([], ["prompt"]) and not message.prompt.strip():
        raise invalid("prompt", "is empty")
    if message.messages:
        _check_messages(message)
    _check_images(message)
    if not 0 <= message.arrival_time <= time.time() + _CLOCK_SKEW_S:
        raise invalid("arrival_time", f"must be a past time in seconds since 1970, got {message.arrival_time}")
    if not all(0 < len(text) <= _MAX_STOP_CHARACTERS for text in message.stop):
        raise invalid("stop", f"each must have 1 to {_MAX_STOP_CHARACTERS} characters")
    if message.mode and message.mode not in MODES.values():
        raise invalid("mode", f"unknown mode {message.mode}; the modes are {', '.join(MODES)}")
    parse_size(message.size)
    if parse_format(message.format) == "png" and message.HasField("quality"):
        raise invalid("quality", "is for the formats jpeg and webp; png loses nothing")
    if message.cache_backend:
        backend_name(message.cache_backend)
    _check_bytes("cache_config", message.cache_config.ByteSize(), _MAX_CACHE_CONFIG_BYTES)


def _check_images(request: pb.GenerateRequest) -> None:
    groups = [request.images, *(message.images for message in request.messages)]
    if (count := sum(map(len, groups))) > MAX_IMAGES:
        raise invalid("images", f"there are {count}; the limit is {MAX_IMAGES}")
    for image in (image for group in groups for image in group):
        _check_bytes("images.uuid", len(image.uuid.encode()), _MAX_NAME_BYTES)


def _check_messages(request: pb.GenerateRequest) -> None:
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
