"""A job, as the Python client returns it."""

from dataclasses import dataclass, field
from typing import Any, Literal, cast, get_args

from google.protobuf.json_format import MessageToDict

from baton.client.events import Progress
from baton.config.limits import MODES
from baton.errors import invalid
from baton.v1 import gateway_pb2 as pb

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
STATES: dict[str, Any] = {name: pb.JobState.Value(f"JOB_STATE_{name.upper()}") for name in get_args(JobState)}
_PAGE = 100


@dataclass(frozen=True)
class JobError:
    code: str  # the name of gRPC's status code
    message: str
    field: str


@dataclass(frozen=True)
class Job:
    """Times are seconds since 1970, and None until they are known."""

    id: str
    model: str
    state: JobState
    progress: Progress
    error: JobError | None
    prompt: str
    options: dict[str, Any] = field(hash=False)  # with the seed that it runs with, and a hash for each picture
    created_at: float
    started_at: float | None
    ended_at: float | None
    expires_at: float | None


def read_job(job: pb.Job) -> Job:
    state = next((name for name, number in STATES.items() if number == job.state), "unknown")  # a later server's
    error = JobError(job.error.code, job.error.message, job.error.field) if job.HasField("error") else None
    times = (time or None for time in (job.started_at, job.ended_at, job.expires_at))
    progress, options = Progress(job.progress.step, job.progress.total), options_of(job.request)
    return Job(
        job.id, job.model, cast(JobState, state), progress, error, job.request.prompt, options, job.created_at, *times
    )


def options_of(message: pb.GenerateRequest) -> dict[str, Any]:
    """Returns a message's options as the client takes them. A picture with no data is its `uuid`."""
    options = MessageToDict(message, preserving_proto_field_name=True)
    options.pop("prompt", None)
    if message.HasField("seed"):
        options["seed"] = message.seed  # protobuf's JSON has it as a string
    if message.mode:
        options["mode"] = next((name for name, number in MODES.items() if number == message.mode), "unknown")
    if message.images:
        options["images"] = [image.data or image.uuid for image in message.images]
    if message.HasField("mask"):
        options["mask"] = message.mask.data or message.mask.uuid
    if message.control:
        options["control"] = {name: image.data or image.uuid for name, image in message.control.items()}
    return options


def first_page(state: JobState | None) -> pb.ListJobsRequest:
    if state is not None and state not in STATES:
        raise invalid("state", f"must be one of {', '.join(STATES)}")
    return pb.ListJobsRequest(limit=_PAGE, state=STATES[state] if state else None)
