"""The gateway process. A request is checked, planned, and sent to its pipeline's last stage, which calls the rest."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from typing import Any

import grpc
import structlog

from baton.channels import Caller, run_stage
from baton.errors import BatonError, invalid
from baton.server import Server, handle_request
from baton.settings import Stack
from baton.v1 import gateway_pb2 as pb
from baton.v1.gateway_pb2_grpc import add_GatewayServicer_to_server
from baton_gateway.embed import embed
from baton_gateway.prompts import Work
from baton_gateway.replicas import Replica
from baton_gateway.request import Request, check_request
from baton_gateway.responses import Responses
from baton_gateway.served_model import Scales, ServedModel

log = structlog.get_logger()

SERVICE = "baton.v1.Gateway"
_DECODERS = 2  # requests with images wait for one of these threads, which bounds the memory of decoded pictures
Context = grpc.aio.ServicerContext[Any, Any]


class Gateway:
    def __init__(self, models: list[ServedModel]) -> None:
        self._models = {model.alias: model for model in models}
        self._named: set[str] = set()  # the ids that callers gave to requests in flight
        self._decoders = ThreadPoolExecutor(_DECODERS, "images")

    async def Generate(self, message: pb.GenerateRequest, context: Context) -> None:
        arrived = time.perf_counter()
        waited = max(0, time.time() - message.arrival_time) if message.HasField("arrival_time") else 0
        async with self._serving(message, context) as (model, caller):
            # In threads, so that a long prompt or a large image stalls no other stream.
            has_images = message.images or any(turn.images for turn in message.messages)
            threads = self._decoders if has_images else None
            request, scales, work = await asyncio.get_running_loop().run_in_executor(threads, _prepare, model, message)
            route = _route(model, message, request)
            log.info("request started", model=model.alias, seed=request.seed, prompt_tokens=work.prompt_tokens)
            responses = Responses(request, work, model.prompter.part_after, route, caller.request_id, arrived, waited)
            plan = model.plan(work.ar, work.dit, route, message.priority, scales)
            with ExitStack() as stack:
                for replica in route:
                    stack.enter_context(replica.in_use())
                async for event in stack.enter_context(run_stage(route[-1].stub, plan, caller)):
                    for response in responses.translate(event):
                        await context.write(response)
                    if responses.stopped:
                        break
            await context.write(responses.done())

    async def Embed(self, message: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with self._serving(message, context) as (model, caller):
            return await embed(model, message, caller)

    @asynccontextmanager
    async def _serving(
        self, message: pb.GenerateRequest | pb.EmbedRequest, context: Context
    ) -> AsyncIterator[tuple[ServedModel, Caller]]:
        """A header's id may come twice: a mesh gives one to all the calls that a user's action causes."""
        async with handle_request(context, name := message.request_id) as caller:
            model = self._find(message.model)
            if name in self._named:
                problem = f"request_id: a request named {name} is in flight"
                raise BatonError(grpc.StatusCode.ALREADY_EXISTS, problem, "request_id")
            self._named.update([name] if name else [])
            try:
                if model.problem:
                    await model.refresh()
                yield model, caller
            finally:
                self._named.discard(name)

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


def _prepare(model: ServedModel, message: pb.GenerateRequest) -> tuple[Request, Scales, Work]:
    request, scales = check_request(message, model.pipeline), model.scales(message.adapters)
    return request, scales, model.work(request, scales)


def _route(model: ServedModel, message: pb.GenerateRequest, request: Request) -> list[Replica]:
    rank = message.data_parallel_rank if message.HasField("data_parallel_rank") else None
    if not request.resume:
        return model.route(rank)
    if rank not in (None, request.resume.replica):
        raise invalid(
            "data_parallel_rank", f"is {rank}, and replica {request.resume.replica} holds the state to resume"
        )
    return model.route(request.resume.replica, "resume")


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
