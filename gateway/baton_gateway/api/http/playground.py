"""The page at /, and its two private routes, which carry gateway.proto's messages as JSON."""

import asyncio
import base64
import hashlib
import re
from importlib import resources

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse
from google.protobuf.json_format import MessageToDict, ParseDict, ParseError

from baton.config.options import OPTIONS
from baton.config.step_caches import CONFIGS
from baton.v1 import gateway_pb2 as pb
from baton_gateway.api.http import bodies
from baton_gateway.api.http.exchange import Current, whole
from baton_gateway.planning.request import TemplateOptions

router = APIRouter()

_PAGE = resources.files(__package__).joinpath("playground.html").read_text("utf-8")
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


def _csp_hash_rule(tag: str) -> str:
    [inline] = re.findall(rf"<{tag}[^>]*>(.*?)</{tag}>", _PAGE, re.DOTALL)
    return f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"


_POLICY = "default-src 'none'; connect-src 'self'; img-src blob: data:; base-uri 'none'; form-action 'none'"
_POLICY += f"; frame-ancestors 'none'; {_csp_hash_rule('script')}; {_csp_hash_rule('style')}"
_HEADERS = {"content-security-policy": _POLICY, "cache-control": "no-cache"}


@router.api_route("/", methods=["GET", "HEAD"])
async def page() -> Response:
    return HTMLResponse(_PAGE, headers=_HEADERS)


@router.get("/playground/models")
async def models(exchange: Current) -> Response:
    models = MessageToDict(await exchange.endpoints.list_models(), preserving_proto_field_name=True)
    return whole(models | {"backends": ["none", *CONFIGS], "numbers": _NUMBERS} | exchange.request.app.state.access())


@router.post("/playground/generate")
async def generate(exchange: Current) -> Response:
    try:
        message = await asyncio.to_thread(ParseDict, await bodies.read_json(exchange.request), pb.GenerateRequest())
    except ParseError as error:
        raise bodies.bad_body(f"is no GenerateRequest: {error}") from None
    responses = exchange.responses([message], TemplateOptions())
    return await exchange.stream(MessageToDict(one, preserving_proto_field_name=True) async for _, one in responses)
