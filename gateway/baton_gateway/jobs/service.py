"""What a caller can do with jobs, behind both gRPC and HTTP. Each key sees only its own."""

import asyncio
import copy
import hashlib
import re
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import grpc
import structlog

from baton.client.jobs import STATES
from baton.config.folders import data_folder
from baton.config.limits import MAX_NAME_BYTES
from baton.config.settings import GatewaySettings
from baton.errors import BatonError, check_range, invalid, unavailable
from baton.rpc.server import Link, Server
from baton.v1 import gateway_pb2 as pb
from baton_gateway.accounts.usage import UsageRecord
from baton_gateway.api.endpoints import Endpoints
from baton_gateway.api.keys import Tenant
from baton_gateway.database import Database
from baton_gateway.jobs import messages, rows
from baton_gateway.jobs.links import Links
from baton_gateway.jobs.outputs import Outputs
from baton_gateway.jobs.runner import Runner
from baton_gateway.planning.request import TemplateOptions, random_seed

log = structlog.get_logger()

_ID = re.compile(r"(job|video)_[0-9a-f]{32}")
_NOT_FOR_JOBS = ("previews", "outputs", "resumable", "resume", "request_id", "arrival_time", "data_parallel_rank")
_PAGE, _MAX_PAGE = 20, 100
_POLL_S = 0.25


def _outputs_of(settings: GatewaySettings, database: Database) -> str:
    if settings.outputs:
        return settings.outputs
    if database.url and database.url.drivername == "sqlite":
        return str(Path(database.url.database or "").with_name("outputs"))
    if database.url:
        log.warning("outputs is not set, so gateways on other machines cannot read this one's results")
    return str(data_folder() / "outputs")


class Jobs:
    def __init__(self, settings: GatewaySettings, database: Database, endpoints: Endpoints, server: Server) -> None:
        self.outputs = Outputs(_outputs_of(settings, database))
        self.links = Links(database, self.outputs, settings.link_seconds)
        self.runner = Runner(settings, database, self.outputs, endpoints)
        self.runner.on_end = self._wake_watchers
        self.database = database
        self._settings, self._endpoints, self._server = settings, endpoints, server
        self._watchers = defaultdict[str, set[asyncio.Event]](set)

    async def submit(
        self, asked: pb.SubmitJobRequest, link: Link, template: TemplateOptions, kind: str = "job"
    ) -> rows.Row:
        """`kind` starts the job's id."""
        tenant, queue = self._endpoints.tenant(link.invocation_metadata()), await self.runner.ready_queue()
        self._check(asked)
        job_id, digest = f"{kind}_{uuid.uuid4().hex}", ""
        if asked.idempotency_key:
            job_id = f"{kind}_{hashlib.sha256(tenant.salt(asked.idempotency_key).encode()).hexdigest()[:32]}"
            digest = hashlib.sha256(asked.SerializeToString(deterministic=True) + repr(template).encode()).hexdigest()
            if known := await self.database.run(rows.find, tenant.name, job_id):
                return _if_same(known, digest)

        message = copy.copy(asked.request)
        if not message.HasField("seed"):  # every attempt must draw the same
            message.seed = random_seed()
        async with self._endpoints.accepting(message, link, template) as accepted:
            values = {"id": job_id, "key_name": tenant.name, "model": accepted.model, "priority": message.priority}
            values |= {"digest": digest, "is_charged": accepted.is_charged, "plan": accepted.plan}
            values |= {"template": asdict(template), "webhook_url": asked.webhook_url}
            values |= {"summary": messages.summary_of(message), "request": message.SerializeToString()}
            row, accepted.is_kept = await self.database.run(rows.add, values, tenant.max_jobs, queue.enqueue)
        queue.wake(row.model)
        return _if_same(row, digest)

    async def get(self, tenant: Tenant, job_id: str, field: str = "id") -> rows.Row:
        self.database.check_exists("jobs")
        row = await self.database.run(rows.find, tenant.name, job_id) if _ID.fullmatch(job_id) else None
        if row is None:
            problem = f"{field}: this key has no job {job_id[:80]!r}; it may have expired"
            raise BatonError(grpc.StatusCode.NOT_FOUND, problem, field)
        return row

    async def page(
        self, tenant: Tenant, asked: pb.ListJobsRequest, oldest_first: bool = False, prefix: str = ""
    ) -> tuple[Sequence[rows.Row], bool]:
        """Returns the jobs, and whether more follow."""
        self.database.check_exists("jobs")
        check_range("limit", asked.limit, 0, _MAX_PAGE)
        state = next((name for name, number in STATES.items() if number == asked.state), "")
        if asked.state and not state:
            raise invalid("state", f"unknown state {asked.state}")
        after = (await self.get(tenant, asked.after, "after")).number if asked.after else None
        limit = asked.limit or _PAGE
        found = await self.database.run(rows.page, tenant.name, state, after, limit + 1, oldest_first, prefix)
        return found[:limit], len(found) > limit

    async def cancel(self, tenant: Tenant, job_id: str) -> rows.Row:
        """A job that has ended stays as it is."""
        row, values = await self.get(tenant, job_id), {"state": rows.CANCELLED}
        private = {} if self._settings.save_prompts else {"summary": messages.without_prompt(row.summary)}
        usage = UsageRecord(row.key_name, row.model, code="CANCELLED")
        await self.database.run(rows.end, row, None, self._settings.job_seconds, values | private, usage)
        self.runner.stop_attempts(lambda key: key[0] == job_id)
        self._wake_watchers(job_id)
        return await self.get(tenant, job_id)

    async def delete(self, tenant: Tenant, job_id: str) -> None:
        row = await self.cancel(tenant, job_id)
        await self.database.run(rows.delete, [row])
        with suppress(BatonError):  # the sweep gets them later
            await self.outputs.delete(rows.folder_of(row))

    async def follow(self, tenant: Tenant, job_id: str) -> AsyncIterator[tuple[rows.Row, pb.Progress]]:
        """Yields the job several times a second, up to its end."""
        self._watchers[job_id].add(ended := asyncio.Event())
        try:
            while True:
                ended.clear()
                row = await self.get(tenant, job_id)
                progress = pb.Progress(step=row.step, total=row.total)
                if (local := self.runner.attempts.get((job_id, row.attempt))) and local[0].progress.step > row.step:
                    progress = local[0].progress
                yield row, progress
                if row.state not in rows.UNFINISHED:
                    return
                if self._server.draining and not local:
                    raise unavailable("the server is shutting down; the job goes on")
                with suppress(TimeoutError):
                    await asyncio.wait_for(ended.wait(), _POLL_S)
        finally:
            self._watchers[job_id].discard(ended)
            if not self._watchers[job_id]:
                del self._watchers[job_id]

    async def watch(self, tenant: Tenant, job_id: str) -> AsyncGenerator[pb.GenerateResponse]:
        """Yields progress, and then the events that `Generate` would have ended with. An empty one is a keep-alive."""
        step = 0
        async for row, progress in self.follow(tenant, job_id):  # noqa: B007
            yield pb.GenerateResponse(progress=progress if progress.step > step else None)
            step = max(step, progress.step)
        if error := messages.error_of(row):
            raise error
        names = (name for name, _ in messages.files_of(row))
        for event in messages.events_of(row):
            if not event.HasField("image"):
                yield event
                continue
            left = await self.outputs.size(name := next(names))
            async for data in self.outputs.pieces(name, 0, left):
                left -= len(data)
                piece = pb.GenerateResponse(image=event.image)
                piece.image.data, piece.image.last = data, not left
                yield piece

    def _check(self, asked: pb.SubmitJobRequest) -> None:
        if len(asked.idempotency_key.encode()) > MAX_NAME_BYTES:
            raise invalid("idempotency_key", f"has more than the limit of {MAX_NAME_BYTES} bytes")
        self.runner.webhooks.check(asked.webhook_url)
        message = asked.request
        for field, value in message.ListFields():
            if field.name in _NOT_FOR_JOBS and (value or field.name != "previews"):
                raise invalid(field.name, "is for a request that keeps its connection, and not for a job")
        turns = (image for turn in message.messages for image in turn.images)
        pictures = (*message.images, *turns, *message.control.values(), message.mask)
        if any(image.uuid and not image.data for image in pictures):
            raise invalid("images", "a job needs each picture's data, since another gateway may run it")

    def _wake_watchers(self, job_id: str) -> None:
        for ended in self._watchers.get(job_id, ()):
            ended.set()


def _if_same(row: rows.Row, digest: str) -> rows.Row:
    if row.digest != digest:
        problem = f"idempotency_key: job {row.id} has this key, and another request"
        raise BatonError(grpc.StatusCode.ALREADY_EXISTS, problem, "idempotency_key")
    return row
