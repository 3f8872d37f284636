"""The checks on a request that hold for every model and pipeline."""

import math
import re
import time
from typing import get_args

from google.protobuf.struct_pb2 import Struct

from baton.config.choices import FITTED
from baton.config.limits import (
    MAX_EMBED_INPUTS,
    MAX_IMAGES,
    MAX_NAME_BYTES,
    MAX_TEXT_BYTES,
    MODES,
    PROMPT_FIELDS,
    parse_format,
    parse_size,
)
from baton.config.options import EMBED_OPTIONS, OPTIONS, Option
from baton.config.solvers import solver_name
from baton.config.step_caches import backend_name
from baton.errors import check_range, invalid
from baton.v1 import gateway_pb2 as pb

_MAX_EMBED_BYTES = 16 << 20
_MAX_STRUCT_BYTES = 64 << 10
_MAX_STOP_CHARACTERS = 256
_CLOCK_SKEW_S = 3600
_ROLE = re.compile(r"[a-z_]{1,32}")  # a template writes it into the prompt as it is
_FIELDS = OPTIONS | EMBED_OPTIONS
_FIELDS["prompt"] = Option("prompt", "What to draw or answer.", max_bytes=MAX_TEXT_BYTES)
_FIELDS["inputs"] = Option("prompt", "What to embed.", max_entries=MAX_EMBED_INPUTS)


def _check_fields(message: pb.GenerateRequest | pb.EmbedRequest) -> None:
    for field, value in message.ListFields():
        name, option = field.name, _FIELDS[field.name]
        if option.max_entries and len(value) > option.max_entries:
            raise invalid(name, f"has {len(value)} entries; the limit is {option.max_entries}")
        if option.range:
            check_range(name, value, *option.range)
        if isinstance(value, str):
            _check_bytes(name, len(value.encode()), option.max_bytes)
            choices = get_args(option.scalar)
            if choices and value not in choices:
                raise invalid(name, f"must be {' or '.join(choices)}, got {value[:40]!r}")
    if message.truncation_side and not message.HasField("truncate_prompt_tokens"):
        raise invalid("truncation_side", "would do nothing without truncate_prompt_tokens")
    for adapter in message.adapters:
        check_range("adapters.scale", adapter.scale, -100, 100)


def _check_bytes(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise invalid(name, f"has {size} bytes; the limit is {limit}")


def check_embed_limits(message: pb.EmbedRequest) -> None:
    _check_fields(message)
    if not message.inputs:
        raise invalid("inputs", "is empty")
    _check_bytes("inputs", message.ByteSize(), _MAX_EMBED_BYTES)
    for number, entry in enumerate(message.inputs):
        if bool(entry.text) == bool(entry.token_ids):
            raise invalid(f"inputs[{number}]", "must have either text or token_ids")
        _check_bytes(f"inputs[{number}]", len(entry.text.encode()), MAX_TEXT_BYTES)


def has_prompt(message: pb.GenerateRequest) -> bool:
    """Whether the request has a prompt in any of its forms. White space alone does not count."""
    return bool(
        message.prompt.strip() or message.messages or message.prompt_token_ids or message.HasField("prompt_embeds")
    )


def has_pictures(message: pb.GenerateRequest) -> bool:
    return bool(message.images or message.control or any(turn.images for turn in message.messages))


def check_limits(message: pb.GenerateRequest) -> None:
    check_partial(message)
    _check_needed_pictures(message)


def check_partial(message: pb.GenerateRequest) -> None:
    """Checks options whose pictures may be yet to come, such as the flags beside a file of prompts."""
    _check_fields(message)
    forms = [field.name for field, _ in message.ListFields() if field.name in PROMPT_FIELDS]
    if len(forms) > 1:
        raise invalid(forms[1], f"cannot go with {forms[0]}; give one of {', '.join(PROMPT_FIELDS)}")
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
    _check_bytes("cache_config", message.cache_config.ByteSize(), _MAX_STRUCT_BYTES)
    _check_bytes("solver_config", message.solver_config.ByteSize(), _MAX_STRUCT_BYTES)
    if solver_name(message.solver) != FITTED and message.solver_config:
        raise invalid("solver_config", "would do nothing without the solver fitted")
    _check_options(message.options)
    if message.HasField("strength") and not message.strength:
        raise invalid("strength", "must be above 0, which would leave the picture as it is")
    for name, image in [("mask", message.mask), *(("control", image) for image in message.control.values())]:
        _check_bytes(f"{name}.uuid", len(image.uuid.encode()), MAX_NAME_BYTES)


def _check_options(options: Struct) -> None:
    _check_bytes("options", options.ByteSize(), _MAX_STRUCT_BYTES)
    for key, value in options.fields.items():
        if value.HasField("null_value"):  # the pipeline gets None
            continue
        for entry in value.list_value.values if value.HasField("list_value") else [value]:
            if entry.WhichOneof("kind") not in ("number_value", "bool_value", "string_value"):
                raise invalid(f"options.{key[:64]}", "must be a number, a boolean, a string, or a list of them")
            if not math.isfinite(entry.number_value):
                raise invalid(f"options.{key[:64]}", "has a number that is not finite")


def _check_needed_pictures(request: pb.GenerateRequest) -> None:
    images = len(request.images) + sum(len(message.images) for message in request.messages)
    for name in ("mask", "strength"):
        if request.HasField(name) and images != 1:
            problem = f"has {images} pictures" if images else "a picture is missing"
            raise invalid("images", f"{problem}, and {name} needs one")
    if request.HasField("keep_unmasked") and not request.HasField("mask"):
        raise invalid("keep_unmasked", "would do nothing without mask")
    if request.HasField("control_scale") and not request.control:
        raise invalid("control_scale", "would do nothing without control")


def _check_images(request: pb.GenerateRequest) -> None:
    groups = [request.images, *(message.images for message in request.messages)]
    if (count := sum(map(len, groups))) > MAX_IMAGES:
        raise invalid("images", f"there are {count}; the limit is {MAX_IMAGES}")
    for image in (image for group in groups for image in group):
        _check_bytes("images.uuid", len(image.uuid.encode()), MAX_NAME_BYTES)


def _check_messages(request: pb.GenerateRequest) -> None:
    if request.HasField("system") and request.messages[0].role == "system":
        raise invalid("system", "cannot go with messages that start with a system message")
    if (size := sum(len(message.content.encode()) for message in request.messages)) > MAX_TEXT_BYTES:
        raise invalid("messages", f"have {size} bytes; the limit is {MAX_TEXT_BYTES}")
    for message in request.messages:
        if not _ROLE.fullmatch(message.role):
            raise invalid("messages", f"a role is a lower-case word such as user, got {message.role[:40]!r}")
