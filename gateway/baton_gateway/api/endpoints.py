"""The one request path behind gRPC and HTTP: who is calling, whether there is room, and for which model."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
import structlog

from baton.config.settings import GatewaySettings
from baton.errors import BatonError, invalid, overloaded, unavailable
from baton.rpc.credentials import Headers
from baton.rpc.server import Link, Server
from baton.telemetry import tracing
from baton.v1 import gateway_pb2 as pb
from baton_gateway.api.call import Call
from baton_gateway.api.embed import embed
from baton_gateway.api.generate import generate
from baton_gateway.api.keys import Keys
from baton_gateway.api.prepared import SharedPlan
from baton_gateway.planning.request import TemplateOptions
from baton_gateway.planning.served_model import ServedModel
from baton_gateway.routing.failover import Failover, Message

log = structlog.get_logger()


class Endpoints:
    def __init__(self, settings: GatewaySettings, models: dict[str, ServedModel], keys: Keys, server: Server) -> None:
        self._settings, self._models, self._keys, self._server = settings, models, keys, server
        self._failover = Failover(settings)
        # Clients of other servers name a model as it was loaded. Of several aliases for it, the first wins.
        self._by_source = {entry.model: models[alias] for alias, entry in reversed(settings.models.items())}
        self._timeouts: set[asyncio.Timeout] = set()  # of the requests in flight

    async def generate(
        self, message: pb.GenerateRequest, link: Link, template: TemplateOptions, shared: SharedPlan | None = None
    ) -> None:
        arrived = time.perf_counter()
        async with self._serving("Generate", message, link, template) as call:
            await generate(call, message, arrived, shared)

    async def embed(self, message: pb.EmbedRequest, link: Link) -> pb.EmbedResponse:
        async with self._serving("Embed", message, link, TemplateOptions()) as call:
            return await embed(call, message)

    async def list_models(self) -> pb.ListModelsResponse:
        await asyncio.gather(*(fleet.refresh() for model in self._models.values() for fleet in model.fleets))
        return pb.ListModelsResponse(models=[model.describe() for model in self._models.values()])

    @asynccontextmanager
    async def _serving(
        self, method: str, message: Message, link: Link, template: TemplateOptions
    ) -> AsyncIterator[Call]:
        """Admits a request. Every refusal here comes before any work on the prompt."""
        async with self._server.request(method, link, message.request_id) as caller, self._until_stopped():
            tenant = self._keys.tenant(link.invocation_metadata())
            if tenant.name:
                structlog.contextvars.bind_contextvars(key_name=tenant.name)
            model = self.find(message.model)
            tracing.describe(model=model.alias)
            with tenant.admit(message), model.fleet.admit():
                if self._server.in_flight > self._settings.max_requests:
                    raise overloaded(f"the gateway is full, with {self._settings.max_requests} requests")
                await self._failover.check_quarantine(message)
                self._check_mesh(message)
                if self._settings.log_prompts:
                    log.info("prompt", **_texts(message))
                for fleet in model.fleets:
                    if fleet.problem:
                        await fleet.refresh()
                yield Call(model, tenant, caller, self._failover, template)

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

    def max_concurrency(self, alias: str, headers: Headers) -> int:
        """How many requests this caller can have in flight at an idle gateway."""
        limits = (self._keys.tenant(headers).max_requests, self._settings.max_requests, self.find(alias).min_capacity)
        return min(filter(None, limits))

    def find(self, alias: str) -> ServedModel:
        model = self._models.get(alias or next(iter(self._models))) or self._by_source.get(alias)
        if model is None:
            message = f"model: unknown model {alias[:80]!r}; this gateway serves {', '.join(self._models)}"
            raise BatonError(grpc.StatusCode.NOT_FOUND, message, "model")
        return model

    def _check_mesh(self, message: Message) -> None:
        for field, _ in message.ListFields() if self._settings.mesh else ():
            if field.name in ("data_parallel_rank", "resumable", "resume"):
                raise invalid(field.name, "needs one certain replica, and here a proxy chooses them")


def _texts(message: Message) -> dict[str, object]:
    if isinstance(message, pb.EmbedRequest):
        return {"inputs": [entry.text for entry in message.inputs]}
    texts = {name: getattr(message, name) for name in ("prompt", "system", "negative_prompt")}
    texts["messages"] = [{"role": turn.role, "content": turn.content} for turn in message.messages]
    return {name: text for name, text in texts.items() if text}
