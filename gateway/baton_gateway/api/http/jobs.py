"""/v1/jobs: a request with the body of /v1/images/edits, which runs with no connection."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from typing import Any, ClassVar

import grpc
from fastapi import APIRouter, Response
from google.protobuf.json_format import MessageToDict

from baton.client.jobs import STATES
from baton.errors import BatonError, invalid
from baton.v1 import gateway_pb2 as pb
from baton_gateway.api.http import bodies, errors, files, images
from baton_gateway.api.http.bodies import Body
from baton_gateway.api.http.exchange import Chunk, Current, Exchange, whole
from baton_gateway.jobs import messages, rows
from baton_gateway.planning.request import TemplateOptions

router = APIRouter(prefix="/v1/jobs")


class _Job(images.Edit):
    NEUTRAL: ClassVar = images.Edit.NEUTRAL | {"stream": [False, "false"], "response_format": ["url"]}
    NEEDS_IMAGE: ClassVar = False

    idempotency_key: str = ""
    webhook_url: str = ""
    num_frames: int | None = None
    fps: float | None = None

    def request_options(self) -> dict[str, Any]:
        return super().request_options() | {"frames": self.num_frames, "fps": self.fps}


BODIES: dict[str, type[Body]] = {"/v1/jobs": _Job}


async def submit(
    exchange: Exchange, asked: pb.SubmitJobRequest, template: TemplateOptions, kind: str = "job"
) -> rows.Row:
    asked.idempotency_key = asked.idempotency_key or exchange.request.headers.get("idempotency-key", "")
    return await exchange.jobs.submit(asked, exchange.link, template, kind)


@router.post("")
async def create(exchange: Current) -> Response:
    body = await bodies.read(exchange, _Job)
    exchange.params = images.PARAMS | {"images": "image", "frames": "num_frames"}
    message = await asyncio.to_thread(body.message, body.prompt)
    asked = pb.SubmitJobRequest(request=message, idempotency_key=body.idempotency_key, webhook_url=body.webhook_url)
    job = _describe(exchange, await submit(exchange, asked, body.template))
    return whole(job | {"notices": job.get("notices", []) + exchange.notices})


@router.get("")
async def page(exchange: Current, limit: str = "0", after: str = "", state: str = "") -> Response:
    if state and state not in STATES:
        raise invalid("state", f"must be one of {', '.join(STATES)}")
    asked = pb.ListJobsRequest(limit=whole_number("limit", limit), after=after, state=STATES.get(state))
    found, has_more = await exchange.jobs.page(exchange.tenant, asked)
    return as_page([_describe(exchange, row) for row in found], has_more)


@router.get("/{job_id}")
async def get(job_id: str, exchange: Current) -> Response:
    return whole(_describe(exchange, await exchange.jobs.get(exchange.tenant, job_id)))


@router.get("/{job_id}/events")
async def watch(job_id: str, exchange: Current) -> Response:
    async def changes() -> AsyncIterator[Chunk]:
        sent = None
        async for row, progress in exchange.jobs.follow(exchange.tenant, job_id):
            now = row.state, progress.step
            own = {"type": f"job.{row.state}", "progress": {"step": progress.step, "total": progress.total}}
            yield None if now == sent else _describe(exchange, row) | own
            sent = now

    return await exchange.stream(changes())


@router.get("/{job_id}/content")
async def content(job_id: str, exchange: Current, index: str = "0") -> Response:
    row, number = await exchange.jobs.get(exchange.tenant, job_id), whole_number("index", index)
    if error := messages.error_of(row):
        raise error
    if row.state != rows.SUCCEEDED:
        raise BatonError(
            grpc.StatusCode.FAILED_PRECONDITION, f"id: job {row.id} is {row.state}, and has no file yet", "id"
        )
    if number >= len(stored := messages.files_of(row)):
        raise invalid("index", f"job {row.id} has {len(stored)} files, counted from 0")
    return await files.send_file(exchange, stored[number][0])


@router.post("/{job_id}/cancel")
async def cancel(job_id: str, exchange: Current) -> Response:
    return whole(_describe(exchange, await exchange.jobs.cancel(exchange.tenant, job_id)))


@router.delete("/{job_id}")
async def delete(job_id: str, exchange: Current) -> Response:
    await exchange.jobs.delete(exchange.tenant, job_id)
    return whole({"id": job_id, "object": "job.deleted", "deleted": True})


def whole_number(field: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise invalid(field, f"must be a whole number, got {text[:40]!r}")
    return int(text)


def as_page(entries: Sequence[dict[str, Any]], has_more: bool) -> Response:
    ends = {"first_id": entries[0]["id"], "last_id": entries[-1]["id"]} if entries else {}
    return whole({"object": "list", "data": entries, "has_more": has_more, "first_id": None, "last_id": None} | ends)


def error_of(row: rows.Row) -> object:
    return errors.describe(error, images.PARAMS)["error"] if (error := messages.error_of(row)) else None


def _describe(exchange: Exchange, row: rows.Row) -> dict[str, Any]:
    request = pb.GenerateRequest.FromString(row.summary)
    job = {"id": row.id, "object": "job", "model": row.model, "state": row.state}
    job |= {"progress": {"step": row.step, "total": row.total}, "prompt": request.prompt, "seed": request.seed}
    job |= {name: getattr(row, name) for name in ("created_at", "started_at", "ended_at", "expires_at")}
    job["error"] = error_of(row) if row.state == rows.FAILED else None
    if row.state != rows.SUCCEEDED:
        return job
    events = messages.events_of(row)
    done = MessageToDict(events[-1].done, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)
    job |= {name: done.get(name, {}) for name in ("usage", "steps", "timings", "retries")}
    job["text"] = "".join(event.text.text for event in events if event.text.part != pb.TEXT_PART_THOUGHT)
    job["notices"] = [event.notice.message for event in events if event.HasField("notice")]
    job["data"] = [
        {"url": files.url_of(exchange.request, exchange.jobs.links.path_of(name))}
        | {field: getattr(image, field) for field in ("mime_type", "width", "height", "frames", "fps")}
        for name, image in messages.files_of(row)
    ]
    return job
