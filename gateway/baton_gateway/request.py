"""A request, checked against the limits and against its pipeline."""

import secrets
from dataclasses import dataclass
from typing import Any

from baton.errors import invalid
from baton.limits import MODES, check_limits, parse_format, parse_size
from baton.step_caches import backend_name, read_struct
from baton.topology import Pipeline
from baton.v1 import gateway_pb2 as pb

_MODE_NAMES = {number: name for name, number in MODES.items()}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "logprobs")
_IMAGE_OPTIONS = ("mode", "size", "steps", "guidance", "n", "negative_prompt", "format", "quality", "previews")


@dataclass(frozen=True)
class Request:
    """A request that passed. None leaves the choice to the model."""

    turns: list[tuple[str, str]]  # (role, content), without a leading system message. A prompt is one user's turn
    field: str  # where the turns came from
    seed: int
    system: str | None
    mode: str | None
    size: tuple[int, int] | None  # width, height
    steps: int | None
    guidance: float | None
    sampling: dict[str, Any]  # the given fields of `Sampling`
    max_tokens: int | None
    stop_token_ids: list[int]
    stop: list[str]
    priority: int
    cache_salt: str
    negative_prompt: str
    output: dict[str, Any]  # the fields of `DitWork` that say which files to make
    cache_backend: str
    cache_config: dict[str, Any]

    @property
    def longest_field(self) -> str:
        """The one to blame for a prompt that is too long."""
        return "system" if len(self.system or "") > sum(len(content) for _, content in self.turns) else self.field


def check_request(message: pb.GenerateRequest, pipeline: Pipeline) -> Request:
    given = {field.name: value for field, value in message.ListFields()}
    check_limits(message)
    size = parse_size(message.size)
    kinds = {stage.kind for stage in pipeline.stages}
    if "dit" not in kinds:
        wants_cache = {"cache_backend": backend_name(message.cache_backend), "cache_config": message.cache_config}
        for name in (*_IMAGE_OPTIONS, *wants_cache):
            if wants_cache.get(name, name in given):
                raise invalid(name, f"applies to images, and pipeline {pipeline.name} writes only text")
    elif message.stop:
        raise invalid("stop", f"applies to text, and pipeline {pipeline.name} draws; use stop_token_ids or max_tokens")
    if "ar" not in kinds:
        for name, needs_ar in (
            ("mode", message.mode in (pb.MODE_RECAPTION, pb.MODE_THINK)),
            ("size", "size" in given and size is None),
            ("temperature", message.temperature > 0),
            *((name, name in given) for name in ("max_tokens", "stop_token_ids", *_SAMPLING[1:])),
        ):
            if needs_ar:
                raise invalid(name, f"this value needs an AR stage, and pipeline {pipeline.name} has none")

    turns = [(turn.role, turn.content) for turn in message.messages] or [("user", message.prompt)]
    system = turns.pop(0)[1] if turns[0][0] == "system" else given.get("system")
    if not turns:
        raise invalid("messages", "have nothing to answer after the system message")
    return Request(
        turns=turns,
        field="messages" if message.messages else "prompt",
        seed=given.get("seed", secrets.randbits(31)),
        system=system,
        mode=_MODE_NAMES.get(message.mode),
        size=size,
        steps=given.get("steps"),
        guidance=given.get("guidance"),
        sampling={name: given[name] for name in _SAMPLING if name in given},
        max_tokens=given.get("max_tokens"),
        stop_token_ids=list(message.stop_token_ids),
        stop=list(message.stop),
        priority=message.priority,
        cache_salt=message.cache_salt,
        negative_prompt=message.negative_prompt if message.negative_prompt.strip() else "",
        output={
            "n": given.get("n", 1),
            "format": parse_format(message.format),
            "quality": given.get("quality", 90),
            "previews": message.previews,
        },
        cache_backend=message.cache_backend,
        cache_config=read_struct(message.cache_config),
    )
