"""The gateway process: its ports, and its watch over the workers."""

import asyncio

from baton.config.limits import MAX_REQUEST_BYTES
from baton.config.settings import GatewaySettings
from baton.launch.process import Report
from baton.rpc import credentials
from baton.rpc.server import Context, Server, as_status
from baton.v1 import gateway_pb2 as pb
from baton.v1.gateway_pb2_grpc import add_GatewayServicer_to_server
from baton_gateway.api.endpoints import Endpoints
from baton_gateway.api.keys import Keys
from baton_gateway.planning.request import TemplateOptions
from baton_gateway.planning.rewriting import check_writer
from baton_gateway.planning.served_model import ServedModel
from baton_gateway.planning.start_checks import try_defaults

_TICK_S = 0.1


class Gateway:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        keys = Keys(settings)
        self._models = {alias: ServedModel(alias, settings, *entry.open()) for alias, entry in settings.models.items()}
        for writer in filter(None, (model.writer for model in self._models.values())):
            check_writer(writer)
        options = [("grpc.max_receive_message_length", MAX_REQUEST_BYTES)]
        if age := settings.max_connection_age:  # streams go on; the client's next call finds the newer gateways
            options.append(("grpc.max_connection_age_ms", int(age * 1000)))
        tls = credentials.serving(settings.tls_cert, settings.tls_key)
        self.server = Server("baton.v1.Gateway", settings, options, tls, keys.auth)
        self._endpoints = Endpoints(settings, self._models, keys, self.server)
        add_GatewayServicer_to_server(self, self.server.grpc)
        self._http = None
        if settings.http_port is not None:
            from baton_gateway.api.http import app, listener  # FastAPI is slow to import

            self._http = listener.Listener(
                app.create(self._endpoints, self.server, keys.auth, settings.chat_images), settings
            )

    async def serve(self, report: Report) -> None:
        fleets = [fleet for model in self._models.values() for fleet in model.fleets]
        background = [asyncio.create_task(pool.follow_dns()) for fleet in fleets for pool in fleet.pools]
        if self._http:
            background.append(self._http.start())
        report(address=await self.server.start())
        reported = False
        launched = set(self._settings.launched)
        tried = set[ServedModel]()
        while True:
            for task in filter(asyncio.Task.done, background):
                task.result()
            for fleet in fleets:
                fleet.tick()
            ready = [not any(fleet.problem for fleet in model.fleets) for model in self._models.values()]
            for model, is_ready in zip(self._models.values(), ready, strict=True):
                if is_ready and model not in tried:
                    tried.add(model)
                    try_defaults(model)
            await self.server.set_ready(any(ready))
            if not reported and all(ready):
                reported = not any(r.problem and r.address in launched for fleet in fleets for r in fleet.replicas)
                if reported:
                    report(ready=True)
            await asyncio.sleep(_TICK_S)

    async def drain(self) -> None:
        await self.server.drain()
        if self._http:
            self._endpoints.stop()
            await self._http.stop()

    async def Generate(self, message: pb.GenerateRequest, context: Context) -> None:
        async with as_status(context):
            await self._endpoints.generate(message, context, TemplateOptions())

    async def Embed(self, message: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with as_status(context):
            return await self._endpoints.embed(message, context)

    async def ListModels(self, message: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        return await self._endpoints.list_models()
