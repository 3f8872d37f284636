"""One attempt at a job: it runs the request until that has an outcome, stores the files, and ends the job."""

import asyncio
import random
from contextlib import suppress
from typing import Any

import grpc
import structlog

from baton.config.settings import GatewaySettings
from baton.errors import OUT_OF_MEMORY, BatonError
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import JobEvents
from baton_gateway.accounts.usage import UsageRecord
from baton_gateway.api.call import JobRun
from baton_gateway.api.endpoints import Endpoints
from baton_gateway.database import Database
from baton_gateway.jobs import rows
from baton_gateway.jobs.messages import file_name, without_prompt
from baton_gateway.jobs.outputs import Outputs, OutputsAway
from baton_gateway.jobs.saved_journals import JournalFiles
from baton_gateway.planning.request import TemplateOptions

log = structlog.get_logger()

_PAUSE_S = 1
_BROKEN_MODEL_S = 10  # longer, since each try may load the model again
_SAVE_S = 0.5  # between two files of a journal
_MEMORY_TRIES = 3
_MAX_ATTEMPTS = 20  # a job that so many gateways have died with is taken for the cause


class Attempt:
    """It is also the `Link` that the request's events are written to."""

    def __init__(self, row: rows.Row, settings: GatewaySettings, database: Database, outputs: Outputs) -> None:
        self.row = row
        self.progress = pb.Progress()
        self.is_ending = False
        self._settings, self._database, self._outputs = settings, database, outputs
        self._journal = JournalFiles(outputs, row)
        self._events = JobEvents()
        self._files: list[list[bytes]] = [[]]  # each one's pieces

    def invocation_metadata(self) -> Any:
        return [("x-request-id", self.row.id)]

    def time_remaining(self) -> None:
        """A job has no deadline."""

    async def write(self, response: pb.GenerateResponse) -> None:
        if response.HasField("progress"):
            self.progress = response.progress
            return
        if response.HasField("image"):
            self._files[-1].append(response.image.data)
            if not response.image.last:
                return
            self._files.append([])
            response.image.ClearField("data")
        self._events.events.append(response)

    async def run(self, endpoints: Endpoints) -> None:
        row, job = self.row, JobRun(self.row.key_name, self.row.is_charged, self._journal.journal)
        await self._journal.restore()
        saving = asyncio.create_task(self._keep_saving())
        try:
            error = await self._generate(endpoints, job)
        finally:
            saving.cancel()
            job.journal.close()
        self.is_ending = True
        values: dict[str, Any] = {"state": rows.FAILED if error else rows.SUCCEEDED}
        if error:
            values["error"] = {"code": error.code.name, "message": str(error), "field": error.field}
        else:
            self._events.events[-1].done.retries += row.attempt
            await self._store_files()
            values |= {
                "events": self._events.SerializeToString(),
                "step": self.progress.total,
                "total": self.progress.total,
            }
        if not self._settings.save_prompts:
            values["summary"] = without_prompt(row.summary)
        usage = job.usage or UsageRecord(row.key_name, row.model, code=error.code.name if error else "OK")
        if await self._database.persist(rows.end, row, row.attempt, self._settings.job_seconds, values, usage):
            usage.count_in_metrics()
            log.info("job ended", job=row.id, state=values["state"])
            await self._journal.delete()
            return
        for name in self._file_names():  # it was cancelled, or another gateway took this one for dead
            with suppress(BatonError):
                await self._outputs.delete(name)

    async def _generate(self, endpoints: Endpoints, job: JobRun) -> BatonError | None:
        """Waits out all that may pass, such as workers that are away or full. Returns the error that has ended it."""
        if self.row.attempt >= _MAX_ATTEMPTS:
            problem = f"{_MAX_ATTEMPTS} gateways were lost during this job, so it is not tried again"
            return BatonError(grpc.StatusCode.ABORTED, problem)
        message, template = pb.GenerateRequest.FromString(self.row.request), TemplateOptions(**self.row.template)
        memory_tries = _MEMORY_TRIES
        while True:
            self._events, self._files = JobEvents(), [[]]
            try:
                await endpoints.generate(message, self, template, job=job)
                return None
            except BatonError as error:
                memory_tries -= str(error) == OUT_OF_MEMORY
                is_full = error.code == grpc.StatusCode.RESOURCE_EXHAUSTED and not error.field and memory_tries > 0
                if error.code == grpc.StatusCode.UNAVAILABLE or is_full:
                    await asyncio.sleep(_PAUSE_S * (0.5 + random.random()))
                elif job.journal.is_restored:  # it may be for weights that have changed since
                    job.journal.clear()
                elif error.code == grpc.StatusCode.FAILED_PRECONDITION and not error.field:
                    log.warning("a job waits for its model to be mended", job=self.row.id, cause=str(error))
                    await asyncio.sleep(_BROKEN_MODEL_S)
                else:
                    return error

    async def _keep_saving(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_S)
            await self._journal.save()

    def _file_names(self) -> list[str]:
        images = [event.image for event in self._events.events if event.HasField("image")]
        return [file_name(self.row, number, image) for number, image in enumerate(images)]

    async def _store_files(self) -> None:
        """With a full disk, the job stays running and keeps its result until there is room."""
        for name, pieces in zip(self._file_names(), self._files, strict=False):
            while True:
                try:
                    await self._outputs.write(name, b"".join(pieces))
                    break
                except OutputsAway as away:
                    await asyncio.sleep(away.retry_after or _PAUSE_S)
