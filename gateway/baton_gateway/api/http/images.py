"""/v1/images/generations and /v1/images/edits."""

import asyncio
import base64
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar, Literal, cast

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Field, model_validator

from baton.client.events import Event, Image, Preview, Result, TextDelta
from baton.config.limits import parse_format
from baton.config.options import json_or_text
from baton.config.pipeline_tasks import makes_videos
from baton.errors import invalid
from baton_gateway.api.http import bodies, files, options
from baton_gateway.api.http.bodies import Body, Fields, ListOf, image_bytes, listed
from baton_gateway.api.http.exchange import Chunk, Current, Events, Exchange, whole
from baton_gateway.api.http.options import Drawing, File

router = APIRouter(prefix="/v1/images")

PARAMS = options.PARAMS | {"format": "output_format", "quality": "output_compression", "previews": "partial_images"}
_SMALL_BYTES = 1 << 16  # encoding these costs less than the switch to a thread
_Files = Annotated[ListOf[File], BeforeValidator(listed, bytes | list[bytes])]


class _Generation(Drawing):
    NEUTRAL: ClassVar = {"background": ["auto", "opaque"]}
    HINTS: ClassVar = {"quality": ["auto", "standard"], "moderation": ["auto"], "style": [], "complexity": []}

    prompt: str = ""
    n: int | None = None
    output_format: str = ""
    output_compression: int = 100
    partial_images: int = 0
    response_format: Literal["b64_json", "url"] = "b64_json"

    def request_options(self) -> dict[str, Any]:
        if self.partial_images and not self.stream:
            raise invalid("partial_images", "would do nothing without stream")
        if self.stream and self.response_format == "url":
            raise invalid("response_format", "must be b64_json with stream, since OpenAI's events have no URL")
        lossless = parse_format(self.output_format) == "png" and self.output_compression == 100
        quality = None if lossless else self.output_compression or 1  # OpenAI's scale starts at 0
        return super().request_options() | {
            "n": self.n,
            "format": self.output_format,
            "quality": quality,
            "previews": self.partial_images,
        }


class Reference(Fields):
    NEUTRAL: ClassVar = {"file_id": []}

    image_url: File


def upload_or_reference(given: Any) -> bytes:
    """OpenAI's picture is an upload in a form, and a reference in JSON."""
    return Reference.model_validate(given).image_url if isinstance(given, dict) else image_bytes(given)


def _typed(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_typed, value))
    return json_or_text(value) if isinstance(value, str) else value


class Edit(_Generation):
    HINTS: ClassVar = _Generation.HINTS | {"input_fidelity": [], "store": [False, "false"]}
    TAKES_FORMS: ClassVar = True
    NEEDS_IMAGE: ClassVar = True

    image: _Files = Field(default_factory=list)
    url: _Files = Field(default_factory=list)  # vLLM-Omni's
    images: ListOf[Reference] = Field(default_factory=list)  # OpenAI's, in JSON
    mask: Annotated[bytes, BeforeValidator(upload_or_reference, bytes | Reference)] | None = None
    strength: float | None = None
    keep_unmasked: bool | None = None

    @classmethod
    def from_form(cls, given: dict[str, Any]) -> dict[str, Any]:
        """OpenAI's clients write an object as `options[KEY]`, with its numbers and booleans as text."""
        if isinstance(own := given.get("options"), dict):
            given["options"] = {key: _typed(value) for key, value in own.items()}
        return given

    @model_validator(mode="before")
    @classmethod
    def _with_sys_type(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Accepts `sys_type`, which is vLLM-Omni's name for `use_system_prompt` on this route."""
        if "sys_type" in given and "use_system_prompt" not in given:
            given["use_system_prompt"] = given.pop("sys_type")
        return given

    def request_options(self) -> dict[str, Any]:
        pictures = self.image + self.url + [reference.image_url for reference in self.images]
        if self.NEEDS_IMAGE and not pictures:
            raise invalid("image", "is missing")
        return super().request_options() | {"images": pictures, "mask": self.mask}


BODIES: dict[str, type[Body]] = {"/v1/images/generations": _Generation, "/v1/images/edits": Edit}


@router.post("/generations")
async def generations(exchange: Current) -> Response:
    return await _draw(exchange, await bodies.read(exchange, _Generation), "image_generation", {})


@router.post("/edits")
async def edits(exchange: Current) -> Response:
    body = await bodies.read(exchange, Edit)
    return await _draw(exchange, body, "image_edit", {} if body.images else {"images": "url" if body.url else "image"})


async def _draw(exchange: Exchange, body: _Generation, kind: str, params: dict[str, str]) -> Response:
    exchange.params = PARAMS | params
    model = exchange.find(body.model)
    if makes_videos(model.tasks):
        raise invalid("model", f"model {model.alias!r} makes videos; use /v1/videos")
    may_edit = model.pipeline.draws and (isinstance(body, Edit) or body.control)
    if model.tasks and not may_edit:  # a stock pipeline has none until its workers answer
        model.check_task("image", "model")
    if body.response_format == "url":
        exchange.jobs.database.check_exists("links", "response_format")
    events = exchange.events([await asyncio.to_thread(body.message, body.prompt)], body.template)
    if body.stream:
        return await exchange.stream(_chunks(events, kind))
    seen, urls = [event async for _, event in events if event], None
    if body.response_format == "url":
        stored = [(image.data, image.mime_type) for image in cast(Result, seen[-1]).images]
        urls = [files.url_of(exchange.request, path) for path in await exchange.jobs.links.store(stored)]
    if sum(len(image.data) for image in cast(Result, seen[-1]).images) < _SMALL_BYTES:
        return _whole(seen, urls)
    return await asyncio.to_thread(_whole, seen, urls)


def _whole(seen: list[Event], urls: list[str] | None) -> Response:
    result = cast(Result, seen[-1])
    data = [_picture(image, seen, urls[index] if urls else None) for index, image in enumerate(result.images)]
    return whole({"created": int(time.time()), "data": data} | _format_fields(result.images[0]) | _summary(result))


async def _chunks(events: Events, kind: str) -> AsyncIterator[Chunk]:
    seen: list[Event] = []
    partials: dict[int, int] = {}  # by image
    async for _, event in events:
        now = {"created_at": int(time.time()), "quality": "auto"}  # only streamed events need these
        match event:
            case Preview(image, index):
                partials[index] = partials.get(index, -1) + 1
                own = {"b64_json": encoded(image), "index": index, "partial_image_index": partials[index]}
                yield {"type": f"{kind}.partial_image"} | own | now | _format_fields(image)
            case Result():
                for index, image in enumerate(event.images):
                    own = _picture(image, seen) | {"index": index}
                    yield {"type": f"{kind}.completed"} | own | now | _format_fields(image) | _summary(event)
            case _:
                if event:
                    seen.append(event)
                yield None


def encoded(image: Image) -> str:
    return base64.b64encode(image.data).decode()


def _picture(image: Image, seen: list[Event], url: str | None = None) -> dict[str, Any]:
    caption = "".join(event.text for event in seen if isinstance(event, TextDelta) and event.part == "caption")
    return ({"url": url} if url else {"b64_json": encoded(image)}) | {"revised_prompt": caption or None}


def _format_fields(image: Image) -> dict[str, Any]:
    kind = image.mime_type.removeprefix("image/")
    size = f"{image.width}x{image.height}"
    return {"output_format": kind, "size": size, "background": "opaque"}


def _summary(result: Result) -> dict[str, Any]:
    own = result.usage
    usage = {
        "input_tokens": own.prompt_tokens,
        "input_tokens_details": {"image_tokens": own.image_tokens, "text_tokens": own.prompt_tokens - own.image_tokens},
        "output_tokens": own.completion_tokens,
        "total_tokens": own.prompt_tokens + own.completion_tokens,
    }
    return {"usage": usage, "seed": result.seed, "notices": result.notices}
