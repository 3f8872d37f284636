"""The page at /, its files, and its private routes, which carry gateway.proto's messages as JSON."""

import asyncio
import base64
import hashlib
import json
from collections.abc import AsyncIterator
from importlib import resources
from string import Template
from typing import Any

import grpc
from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse
from google.protobuf.json_format import MessageToDict, ParseDict, ParseError

from baton.cli import records
from baton.client.events import EventReader, Result
from baton.client.jobs import options_of
from baton.config.options import OPTIONS
from baton.config.step_caches import CONFIGS
from baton.errors import BatonError
from baton.v1 import gateway_pb2 as pb
from baton_gateway.api.http import bodies
from baton_gateway.api.http.exchange import Chunk, Current, Exchange, whole
from baton_gateway.jobs.messages import as_message
from baton_gateway.planning.request import TemplateOptions

router = APIRouter()

_FOLDER = resources.files(__package__)
_LISTED_JOBS = 50
_MEDIA_TYPES = {"js": "text/javascript", "css": "text/css"}
_FILES = {
    file.name: (file.read_bytes(), media_type)
    for file in _FOLDER.joinpath("static").iterdir()
    if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
}
# A browser sends no key for a script, and / needs none. So a file is /?file=NAME, and this map leads imports there.
_IMPORT_MAP = json.dumps({"imports": {f"./{name}": f"./?file={name}" for name in sorted(_FILES)}})
_PAGE = Template(_FOLDER.joinpath("playground.html").read_text("utf-8")).substitute(imports=_IMPORT_MAP)
_POLICY = [
    "default-src 'none'",
    f"script-src 'self' 'sha256-{base64.b64encode(hashlib.sha256(_IMPORT_MAP.encode()).digest()).decode()}'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src blob: data:",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
]
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
# The page makes a control for each.
_NUMBERS = [
    {
        "name": name,
        "label": row.label,
        "help": row.help,
        "range": row.range,
        "whole": row.scalar is int,
        "group": row.group,
    }
    for name, row in OPTIONS.items()
    if row.label
]


@router.api_route("/", methods=["GET", "HEAD"])
async def page(file: str | None = None) -> Response:
    if file is None:
        return HTMLResponse(_PAGE, headers=_HEADERS)
    if file not in _FILES:
        raise BatonError(grpc.StatusCode.NOT_FOUND, f"file: the playground has no {file[:80]!r}", "file")
    content, media_type = _FILES[file]
    return Response(content, headers=_HEADERS, media_type=media_type)


@router.get("/playground/models")
async def models(exchange: Current) -> Response:
    models = MessageToDict(await exchange.endpoints.list_models(exchange.tenant), preserving_proto_field_name=True)
    return whole(models | {"backends": ["none", *CONFIGS], "numbers": _NUMBERS} | exchange.request.app.state.access())


@router.post("/playground/generate")
async def generate(exchange: Current) -> Response:
    message = await _read_request(exchange)
    responses = (response async for _, response in exchange.responses([message], TemplateOptions()))
    return await exchange.stream(_chunks(responses, message))


@router.post("/playground/jobs")
async def submit(exchange: Current) -> Response:
    asked = pb.SubmitJobRequest(request=await _read_request(exchange))
    return whole({"id": (await exchange.jobs.submit(asked, exchange.link, TemplateOptions())).id})


@router.get("/playground/jobs")
async def jobs(exchange: Current) -> Response:
    found, _ = await exchange.jobs.page(exchange.tenant, pb.ListJobsRequest(limit=_LISTED_JOBS))
    return whole({"jobs": [MessageToDict(as_message(row), preserving_proto_field_name=True) for row in found]})


@router.get("/playground/jobs/{job_id}")
async def watch(job_id: str, exchange: Current) -> Response:
    message = as_message(await exchange.jobs.get(exchange.tenant, job_id)).request
    return await exchange.stream(_chunks(exchange.jobs.watch(exchange.tenant, job_id), message))


async def _read_request(exchange: Exchange) -> pb.GenerateRequest:
    try:
        return await asyncio.to_thread(ParseDict, await bodies.read_json(exchange.request), pb.GenerateRequest())
    except ParseError as error:
        raise bodies.bad_body(f"is no GenerateRequest: {error}") from None


async def _chunks(responses: AsyncIterator[pb.GenerateResponse], message: pb.GenerateRequest) -> AsyncIterator[Chunk]:
    """Passes the responses on. Each image comes whole, just before `done`, since its record needs the result."""
    reader = EventReader()
    async for response in responses:
        for event in reader.read(response):
            if isinstance(event, Result):
                for image in await asyncio.to_thread(_recorded_images, message, event):
                    yield {"image": image}
        yield None if response.HasField("image") else MessageToDict(response, preserving_proto_field_name=True)


def _recorded_images(message: pb.GenerateRequest, result: Result) -> list[dict[str, Any]]:
    """Returns the images' files as `baton generate --target` writes them."""
    options = options_of(message)
    options.pop("previews", None)  # the page's own choice, which changes no result
    asked = {"prompt": message.prompt, "settings": records.settings_of(options), "served": {}}
    return [
        {
            "data": base64.b64encode(records.with_metadata(image, asked, result, index)).decode(),
            "mime_type": image.mime_type,
            "width": image.width,
            "height": image.height,
            "frames": image.frames,
        }
        for index, image in enumerate(result.images)
    ]
