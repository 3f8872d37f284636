"""A request's body, as JSON or as a form, read into a checked model."""

import asyncio
import base64
import json
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, TypeVar

import grpc
import structlog
from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException

from baton.config.limits import MAX_EMBED_INPUTS, MAX_IMAGE_BYTES, MAX_IMAGES
from baton.config.options import OPTIONS
from baton.errors import BatonError, invalid
from baton.fairness.executor import FairExecutor
from baton_gateway.api.http.exchange import Exchange

Entry = TypeVar("Entry")
Result = TypeVar("Result")
ListOf = Annotated[list[Entry], Field(fail_fast=True, max_length=OPTIONS["messages"].max_entries)]  # the longest list
TextsOrIds = str | list[int] | list[str] | list[list[int]]

_MAX_VALUES = 1 << 22  # above the longest list of token ids. Parsed, each may take 30 times its bytes
_MAX_FORM_FIELDS = 512
_MAX_URL_CHARACTERS = MAX_IMAGE_BYTES * 3 // 2  # base64 takes 4/3, and may have line breaks
_LARGE_BYTES = 1 << 20
_LARGE_BODIES = FairExecutor(1, "bodies")  # more threads would only hold the interpreter's lock for longer
_YIELD_S = 0.02
_FORM_KEY = re.compile(r"(?P<name>.*?)(?P<entry>\[\](?=\[\w))?(?:\[(?P<key>[\w.-]+)\])?(?P<listed>\[\])?", re.DOTALL)
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)


def _add_hints(schema: dict[str, Any], kind: type["Fields"]) -> None:
    schema["properties"] |= {name: {"description": "Has no effect."} for name in kind.HINTS}


class Fields(BaseModel):
    """The base of request bodies.

    null means unset. An unknown key is an error, and so is one of OpenAI's that asks for what Baton does not do.
    A hint, without which the answer is still right, only gets a notice.
    """

    model_config = ConfigDict(json_schema_extra=_add_hints)

    NEUTRAL: ClassVar[dict[str, list[Any]]] = {}  # for each unsupported field, the values that have no effect
    HINTS: ClassVar[dict[str, list[Any]]] = {}  # for each ignored field, the values that need no notice

    @model_validator(mode="before")
    @classmethod
    def _only_what_has_an_effect(cls, given: Any, info: ValidationInfo) -> Any:
        """The validation's context is a set, which gathers the names of the hints."""
        if not isinstance(given, dict):
            return given
        kept, known = {}, cls.model_fields
        for name, value in given.items():
            if value is None or value in cls.NEUTRAL.get(name, ()):
                continue
            if name in cls.HINTS:
                if value not in cls.HINTS[name] and info.context is not None:
                    info.context.add(name)
                continue
            if name in cls.NEUTRAL:
                allowed = "".join(f", or give {json.dumps(value)}" for value in cls.NEUTRAL[name][:1])
                raise ValueError(name, f"is not supported; leave it out{allowed}")
            if name not in known:
                raise ValueError(name[:40], f"unknown field; the fields are {', '.join(known)}")
            kept[name] = value
        return kept


class Body(Fields):
    TAKES_FORMS: ClassVar[bool] = False

    user: Annotated[str, Field(max_length=256)] | None = None
    safety_identifier: Annotated[str, Field(max_length=256)] | None = None

    @classmethod
    def from_form(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Gives types to those of a form's texts that have none in the model."""
        return given


Kind = TypeVar("Kind", bound=Body)


async def read(exchange: Exchange, kind: type[Kind]) -> Kind:
    """Reads and validates a body. Parsing runs in a thread, like all work that grows with the body's size."""
    request = exchange.request
    is_form = kind.TAKES_FORMS and request.headers.get("content-type", "").lower().startswith("multipart/")
    given = await _read_form(request) if is_form else await read_json(request)
    if is_form:
        given = await _in_thread(request, partial(kind.from_form, given))
    hints = set[str]()
    body = await _in_thread(request, partial(_validate, kind, given, hints))
    exchange.notices += [f"The field {name} has no effect on this server." for name in sorted(hints)]
    if user := body.safety_identifier or body.user:
        structlog.contextvars.bind_contextvars(user=user)
    return body


async def read_json(request: Request) -> dict[str, Any]:
    pieces, values = [], 0
    async for piece in request.stream():  # `body()` would keep them until the answer ends
        values += sum(map(piece.count, (b",", b"[", b"{")))
        if values > _MAX_VALUES:
            raise BatonError(grpc.StatusCode.OUT_OF_RANGE, f"the body has more than the limit of {_MAX_VALUES} values")
        pieces.append(piece)
    return await _in_thread(request, partial(_parse, pieces))


async def _in_thread(request: Request, call: Callable[[], Result]) -> Result:
    if request.state.body.size < _LARGE_BYTES:
        return await asyncio.to_thread(call)
    return await _LARGE_BODIES.run(request.state.exchange.tenant.share, call)


def _yield_to_loop(size: int) -> None:
    """Lets the event loop catch up between calls that each hold the interpreter's lock for all of these bytes."""
    if size >= _LARGE_BYTES:
        time.sleep(_YIELD_S)


def _parse(pieces: list[bytes]) -> dict[str, Any]:
    data = b"".join(pieces)
    pieces.clear()
    _yield_to_loop(len(data))
    try:
        given = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise bad_body(f"is not JSON: {error}") from None
    _yield_to_loop(len(data))
    if not isinstance(given, dict):
        raise bad_body("must be a JSON object")
    return given


async def _read_form(request: Request) -> dict[str, Any]:
    given: dict[str, Any] = {}
    try:
        limits = {"max_files": 2 * MAX_IMAGES, "max_fields": _MAX_FORM_FIELDS, "max_part_size": 2 * MAX_IMAGE_BYTES}
        async with request.form(**limits) as form:
            for key, value in form.multi_items():
                _put(given, key, await value.read() if isinstance(value, UploadFile) else value)
    except (HTTPException, ValueError) as error:
        raise bad_body(f"cannot be read as a form: {getattr(error, 'detail', error)}") from None
    for name, entries in given.items():  # a form does not say which entry lacks a key
        if len({frozenset(entry) for entry in listed(entries) if isinstance(entry, dict)}) > 1:
            raise invalid(name[:40], "in a form, every entry must have the same keys")
    return given


def _put(given: dict[str, Any], key: str, value: str | bytes) -> None:
    """Adds one form field to `given`.

    OpenAI's clients write a list as `name[]`, an object as `name[key]`, and a list of objects as `name[][key]`.
    """
    name, in_entry, inner, in_list = _FORM_KEY.fullmatch(key).groups()  # type: ignore[union-attr]
    holder = given
    if inner:
        holder = given.setdefault(name, [] if in_entry else {})
        if not isinstance(holder, list if in_entry else dict):
            raise invalid(name[:40], "is given in two forms")
        if isinstance(entries := holder, list):
            holder = next((entry for entry in entries if isinstance(entry, dict) and inner not in entry), {})
            if not holder:
                entries.append(holder)
        name = inner
    if name in holder:
        holder[name] = [*listed(holder[name]), value]
    else:
        holder[name] = [value] if in_list else value


def _validate(kind: type[Kind], given: dict[str, Any], hints: set[str]) -> Kind:
    try:
        return kind.model_validate(given, context=hints)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
    path, problem = list(first["loc"]), first["msg"].replace("Input should", "must")
    if first["type"] == "value_error":
        *named, problem = first["ctx"]["error"].args
        path += named
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    raise invalid(field.removeprefix("."), "is missing" if first["type"] == "missing" else problem)


def bad_body(problem: str) -> BatonError:
    return BatonError(grpc.StatusCode.INVALID_ARGUMENT, f"the body {problem}")


def listed(value: Any) -> Any:
    """Wraps a single value in a list, for a field that takes either."""
    return value if isinstance(value, list) else [value]


def image_bytes(image: Any) -> bytes:
    """Returns the bytes of an uploaded file or of a data URL."""
    if isinstance(image, bytes):
        return image
    if not (isinstance(image, str) and (start := _DATA_URL.match(image))):
        raise ValueError("must be an upload or a data URL, such as data:image/png;base64,…; the server fetches no URL")
    if len(image) > _MAX_URL_CHARACTERS:
        raise ValueError(f"has more than the limit of {MAX_IMAGE_BYTES} bytes")
    _yield_to_loop(len(image))
    try:
        return base64.b64decode(image[start.end() :] + "==")  # spare padding is ignored
    except ValueError:
        raise ValueError("is not valid base64") from None


def texts_or_ids(given: Any) -> list[str | list[int]]:
    """Makes a list of prompts from OpenAI's four forms: a text, a list of token ids, or a list of either."""
    entries = given if isinstance(given, list) and not (given and isinstance(given[0], int)) else [given]
    if len(entries) > MAX_EMBED_INPUTS:
        raise ValueError(f"has {len(entries)} entries; the limit is {MAX_EMBED_INPUTS}")
    if not (entries and all(isinstance(entry, str | list) for entry in entries)):
        raise ValueError("must be a text, a list of token ids, or a list of one or more of those")
    return entries
