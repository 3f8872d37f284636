"""The limits that hold for every request, beside those in the option table, and the spellings of its values."""

import re

from baton.errors import invalid
from baton.v1 import gateway_pb2 as pb

MAX_TEXT_BYTES = 1 << 20
MAX_REQUEST_BYTES = 256 << 20
MAX_JOURNAL_BYTES = 1 << 30  # of one request. Past it, a lost worker's later steps are computed again
MAX_IMAGES, MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS = 16, 64 << 20, 100_000_000
MAX_REQUEST_PIXELS = 250_000_000
MAX_VIDEO_PIXELS = 1 << 30  # of all its frames: 500 of 1920 x 1080
MIN_SIDE, MAX_SIDE = 16, 8192
NO_ID = -1  # the placeholder in a prompt's ids where an embedding is given
MAX_INT = 2**31 - 1
MAX_NAME_BYTES = 256  # of any string that is not a prompt
MAX_EMBED_INPUTS = 2048
PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids", "prompt_embeds")
FORMATS = ("png", "jpeg", "webp", "mp4")
MODES = {"direct": pb.MODE_DIRECT, "recaption": pb.MODE_RECAPTION, "think": pb.MODE_THINK}

_SIZE = re.compile(r"(\d{1,9})\s*[x\N{MULTIPLICATION SIGN}]\s*(\d{1,9})")


def parse_format(text: str) -> str:
    name = text.strip().lower().replace("jpg", "jpeg") or "png"
    if name not in FORMATS:
        raise invalid("format", f"must be one of {', '.join(FORMATS)}, got {text[:40]!r}")
    return name


def parse_size(text: str) -> tuple[int, int] | None:
    """Returns (width, height), or None for auto and for an empty size."""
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
