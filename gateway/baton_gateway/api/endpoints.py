"""The one request path behind gRPC and HTTP: who is calling, whether there is room, and for which model."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import grpc
import structlog

from baton.config.request_checks import check_limits
from baton.config.settings import GatewaySettings
from baton.errors import BatonError, invalid, unavailable
from baton.fairness.places import Places
from baton.fairness.share import Share
from baton.rpc.credentials import Headers
from baton.rpc.server import Caller, Link, Server
from baton.telemetry import metrics, tracing
from baton.v1 import gateway_pb2 as pb
from baton_gateway.accounts.usage import Recorder, UsageRecord
from baton_gateway.api.call import Call, JobRun
from baton_gateway.api.embed import embed
from baton_gateway.api.generate import generate, plan_only
from baton_gateway.api.keys import Keys, Tenant
from baton_gateway.api.prepared import SharedPlan
from baton_gateway.planning.request import TemplateOptions
from baton_gateway.planning.served_model import ServedModel
from baton_gateway.routing.catalogue import Catalogue, Entry
from baton_gateway.routing.failover import Failover, Message

log = structlog.get_logger()


@dataclass
class Accepted:
    """A request that may become a job."""

    model: str
    is_charged: bool = False
    plan: dict[str, float] = field(default_factory=dict)  # a video's width, height, frames and fps
    is_kept: bool = False  # the caller sets it once the job is stored


class Endpoints:
    def __init__(
        self, settings: GatewaySettings, catalogue: Catalogue, keys: Keys, server: Server, recorder: Recorder
    ) -> None:
        self._settings, self._catalogue, self._keys, self._server = settings, catalogue, keys, server
        self._recorder = recorder
        self._failover = Failover(settings)
        self._places = Places()
        self._timeouts: set[asyncio.Timeout] = set()  # of the requests in flight

    async def generate(
        self,
        message: pb.GenerateRequest,
        link: Link,
        template: TemplateOptions,
        shared: SharedPlan | None = None,
        job: JobRun | None = None,
    ) -> None:
        arrived = time.perf_counter()
        if not job:
            self._shed_burst(message, link)
        async with self._serving("Generate", message, link, template, job) as call:
            await generate(call, message, arrived, shared)

    async def embed(self, message: pb.EmbedRequest, link: Link) -> pb.EmbedResponse:
        self._shed_burst(message, link)
        async with self._serving("Embed", message, link, TemplateOptions()) as call:
            return await embed(call, message)

    @asynccontextmanager
    async def accepting(
        self, message: pb.GenerateRequest, link: Link, template: TemplateOptions
    ) -> AsyncIterator[Accepted]:
        """Checks a job's request and charges its key. If the workers are away, both happen when the job runs."""
        tenant = self.tenant(link.invocation_metadata())
        edition = self._entry(tenant, message.model).current
        tenant.check_message(message)
        check_limits(message)
        await tenant.meters.count_request()
        call = self._call(edition.model, tenant, Caller("", {}, link), template, None)
        accepted = Accepted(edition.model.alias)
        try:
            if not edition.must_wait and all(pool.infos for pool in edition.pools):
                prepared = await plan_only(call, message)
                await call.charge.take(prepared.cost)
                accepted.is_charged, accepted.plan = True, prepared.video
            message.model = accepted.model  # the default may be another by the time that it runs
            yield accepted
        finally:
            if not accepted.is_kept:
                call.charge.correct({})

    @property
    def aliases(self) -> list[str]:
        return list(self._catalogue.entries)

    async def list_models(self, tenant: Tenant, load: str | None = None) -> pb.ListModelsResponse:
        async with nullcontext() if load is None else self._catalogue.using(self._entry(tenant, load)):
            editions = [entry.current for entry in self._catalogue.entries.values()]
            await asyncio.gather(*(fleet.refresh() for edition in editions for fleet in edition.model.fleets))
            entries = (entry for alias, entry in self._catalogue.entries.items() if tenant.may_use(alias))
            return pb.ListModelsResponse(models=[entry.current.describe() for entry in entries])

    def describe(self, tenant: Tenant, alias: str) -> pb.Model:
        return self._entry(tenant, alias).current.describe()

    def _entry(self, tenant: Tenant, name: str) -> Entry:
        """A key with a list of models has the first of those as its default, and is told of no others."""
        if tenant.models is None:
            return self._catalogue.find(name)
        allowed = [alias for alias in tenant.models if alias in self._catalogue.entries]
        entry = self._catalogue.named(name or next(iter(allowed), ""))
        if entry and entry.current.model.alias in allowed:
            return entry
        problem = f"model: this key may not use {name[:80]!r}; its models are {', '.join(allowed) or 'not served here'}"
        raise BatonError(grpc.StatusCode.PERMISSION_DENIED, problem, "model")

    @asynccontextmanager
    async def _serving(
        self, method: str, message: Message, link: Link, template: TemplateOptions, job: JobRun | None = None
    ) -> AsyncIterator[Call]:
        """Admits a request. Every refusal here comes before any work on the prompt."""
        async with self._server.request(method, link, message.request_id) as caller, self._until_stopped():
            tenant = self._keys.owner(job.key_name) if job else self.tenant(link.invocation_metadata())
            if tenant.name:
                structlog.contextvars.bind_contextvars(key_name=tenant.name)
            caller.labels = "", tenant.name
            entry = self._entry(tenant, message.model)
            caller.labels = entry.current.model.alias, tenant.name
            tracing.describe(model=entry.current.model.alias)
            share = tenant.job_share if job else tenant.share
            with nullcontext() if job else tenant.admit(message), self._take_places(share, entry):
                if not job:
                    await tenant.meters.count_request()
                    if self._must_queue(tenant, entry):
                        await tenant.burst.passed()
                await self._failover.quarantine.check(message)
                self._check_mesh(message)
                if self._settings.log_prompts:
                    log.info("prompt", **_texts(message))
                on_wait = partial(_say_loading, caller, entry) if method == "Generate" else None
                async with self._catalogue.using(entry, on_wait) as edition:
                    for fleet in edition.model.fleets:
                        if fleet.problem:
                            await fleet.refresh()
                    with self._accounting(call := self._call(edition.model, tenant, caller, template, job)):
                        yield call

    def _call(
        self, model: ServedModel, tenant: Tenant, caller: Caller, template: TemplateOptions, job: JobRun | None
    ) -> Call:
        usage, charge = UsageRecord(tenant.name, model.alias), tenant.meters.new_charge()
        return Call(model, tenant, caller, self._failover, template, self._settings, usage, charge, job)

    @contextmanager
    def _accounting(self, call: Call) -> Iterator[None]:
        """A job's record is written with its end, so that it has one however often it is tried."""
        usage, started = call.usage, time.perf_counter()
        try:
            yield
            usage.code = "OK"
        except BatonError as error:
            usage.code = error.code.name
            raise
        finally:
            usage.seconds = time.perf_counter() - started
            is_paid = call.job and call.job.is_charged
            call.charge.correct({"tokens": usage.completion_tokens} if is_paid else usage.amounts)
            if call.job:
                call.job.usage = usage
            else:
                self._recorder.add(usage)

    def _shed_burst(self, message: Message, link: Link) -> None:
        """During a burst, refuses a call that has no place before it gets an id, a span or a line in the log."""
        tenant = self.tenant(link.invocation_metadata())
        tenant.burst.note_arrival()
        entry = self._catalogue.named(message.model)
        if not entry or self._server.draining:
            return
        try:
            tenant.check_room()
            for places, capacity, when_full in self._limits(entry):
                places.check_room(tenant.share, capacity, when_full)
        except BatonError as refusal:
            tenant.burst.note_refusal()
            if not tenant.burst.is_on:
                return  # it is refused in the usual way
            tenant.burst.refused += 1
            metrics.REQUESTS.labels(refusal.code.name, entry.current.model.alias, tenant.name).inc()
            self._server.add_retry_hint(refusal)
            raise

    def _limits(self, entry: Entry) -> Iterator[tuple[Places, float, str]]:
        last, max_requests = entry.current.model.fleet.main_pool, self._settings.max_requests
        yield entry.places, last.capacity, f"every worker of stage {last.stage.id!r} is full"
        yield self._places, max_requests, f"the gateway is full, with {max_requests} requests"

    @contextmanager
    def _take_places(self, share: Share, entry: Entry) -> Iterator[None]:
        """Counts a request from before it is planned, so the excess of a burst costs no work."""
        with ExitStack() as stack:
            for places, capacity, when_full in self._limits(entry):
                stack.enter_context(places.take(share, capacity, when_full))
            yield

    def _must_queue(self, tenant: Tenant, entry: Entry) -> bool:
        """Whether the key's other requests fill the last stage's batches. Behind a proxy that is unknown."""
        batches = sum(info.max_batch for info in entry.current.model.fleet.main_pool.infos)
        return not self._settings.mesh and entry.places.held_by(tenant.share) > batches

    @asynccontextmanager
    async def _until_stopped(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as timeout:
                self._timeouts.add(timeout)
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise unavailable("the server is shutting down") from None
        finally:
            self._timeouts.discard(timeout)

    def stop(self) -> None:
        """Fails the requests that have outlasted a drain."""
        for timeout in self._timeouts:
            timeout.reschedule(0)

    @property
    def max_requests(self) -> int:
        return self._settings.max_requests

    def tenant(self, headers: Headers | None) -> Tenant:
        return self._keys.tenant(headers)

    def max_concurrency(self, tenant: Tenant, alias: str) -> int:
        """How many requests this caller can have in flight at an idle gateway."""
        limits = (tenant.max_requests, self._settings.max_requests, self.find(tenant, alias).min_capacity)
        return min(filter(None, limits))

    def find(self, tenant: Tenant, alias: str) -> ServedModel:
        return self._entry(tenant, alias).current.model

    def _check_mesh(self, message: Message) -> None:
        for given, _ in message.ListFields() if self._settings.mesh else ():
            if given.name in ("data_parallel_rank", "resumable", "resume"):
                raise invalid(given.name, "needs one certain replica, and here a proxy chooses them")


async def _say_loading(caller: Caller, entry: Entry) -> None:
    notice = f"The model {entry.current.model.alias} has to be loaded first, so this request waits."
    await caller.write(pb.GenerateResponse(notice=pb.Notice(message=notice)))


def _texts(message: Message) -> dict[str, object]:
    if isinstance(message, pb.EmbedRequest):
        return {"inputs": [entry.text for entry in message.inputs]}
    texts = {name: getattr(message, name) for name in ("prompt", "system", "negative_prompt")}
    texts["messages"] = [{"role": turn.role, "content": turn.content} for turn in message.messages]
    return {name: text for name, text in texts.items() if text}
