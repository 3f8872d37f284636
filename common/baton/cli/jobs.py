"""`baton jobs`."""

import dataclasses
import json
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from baton.cli import options, records, results
from baton.client.clients import DEFAULT_TARGET, Client
from baton.client.jobs import Job, JobState
from baton.telemetry.logs import printable

app = typer.Typer(help="Work that runs with no connection. `baton generate --detach` submits a job.")
_Id = Annotated[str, Argument(metavar="ID", help="The job's id.")]
_Target = Annotated[str, Option(envvar="BATON_TARGET", help="The gateway's HOST:PORT.")]


def _command(name: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return lambda command: app.command(name)(options.with_flags(options.ACCESS_FLAGS)(command))


def _client(target: str, flags: dict[str, Any]) -> Client:
    return Client(**options.access(flags | {"target": target}))


def print_job(job: Job, as_json: bool) -> None:
    if as_json:
        return print(json.dumps(dataclasses.asdict(job)))
    created = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(job.created_at))
    about = job.error.message if job.error else job.prompt[:60]
    line = f"{job.id}  {job.state:9}  {job.progress.step:>3}/{job.progress.total:<3}  {created}  {job.model}  {about}"
    print(printable(" ".join(line.splitlines())))


@_command("list")
def list_jobs(
    state: Annotated[JobState | None, Option(help="Only the jobs in this state.")] = None,
    limit: Annotated[int, Option(min=1, help="The most jobs to show.")] = 100,
    target: _Target = DEFAULT_TARGET,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """List this key's jobs, the newest first."""
    with _client(target, flags) as client:
        jobs = list(islice(client.jobs(state=state), limit))
    if as_json:
        return print(json.dumps({"jobs": list(map(dataclasses.asdict, jobs))}))
    for job in jobs:
        print_job(job, as_json)


@_command("show")
def show(job_id: _Id, target: _Target = DEFAULT_TARGET, as_json: options.Json = False, **flags: Any) -> None:
    """Say how far a job is."""
    with _client(target, flags) as client:
        print_job(client.job(job_id), as_json)


@_command("wait")
def wait(
    job_id: _Id,
    output: Annotated[Path | None, Option("--output", "-o", help="Default: baton-SEED.png.")] = None,
    target: _Target = DEFAULT_TARGET,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Show a job's progress, and save its result as `baton generate` does."""
    if output:
        results.format_of(output)
    with _client(target, flags) as client:
        job = client.job(job_id)
        result = results.show(client.watch(job_id))
    results.save(
        result, {"prompt": job.prompt, "settings": records.settings_of(job.options), "served": {}}, output, as_json
    )


@_command("cancel")
def cancel(job_id: _Id, target: _Target = DEFAULT_TARGET, as_json: options.Json = False, **flags: Any) -> None:
    """Stop a job. One that has ended stays as it is."""
    with _client(target, flags) as client:
        print_job(client.cancel(job_id), as_json)


@_command("delete")
def delete(job_id: _Id, target: _Target = DEFAULT_TARGET, **flags: Any) -> None:
    """Stop a job, and delete it with its files."""
    with _client(target, flags) as client:
        client.delete(job_id)
