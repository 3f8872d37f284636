"""Runs a file's jobs concurrently. A line that fails does not stop the others."""

import asyncio
import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, cast

from grpc import StatusCode

from baton.cli import records
from baton.cli.batch.folder import Folder, Job
from baton.cli.batch.prompts import PromptFile
from baton.cli.batch.sources import Source
from baton.client.clients import AsyncClient
from baton.client.events import Result
from baton.client.requests import build_request
from baton.config.options import Options
from baton.config.request_checks import check_limits
from baton.config.step_caches import backend_name
from baton.errors import BatonError, invalid, unavailable

_TRIES = 10  # while the server is unavailable
_MAX_PAUSE_S = 30
Report = Callable[[int, BatonError | None], None]  # called with the number of each line that ends, and its error


class Batch:
    """One run over a file of prompts. `shared` are the command's options, which a line's own override.

    `source_of` gives a model by its alias, with "" for the default. `name_by` is the column that names the files.
    """

    def __init__(
        self,
        file: PromptFile,
        folder: Folder,
        shared: Options,
        source_of: Callable[[str], Source],
        report: Report,
        name_by: str | None = None,
    ) -> None:
        self._file = file
        self._folder = folder
        self._shared = shared
        self._source_of = source_of
        self._report = report
        self._name_by = name_by
        self._shared_settings = records.settings_of(shared)  # once, since it hashes images
        self.counts = Counter[str]()  # of the lines that are "done", "skipped" as done before, or "failed"

    def plan(self) -> list[Job]:
        """Checks every line, and returns the jobs that are not done yet."""
        jobs, seen = [], Counter[str]()
        for number in self._file.lines:
            try:
                job, plain_key = self._job(number, seen)
            except BatonError as error:
                self._finish(number, "failed", error)
                continue
            if done := next(filter(self._folder.has, (job.key, plain_key)), None):
                self._folder.relabel(done, job)
                self._finish(number, "skipped")
            else:
                jobs.append(job)
        return jobs

    def _job(self, number: int, seen: Counter[str]) -> tuple[Job, str]:
        """Returns a line's job, and the key that it has in a record from before records named their weights."""
        prompt, options, settings = self._request(number)
        request = build_request(prompt, options)
        check_limits(request)
        source = self._source_of(request.model)
        if not source.name:
            raise unavailable("model: its workers are not ready")
        labels = self._file.labels(number)
        name = _name_in(labels, self._name_by)
        asked = json.dumps([source.name, prompt, settings], sort_keys=True) + name
        seen[asked] += 1  # a line that is written twice is drawn twice
        key = plain_key = _hash(f"{seen[asked]} {asked}")
        if weights := source.weights([adapter.name for adapter in request.adapters], sorted(request.control)):
            key = _hash(plain_key + json.dumps(weights, sort_keys=True))
        return Job(number, key, name, labels, source.served | weights), plain_key

    async def run(self, jobs: list[Job], access: dict[str, Any], concurrency: int) -> None:
        async with AsyncClient(**access) as client:
            waiting = iter(jobs)
            callers = [asyncio.create_task(self._call(client, waiting)) for _ in jobs[:concurrency]]
            try:
                await asyncio.gather(*callers)
            finally:
                for caller in callers:
                    caller.cancel()

    async def _call(self, client: AsyncClient, waiting: Iterator[Job]) -> None:
        for job in waiting:
            try:  # the line is read again, so that only the running jobs' images are in memory
                prompt, options, settings = await asyncio.to_thread(self._request, job.line)
                result = await _generate_with_retries(client, prompt, options)
            except BatonError as error:
                if self._would_fail_all(error, job.line):
                    raise
                self._finish(job.line, "failed", error)
            else:
                await asyncio.to_thread(self._folder.add, job, prompt, settings, result)
                self._finish(job.line, "done")

    def _would_fail_all(self, error: BatonError, number: int) -> bool:
        if error.code == StatusCode.UNAUTHENTICATED:
            return True
        own = self._file.options(number).keys() - {"prompt", "seed"}
        if error.code == StatusCode.UNAVAILABLE or error.field == "model":
            return not own & {"model", "data_parallel_rank"}
        blames_a_flag = re.split(r"[.\[]", error.field or "")[0] in self._shared
        return blames_a_flag and not own and not self.counts["done"]

    def _request(self, number: int) -> tuple[str, Options, dict[str, Any]]:
        """Returns a line's prompt, its options, and those options in the form that results.jsonl stores."""
        own = self._file.request(number)
        prompt = own.pop("prompt", "")
        shared = dict(self._shared)
        backend = self._shared.get("cache_backend")
        if backend_name(str(own.get("cache_backend", backend or ""))) != backend_name(backend):
            shared.pop("cache_config", None)  # it was for the other backend
        if isinstance(own.get("options"), dict):
            own["options"] = {**(self._shared.get("options") or {}), **own["options"]}
        settings = {name: value for name, value in self._shared_settings.items() if name in shared}
        return prompt, cast(Options, shared | own), settings | records.settings_of(own)

    def _finish(self, number: int, outcome: str, error: BatonError | None = None) -> None:
        self.counts[outcome] += 1
        self._report(number, error)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def _name_in(labels: dict[str, Any], column: str | None) -> str:
    """Returns the value that names a line's files: that of the column, or else its id."""
    if column is None:
        return str(labels.get("id", ""))
    metadata = labels.get("metadata")
    values = {"id": labels.get("id")} | (metadata if isinstance(metadata, dict) else {})
    present = {name.casefold(): value for name, value in values.items() if value not in (None, "")}
    if column.casefold() not in present:
        raise invalid("--name-by", f"the line has no {column}; it has {', '.join(present)[:200] or 'only options'}")
    return str(present[column.casefold()])


async def _generate_with_retries(client: AsyncClient, prompt: str, options: Options) -> Result:
    """Retries with back-off: without limit while the server is full, and `_TRIES` times while it is unavailable."""
    pause, outages = 0.0, 0
    while True:
        try:
            return await client.generate(prompt, **options)
        except BatonError as error:
            if error.code == StatusCode.UNAVAILABLE:
                outages += 1
            if outages == _TRIES or not (error.retry_after or error.code == StatusCode.UNAVAILABLE):
                raise
            pause = min(max(1.5 * pause, error.retry_after or 0.5), _MAX_PAUSE_S)
        await asyncio.sleep(pause)
