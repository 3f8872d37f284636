"""The checks on a request that hold for every model."""

import re
import secrets
from dataclasses import dataclass

from baton.errors import check_range, invalid
from baton.topology import Pipeline
from baton.v1 import gateway_pb2 as pb

MAX_TEXT_BYTES = 256 << 10
MAX_STEPS = 1000
MAX_GUIDANCE = 100
MAX_TEMPERATURE = 100
MIN_SIDE, MAX_SIDE = 16, 8192

_SIZE = re.compile(r"(\d{1,9})\s*[x\N{MULTIPLICATION SIGN}]\s*(\d{1,9})")
_MODES = {pb.MODE_UNSPECIFIED: None, pb.MODE_DIRECT: "direct", pb.MODE_RECAPTION: "recaption", pb.MODE_THINK: "think"}


@dataclass(frozen=True)
class Request:
    """A request that passed. None leaves the choice to the model."""

    prompt: str
    seed: int
    system: str | None
    mode: str | None
    size: tuple[int, int] | None  # width, height
    steps: int | None
    guidance: float | None
    temperature: float | None
    max_tokens: int | None


def check_request(message: pb.GenerateRequest, pipeline: Pipeline) -> Request:
    given = {field.name: value for field, value in message.ListFields()}
    if not message.prompt.strip():
        raise invalid("prompt", "is empty")
    for name in ("prompt", "system"):
        if (size := len(given.get(name, "").encode())) > MAX_TEXT_BYTES:
            raise invalid(name, f"has {size} bytes; the limit is {MAX_TEXT_BYTES}")
    if message.mode not in _MODES:
        raise invalid("mode", f"unknown mode {message.mode}; the modes are direct, recaption and think")
    for name, low, high in (
        ("steps", 1, MAX_STEPS),
        ("guidance", 0, MAX_GUIDANCE),
        ("temperature", 0, MAX_TEMPERATURE),
        ("max_tokens", 1, 2**31 - 1),
    ):
        check_range(name, given.get(name, low), low, high)
    size_text = message.size.strip().lower()

    kinds = {stage.kind for stage in pipeline.stages}
    if "dit" not in kinds:
        for name in ("mode", "size", "steps", "guidance"):
            if name in given:
                raise invalid(name, f"applies to images, and pipeline {pipeline.name} writes only text")
    if "ar" not in kinds:
        for name, needs_ar in (
            ("mode", message.mode in (pb.MODE_RECAPTION, pb.MODE_THINK)),
            ("size", size_text == "auto"),
            ("temperature", message.temperature > 0),
            ("max_tokens", "max_tokens" in given),
        ):
            if needs_ar:
                raise invalid(name, f"this value needs an AR stage, and pipeline {pipeline.name} has none")

    return Request(
        prompt=message.prompt,
        seed=given.get("seed", secrets.randbits(31)),
        system=given.get("system"),
        mode=_MODES[message.mode],
        size=_parse_size(size_text),
        steps=given.get("steps"),
        guidance=given.get("guidance"),
        temperature=given.get("temperature"),
        max_tokens=given.get("max_tokens"),
    )


def _parse_size(text: str) -> tuple[int, int] | None:
    if text in ("", "auto"):
        return None
    match = _SIZE.fullmatch(text)
    if match is None:
        raise invalid("size", f"must be WIDTHxHEIGHT or auto, got {text[:40]!r}")
    width, height = map(int, match.groups())
    if not (min(width, height) >= MIN_SIDE and max(width, height) <= MAX_SIDE):
        raise invalid("size", f"each side must be from {MIN_SIDE} to {MAX_SIDE}, got {width}x{height}")
    return width, height
