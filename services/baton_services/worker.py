"""The worker process: one stage of one model behind `StageService`."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import structlog

from baton.checkpoint import Checkpoint
from baton.errors import BatonError, invalid, unusable
from baton.server import Server, handle_request
from baton.settings import WorkerSettings
from baton.v1.stage_pb2 import InfoRequest, InfoResponse, RunRequest
from baton_services import state_wire
from baton_services.ar.holds import DEFAULT_SECONDS
from baton_services.ar.stage import ArStage
from baton_services.device import Cores, pick_device, pick_dtype
from baton_services.dit.pictures import DEFAULT_TILE
from baton_services.dit.stage import DitStage
from baton_services.kv.store import PromptCache
from baton_services.memory import default_request_memory, open_cache, open_store
from baton_services.models import load_model
from baton_services.prompt import tuning_of
from baton_services.tensors import dtype_name

log = structlog.get_logger()

SERVICE = "baton.v1.StageService"
_MAX_BATCH = {"ar": 64, "dit": 8}
Context = grpc.aio.ServicerContext[Any, Any]


class Worker:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._info = InfoResponse(kind=settings.kind, max_queue=settings.max_queue)
        self._stage: ArStage | DitStage | None = None
        self._in_flight = 0
        self.cache: PromptCache | None = None

    def load(self) -> ArStage | DitStage:
        settings, info, started = self._settings, self._info, time.perf_counter()
        checkpoint = Checkpoint(settings.model)
        device = pick_device(settings.device)
        dtype = pick_dtype(settings.dtype, device)
        loaded = load_model(checkpoint, settings.kind, settings.own_prefix, device, dtype, settings.adapters)
        model, cores = loaded.model, Cores(settings.threads, settings.cores, loaded.weights)
        info.fingerprint, info.weights_id = checkpoint.fingerprint, loaded.shared_id
        info.stage_weights_id = loaded.stage_id
        info.adapters.update(loaded.adapters)
        info.vocabulary, info.embedding_width = model.vocab_size, model.width * model.takes_embeddings
        info.device, info.dtype = str(device), dtype_name(dtype)
        info.reads_tokens, info.max_batch = settings.reads_tokens, settings.max_batch or _MAX_BATCH[settings.kind]
        if settings.reads_tokens:
            self.cache = open_cache(settings, model, f"{info.fingerprint} {loaded.whole_id} {info.dtype}")
        stage: ArStage | DitStage
        if settings.kind == "ar":
            info.resume_seconds = settings.resume_seconds or DEFAULT_SECONDS
            store = open_store(settings.kv_size, model, info.max_batch, self.cache)
            stage = ArStage(model, store, info.max_batch, cores, info.resume_seconds)
        else:
            stage = DitStage(
                model,
                info.max_batch,
                cores,
                own_prefix=settings.own_prefix,
                cache=self.cache,
                memory=settings.request_memory or default_request_memory(model, loaded.weights),
                tile=settings.vae_tile or DEFAULT_TILE,
            )
        info.context_tokens = stage.context_tokens
        log.info("model loaded", device=info.device, dtype=info.dtype, seconds=round(time.perf_counter() - started, 2))
        self._stage = stage
        return stage

    async def Info(self, message: InfoRequest, context: Context) -> InfoResponse:
        if self._stage is None:
            await context.abort_with_status(self._loading().to_status())
        running = min(self._in_flight, self._stage.engine.running)
        info = InfoResponse(running=running, waiting=self._in_flight - running)
        info.MergeFrom(self._info)
        return info

    async def Run(self, plan: RunRequest, context: Context) -> None:
        async with handle_request(context) as caller:
            stage = self._admit(plan)
            self._in_flight += 1
            try:
                await stage.run(plan, tuning_of(plan.adapters, self._info.adapters), caller)
            finally:
                self._in_flight -= 1

    def _admit(self, plan: RunRequest) -> ArStage | DitStage:
        info = self._info
        if self._stage is None:
            raise self._loading()
        if plan.WhichOneof("work") != info.kind:
            raise invalid("work", f"this worker is of kind {info.kind}, and the plan is for {plan.WhichOneof('work')}")
        if plan.fingerprint != info.fingerprint:
            raise unusable(f"the {info.kind} worker holds another model: its fingerprint is {info.fingerprint}")
        if self._in_flight >= info.max_batch + info.max_queue:
            message = f"the {info.kind} worker is full, with {self._in_flight} requests; try again later"
            raise BatonError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        return self._stage

    def _loading(self) -> BatonError:
        return BatonError(grpc.StatusCode.UNAVAILABLE, f"the {self._info.kind} worker is loading its model")


async def serve(settings: WorkerSettings, server: Server, listening: Callable[[str], None]) -> None:
    """Runs until it is cancelled. It listens first, so that health checks answer while the model loads."""
    worker = Worker(settings)
    handlers: dict[str, Any] = {
        "Info": grpc.unary_unary_rpc_method_handler(
            worker.Info, InfoRequest.FromString, InfoResponse.SerializeToString
        ),
        "Run": grpc.unary_stream_rpc_method_handler(worker.Run, RunRequest.FromString, state_wire.serialize),
    }
    server.grpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    listening(await server.start(settings.host, settings.port))
    loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "engine")
    stage = await loop.run_in_executor(thread, worker.load)
    await server.set_ready(True)
    try:
        await loop.run_in_executor(thread, stage.engine.run)
    finally:
        stage.engine.stop()
        if worker.cache:
            worker.cache.close()
