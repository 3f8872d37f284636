"""Stored files over HTTP: a job's own, and those behind a signed link."""

import re

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from baton_gateway.api.http.exchange import Current, Exchange
from baton_gateway.jobs.links import PATH

router = APIRouter()
_HEADERS = {"accept-ranges": "bytes", "x-content-type-options": "nosniff", "cache-control": "private"}


def url_of(request: Request, path: str) -> str:
    return (request.app.state.public_url or str(request.base_url).rstrip("/")) + path


async def send_file(exchange: Exchange, name: str) -> Response:
    """A video player asks for one range of bytes at a time. Any other kind of range gets the whole file."""
    outputs, kind = exchange.jobs.outputs, name.rpartition(".")[2]
    size = await outputs.size(name)
    start, end, status, headers = 0, size, 200, dict(_HEADERS)
    if wanted := re.fullmatch(r"bytes=([0-9]{1,18})-([0-9]{0,18})", exchange.request.headers.get("range", "")):
        start, end, status = int(wanted[1]), min(size, int(wanted[2] or size) + 1), 206
        if start >= end:
            return Response(status_code=416, headers={"content-range": f"bytes */{size}"})
        headers["content-range"] = f"bytes {start}-{end - 1}/{size}"
    headers["content-length"] = str(end - start)
    mime_type = "video/mp4" if kind == "mp4" else f"image/{kind}"
    return StreamingResponse(outputs.pieces(name, start, end), status, headers, mime_type)


@router.get(PATH + "{name:path}", include_in_schema=False)
async def linked(name: str, exchange: Current, expires: str = "", signature: str = "") -> Response:
    await exchange.jobs.links.check(name, expires, signature)
    return await send_file(exchange, name)
