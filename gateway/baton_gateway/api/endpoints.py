"""The one request path behind gRPC and HTTP: who is calling, whether there is room, and for which model."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext
from functools import partial

import structlog

from baton.config.settings import GatewaySettings
from baton.errors import BatonError, invalid, unavailable
from baton.fairness.places import Places
from baton.rpc.credentials import Headers
from baton.rpc.server import Caller, Link, Server
from baton.telemetry import metrics, tracing
from baton.v1 import gateway_pb2 as pb
from baton_gateway.api.call import Call
from baton_gateway.api.embed import embed
from baton_gateway.api.generate import generate
from baton_gateway.api.keys import Keys, Tenant
from baton_gateway.api.prepared import SharedPlan
from baton_gateway.planning.request import TemplateOptions
from baton_gateway.planning.served_model import ServedModel
from baton_gateway.routing.catalogue import Catalogue, Entry
from baton_gateway.routing.failover import Failover, Message

log = structlog.get_logger()


class Endpoints:
    def __init__(self, settings: GatewaySettings, catalogue: Catalogue, keys: Keys, server: Server) -> None:
        self._settings, self._catalogue, self._keys, self._server = settings, catalogue, keys, server
        self._failover = Failover(settings)
        self._places = Places()
        self._timeouts: set[asyncio.Timeout] = set()  # of the requests in flight

    async def generate(
        self, message: pb.GenerateRequest, link: Link, template: TemplateOptions, shared: SharedPlan | None = None
    ) -> None:
        arrived = time.perf_counter()
        self._shed_burst(message, link)
        async with self._serving("Generate", message, link, template) as call:
            await generate(call, message, arrived, shared)

    async def embed(self, message: pb.EmbedRequest, link: Link) -> pb.EmbedResponse:
        self._shed_burst(message, link)
        async with self._serving("Embed", message, link, TemplateOptions()) as call:
            return await embed(call, message)

    async def list_models(self, load: str | None = None) -> pb.ListModelsResponse:
        async with nullcontext() if load is None else self._catalogue.using(self._catalogue.find(load)):
            editions = [entry.current for entry in self._catalogue.entries.values()]
            await asyncio.gather(*(fleet.refresh() for edition in editions for fleet in edition.model.fleets))
            return pb.ListModelsResponse(
                models=[entry.current.describe() for entry in self._catalogue.entries.values()]
            )

    def describe(self, alias: str) -> pb.Model:
        return self._catalogue.find(alias).current.describe()

    @asynccontextmanager
    async def _serving(
        self, method: str, message: Message, link: Link, template: TemplateOptions
    ) -> AsyncIterator[Call]:
        """Admits a request. Every refusal here comes before any work on the prompt."""
        async with self._server.request(method, link, message.request_id) as caller, self._until_stopped():
            tenant = self.tenant(link.invocation_metadata())
            if tenant.name:
                structlog.contextvars.bind_contextvars(key_name=tenant.name)
            entry = self._catalogue.find(message.model)
            tracing.describe(model=entry.current.model.alias)
            with tenant.admit(message), self._take_places(tenant, entry):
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
                    yield Call(edition.model, tenant, caller, self._failover, template)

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
            metrics.REQUESTS.labels(refusal.code.name).inc()
            self._server.add_retry_hint(refusal)
            raise

    def _limits(self, entry: Entry) -> Iterator[tuple[Places, float, str]]:
        last, max_requests = entry.current.model.fleet.main_pool, self._settings.max_requests
        yield entry.places, last.capacity, f"every worker of stage {last.stage.id!r} is full"
        yield self._places, max_requests, f"the gateway is full, with {max_requests} requests"

    @contextmanager
    def _take_places(self, tenant: Tenant, entry: Entry) -> Iterator[None]:
        """Counts a request from before it is planned, so the excess of a burst costs no work."""
        with ExitStack() as stack:
            for places, capacity, when_full in self._limits(entry):
                stack.enter_context(places.take(tenant.share, capacity, when_full))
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

    def max_concurrency(self, alias: str, headers: Headers) -> int:
        """How many requests this caller can have in flight at an idle gateway."""
        limits = (self.tenant(headers).max_requests, self._settings.max_requests, self.find(alias).min_capacity)
        return min(filter(None, limits))

    def find(self, alias: str) -> ServedModel:
        return self._catalogue.find(alias).current.model

    def _check_mesh(self, message: Message) -> None:
        for field, _ in message.ListFields() if self._settings.mesh else ():
            if field.name in ("data_parallel_rank", "resumable", "resume"):
                raise invalid(field.name, "needs one certain replica, and here a proxy chooses them")


async def _say_loading(caller: Caller, entry: Entry) -> None:
    notice = f"The model {entry.current.model.alias} has to be loaded first, so this request waits."
    await caller.write(pb.GenerateResponse(notice=pb.Notice(message=notice)))


def _texts(message: Message) -> dict[str, object]:
    if isinstance(message, pb.EmbedRequest):
        return {"inputs": [entry.text for entry in message.inputs]}
    texts = {name: getattr(message, name) for name in ("prompt", "system", "negative_prompt")}
    texts["messages"] = [{"role": turn.role, "content": turn.content} for turn in message.messages]
    return {name: text for name, text in texts.items() if text}
