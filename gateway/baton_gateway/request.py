"""A request, checked against the limits and against its pipeline."""

import secrets
from dataclasses import dataclass

from baton.errors import invalid
from baton.limits import MODES, check_limits, parse_size
from baton.topology import Pipeline
from baton.v1 import gateway_pb2 as pb

_MODE_NAMES = {number: name for name, number in MODES.items()}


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
    check_limits(message)
    size = parse_size(message.size)
    kinds = {stage.kind for stage in pipeline.stages}
    if "dit" not in kinds:
        for name in ("mode", "size", "steps", "guidance"):
            if name in given:
                raise invalid(name, f"applies to images, and pipeline {pipeline.name} writes only text")
    if "ar" not in kinds:
        for name, needs_ar in (
            ("mode", message.mode in (pb.MODE_RECAPTION, pb.MODE_THINK)),
            ("size", "size" in given and size is None),
            ("temperature", message.temperature > 0),
            ("max_tokens", "max_tokens" in given),
        ):
            if needs_ar:
                raise invalid(name, f"this value needs an AR stage, and pipeline {pipeline.name} has none")

    return Request(
        prompt=message.prompt,
        seed=given.get("seed", secrets.randbits(31)),
        system=given.get("system"),
        mode=_MODE_NAMES.get(message.mode),
        size=size,
        steps=given.get("steps"),
        guidance=given.get("guidance"),
        temperature=given.get("temperature"),
        max_tokens=given.get("max_tokens"),
    )
