"""OpenAI's /v1/videos. Each video is a job."""

import asyncio
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Field

from baton.config.pipeline_tasks import makes_videos
from baton.errors import invalid
from baton.v1 import gateway_pb2 as pb
from baton_gateway.api.http import bodies, images, jobs
from baton_gateway.api.http.bodies import Body
from baton_gateway.api.http.exchange import Current, whole
from baton_gateway.api.http.options import PARAMS, Drawing
from baton_gateway.jobs import messages, rows

router = APIRouter(prefix="/v1/videos")
_STATUSES = {rows.QUEUED: "queued", rows.RUNNING: "in_progress", rows.SUCCEEDED: "completed"}


class _Video(Drawing):
    NEUTRAL: ClassVar = {"stream": [False, "false"]}
    TAKES_FORMS: ClassVar = True

    prompt: str = ""
    seconds: Annotated[float, Field(gt=0, le=2048)] | None = None
    input_reference: Annotated[bytes, BeforeValidator(images.upload_or_reference, bytes | images.Reference)] | None = (
        None
    )
    num_frames: int | None = None  # vLLM-Omni's
    fps: float | None = None
    output_format: str = ""
    webhook_url: str = ""

    @classmethod
    def from_form(cls, given: dict[str, Any]) -> dict[str, Any]:
        return images.Edit.from_form(given)

    def request_options(self) -> dict[str, Any]:
        if self.seconds and self.num_frames is not None:
            raise invalid("seconds", "cannot go with num_frames; give one of them")
        own = {"images": self.input_reference, "format": self.output_format, "frames": self.num_frames, "fps": self.fps}
        return super().request_options() | own


BODIES: dict[str, type[Body]] = {"/v1/videos": _Video}


@router.post("")
async def create(exchange: Current) -> Response:
    body = await bodies.read(exchange, _Video)
    exchange.params = PARAMS | {"images": "input_reference", "format": "output_format"}
    exchange.params["frames"] = "seconds" if body.seconds else "num_frames"
    model = exchange.find(body.model)
    if model.tasks and not makes_videos(model.tasks):  # a stock pipeline has no tasks until its workers answer
        raise invalid("model", f"model {model.alias!r} makes no videos; its tasks are {', '.join(model.tasks)}")
    message = await asyncio.to_thread(body.message, body.prompt)
    asked = pb.SubmitJobRequest(request=message, webhook_url=body.webhook_url)
    return whole(_describe(await jobs.submit(exchange, asked, replace(body.template, seconds=body.seconds), "video")))


@router.get("")
async def page(exchange: Current, limit: str = "0", after: str = "", order: str = "desc") -> Response:
    if order not in ("asc", "desc"):
        raise invalid("order", "must be asc or desc")
    asked = pb.ListJobsRequest(limit=jobs.whole_number("limit", limit), after=after)
    found, has_more = await exchange.jobs.page(exchange.tenant, asked, oldest_first=order == "asc", prefix="video")
    return jobs.as_page(list(map(_describe, found)), has_more)


@router.get("/{video_id}")
async def get(video_id: str, exchange: Current) -> Response:
    return whole(_describe(await exchange.jobs.get(exchange.tenant, video_id)))


@router.get("/{video_id}/content")
async def content(video_id: str, exchange: Current, variant: str = "video") -> Response:
    if variant != "video":
        raise invalid("variant", "is not supported; leave it out, or give video")
    return await jobs.content(video_id, exchange)


@router.delete("/{video_id}")
async def delete(video_id: str, exchange: Current) -> Response:
    await exchange.jobs.delete(exchange.tenant, video_id)
    return whole({"id": video_id, "object": "video.deleted", "deleted": True})


def _describe(row: rows.Row) -> dict[str, Any]:
    made = [
        {name: getattr(own, name) for name in ("width", "height", "frames", "fps")} for _, own in messages.files_of(row)
    ]
    plan, is_done = made[0] if made else row.plan, row.state == rows.SUCCEEDED
    return {
        "id": row.id,
        "object": "video",
        "model": row.model,
        "status": _STATUSES.get(row.state, "failed"),
        "progress": 100 if is_done else 99 * row.step // max(1, row.total),
        "prompt": pb.GenerateRequest.FromString(row.summary).prompt or None,
        "size": f"{plan['width']}x{plan['height']}" if plan else "",
        "seconds": f"{round((plan['frames'] - 1) / plan['fps'], 2):g}" if plan.get("fps") else "",
        "created_at": int(row.created_at),
        "completed_at": row.ended_at and int(row.ended_at),
        "expires_at": row.expires_at and int(row.expires_at),
        "remixed_from_video_id": None,
        "error": jobs.error_of(row),
    }
