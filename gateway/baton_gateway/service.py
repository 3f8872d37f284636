"""The gateway process: its endpoints, who may call them, and its watch over the workers."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
import structlog

from baton import credentials, tracing
from baton.errors import BatonError, invalid, overloaded
from baton.limits import MAX_REQUEST_BYTES
from baton.process import Report
from baton.server import Context, Server
from baton.settings import GatewaySettings
from baton.v1 import gateway_pb2 as pb
from baton.v1.gateway_pb2_grpc import add_GatewayServicer_to_server
from baton_gateway.call import Call
from baton_gateway.embed import embed
from baton_gateway.failover import Failover, Message
from baton_gateway.generate import generate
from baton_gateway.keys import Keys
from baton_gateway.rewriting import check_writer
from baton_gateway.served_model import ServedModel

log = structlog.get_logger()

_TICK_S = 0.1


class Gateway:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._keys, self._failover = Keys(settings), Failover(settings)
        self._models = {alias: ServedModel(alias, settings, *entry.open()) for alias, entry in settings.models.items()}
        for writer in filter(None, (model.writer for model in self._models.values())):
            check_writer(writer)
        options = [("grpc.max_receive_message_length", MAX_REQUEST_BYTES)]
        if age := settings.max_connection_age:  # streams go on; the client's next call finds the newer gateways
            options.append(("grpc.max_connection_age_ms", int(age * 1000)))
        tls = credentials.serving(settings.tls_cert, settings.tls_key)
        self.server = Server("baton.v1.Gateway", settings, options, tls, self._keys.guard)
        add_GatewayServicer_to_server(self, self.server.grpc)

    async def serve(self, report: Report) -> None:
        fleets = [fleet for model in self._models.values() for fleet in model.fleets]
        following = [asyncio.create_task(pool.follow_dns()) for fleet in fleets for pool in fleet.pools]
        report(address=await self.server.start())
        reported, launched = False, set(self._settings.launched)
        while True:
            for task in filter(asyncio.Task.done, following):
                task.result()
            for fleet in fleets:
                fleet.tick()
            ready = [not any(fleet.problem for fleet in model.fleets) for model in self._models.values()]
            await self.server.set_ready(any(ready))
            if not reported and all(ready):
                reported = not any(r.problem and r.address in launched for fleet in fleets for r in fleet.replicas)
                if reported:
                    report(ready=True)
            await asyncio.sleep(_TICK_S)

    async def drain(self) -> None:
        await self.server.drain()

    async def Generate(self, message: pb.GenerateRequest, context: Context) -> None:
        arrived = time.perf_counter()
        async with self._serving("Generate", message, context) as call:
            await generate(call, message, arrived)

    async def Embed(self, message: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with self._serving("Embed", message, context) as call:
            return await embed(call, message)

    async def ListModels(self, message: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        await asyncio.gather(*(fleet.refresh() for model in self._models.values() for fleet in model.fleets))
        return pb.ListModelsResponse(models=[model.describe() for model in self._models.values()])

    @asynccontextmanager
    async def _serving(self, method: str, message: Message, context: Context) -> AsyncIterator[Call]:
        """Every refusal here comes before any work on the prompt."""
        async with self.server.request(method, context, message.request_id) as caller:
            tenant = self._keys.tenant(context.invocation_metadata())
            if tenant.name:
                structlog.contextvars.bind_contextvars(key_name=tenant.name)
            model = self._find(message.model)
            tracing.describe(model=model.alias)
            with tenant.admit(message), model.fleet.admit():
                if self.server.in_flight > self._settings.max_requests:
                    raise overloaded(f"the gateway is full, with {self._settings.max_requests} requests")
                self._failover.check_quarantine(message)
                self._check_mesh(message)
                if self._settings.log_prompts:
                    log.info("prompt", **_texts(message))
                for fleet in model.fleets:
                    if fleet.problem:
                        await fleet.refresh()
                yield Call(model, tenant, caller, self._failover)

    def _find(self, alias: str) -> ServedModel:
        model = self._models.get(alias or next(iter(self._models)))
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
