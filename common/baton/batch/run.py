"""Runs a file's jobs side by side. A line that fails costs only itself."""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, cast

from grpc import StatusCode

from baton import records
from baton.batch.folder import Folder, Job
from baton.batch.prompts import PromptFile
from baton.client import AsyncClient
from baton.errors import BatonError, invalid
from baton.events import Result
from baton.limits import MAX_IMAGES, check_limits
from baton.requests import Options, build_request, image_file

_TRIES = 10  # in a row, while no other line ends either
_LONGEST_PAUSE_S = 30
_FATAL = (StatusCode.UNAVAILABLE, StatusCode.UNAUTHENTICATED)  # every other line would fail too


class Batch:
    """`shared` are the options under each line's own. `loaded` names what a local stack serves."""

    def __init__(self, file: PromptFile, folder: Folder, shared: Options, loaded: dict[str, Any]) -> None:
        self._file, self._folder, self._shared, self._loaded = file, folder, shared, loaded
        self.counts = Counter[str]()  # of the lines that are "done", "failed", or were done "before"

    def plan(self, report: Callable[[int, BatonError | None], None]) -> list[Job]:
        """The jobs that are left. `report` hears of each line that is settled, here and in `run`."""
        self._report = report
        jobs, seen = [], Counter[str]()
        for number in self._file.lines:
            try:
                prompt, options = self._request(number)
                check_limits(build_request(prompt, options))
            except BatonError as error:
                self._settle(number, "failed", error)
                continue
            asked = json.dumps([prompt, self._settings(options)], sort_keys=True)
            seen[asked] += 1  # a line that is written twice is drawn twice
            job = Job(number, hashlib.sha256(f"{seen[asked]} {asked}".encode()).hexdigest()[:32])
            if self._folder.has(job):
                self._settle(number, "before")
            else:
                jobs.append(job)
        return jobs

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
            try:
                prompt, options = await asyncio.to_thread(self._request, job.line)  # again, or all images would be held
                result = await self._with_patience(client, prompt, options)
            except BatonError as error:
                if error.code in _FATAL or (error.field == "model" and "model" not in self._file.request(job.line)):
                    raise
                self._settle(job.line, "failed", error)
            else:
                await asyncio.to_thread(self._folder.add, job, prompt, self._settings(options), result)
                self._settle(job.line, "done")

    async def _with_patience(self, client: AsyncClient, prompt: str, options: Options) -> Result:
        """A server that is full says when to come back."""
        tries, done = 0, self.counts["done"]
        while True:
            try:
                return await client.generate(prompt, **options)
            except BatonError as error:
                tries, done = tries + 1 if done == self.counts["done"] else 1, self.counts["done"]
                if error.retry_after is None or tries == _TRIES:
                    raise
                await asyncio.sleep(min(error.retry_after * 1.5 ** (tries - 1), _LONGEST_PAUSE_S))

    def _request(self, number: int) -> tuple[str, Options]:
        own = self._file.request(number)
        turns = own["messages"] if isinstance(own.get("messages"), list) else []
        holders = [holder for holder in (own, *turns) if isinstance(holder, dict) and holder.get("images")]
        if (count := sum(len(holder["images"]) for holder in holders)) > MAX_IMAGES:
            raise invalid("images", f"there are {count}; the limit is {MAX_IMAGES}")
        for holder in holders:
            holder["images"] = list(map(image_file, holder["images"]))
        shared = dict(self._shared)
        if own.get("cache_backend", shared.get("cache_backend")) != shared.get("cache_backend"):
            shared.pop("cache_config", None)  # it was for the other backend
        return own.pop("prompt", ""), cast(Options, shared | own)

    def _settings(self, options: Options) -> dict[str, Any]:
        return records.settings_of(self._loaded | options)

    def _settle(self, number: int, outcome: str, error: BatonError | None = None) -> None:
        self.counts[outcome] += 1
        self._report(number, error)
