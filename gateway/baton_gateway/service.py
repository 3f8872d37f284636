"""The gateway process. A request is checked, planned, and sent to its pipeline's last stage, which calls the rest."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import grpc
import structlog

from baton.channels import run_stage
from baton.errors import BatonError
from baton.server import Server, handle_request
from baton.settings import Stack
from baton.v1 import gateway_pb2 as pb
from baton.v1.gateway_pb2_grpc import add_GatewayServicer_to_server
from baton_gateway.request import check_request
from baton_gateway.responses import Responses
from baton_gateway.served_model import ServedModel

log = structlog.get_logger()

SERVICE = "baton.v1.Gateway"
Context = grpc.aio.ServicerContext[Any, Any]


class Gateway:
    def __init__(self, models: list[ServedModel]) -> None:
        self._models = {model.alias: model for model in models}

    async def Generate(self, message: pb.GenerateRequest, context: Context) -> None:
        arrived = time.perf_counter()
        async with handle_request(context) as caller:
            model = self._find(message.model)
            request = check_request(message, model.pipeline)
            if model.problem:
                await model.refresh()
            work = await asyncio.to_thread(model.work, request)  # a long prompt must not stall other streams
            route = model.route()
            log.info("request started", model=model.alias, seed=request.seed, prompt_tokens=work.prompt_tokens)
            responses = Responses(request, work, model.prompter.part_after, caller.request_id, arrived)
            plan = model.plan(work, route, request.priority)
            with ExitStack() as stack:
                for replica in route:
                    stack.enter_context(replica.in_use())
                async for event in stack.enter_context(run_stage(route[-1].stub, plan, caller)):
                    for response in responses.translate(event):
                        await context.write(response)
                    if responses.stopped:
                        break
            await context.write(responses.done())

    async def ListModels(self, message: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        await self.refresh()
        return pb.ListModelsResponse(models=[model.describe() for model in self._models.values()])

    async def refresh(self) -> None:
        await asyncio.gather(*(model.refresh() for model in self._models.values()))

    def _find(self, alias: str) -> ServedModel:
        model = self._models.get(alias or next(iter(self._models)))
        if model is None:
            message = f"model: unknown model {alias[:80]!r}; this gateway serves {', '.join(self._models)}"
            raise BatonError(grpc.StatusCode.NOT_FOUND, message, "model")
        return model


async def serve(stack: Stack, server: Server, listening: Callable[[str], None]) -> None:
    """Runs until it is cancelled."""
    models = [ServedModel(alias, settings) for alias, settings in stack.models.items()]
    gateway = Gateway(models)
    add_GatewayServicer_to_server(gateway, server.grpc)
    listening(await server.start(stack.host, stack.port))
    while True:
        await gateway.refresh()
        ready = any(not model.problem for model in models)
        await server.set_ready(ready)
        await asyncio.sleep(1 if ready else 0.1)
