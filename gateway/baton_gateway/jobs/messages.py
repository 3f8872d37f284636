"""A job's row as messages."""

import hashlib

import grpc

from baton.client.jobs import STATES
from baton.errors import BatonError
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import JobEvents
from baton_gateway.jobs import rows

_SUMMARY_CHARACTERS = 8192  # of a text, so that a page of jobs fits in a message


def summary_of(message: pb.GenerateRequest) -> bytes:
    """The request as `Job.request` has it."""
    left_out = ("messages", "prompt_token_ids", "prompt_embeds", "additional_information")
    summary = pb.GenerateRequest(**{f.name: value for f, value in message.ListFields() if f.name not in left_out})
    for image in (*summary.images, *summary.control.values(), *[summary.mask] * summary.HasField("mask")):
        image.uuid = f"sha256:{hashlib.sha256(image.data).hexdigest()}"
        image.ClearField("data")
    for field, value in summary.ListFields():
        if isinstance(value, str):
            setattr(summary, field.name, value[:_SUMMARY_CHARACTERS])
    return summary.SerializeToString()


def without_prompt(summary: bytes) -> bytes:
    message = pb.GenerateRequest.FromString(summary)
    for name in ("prompt", "system", "negative_prompt", "options"):
        message.ClearField(name)
    return message.SerializeToString()


def events_of(row: rows.Row) -> list[pb.GenerateResponse]:
    """Those of a job that has succeeded. Each image is one chunk, without its data."""
    return list(JobEvents.FromString(row.events or b"").events)


def files_of(row: rows.Row) -> list[tuple[str, pb.ImageChunk]]:
    images = [event.image for event in events_of(row) if event.HasField("image")]
    return [(file_name(row, number, image), image) for number, image in enumerate(images)]


def file_name(row: rows.Row, number: int, image: pb.ImageChunk) -> str:
    return f"{rows.folder_of(row)}/{row.attempt}-{number}.{image.mime_type.partition('/')[2]}"


def error_of(row: rows.Row) -> BatonError | None:
    if row.state == rows.CANCELLED:
        return BatonError(grpc.StatusCode.ABORTED, f"job {row.id} was cancelled")
    return row.error and BatonError(grpc.StatusCode[row.error["code"]], row.error["message"], row.error["field"])


def as_message(row: rows.Row) -> pb.Job:
    times = {name: getattr(row, name) for name in ("created_at", "started_at", "ended_at", "expires_at")}
    job = pb.Job(id=row.id, model=row.model, state=STATES[row.state], error=row.error, **times)
    job.progress.step, job.progress.total = row.step, row.total
    job.request.ParseFromString(row.summary)
    return job
