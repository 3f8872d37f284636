"""The worker process: one stage of one model behind `StageService`."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc
import structlog

from baton.config.limits import MAX_JOURNAL_BYTES, MAX_REQUEST_BYTES
from baton.config.settings import WorkerSettings
from baton.config.topology import VAE_STAGE
from baton.errors import BatonError, invalid, unavailable, unusable
from baton.fairness.places import Places
from baton.launch.process import Report
from baton.rpc import credentials, live_credentials
from baton.rpc.server import AuthInterceptor, Caller, Context, Server, as_status
from baton.rpc.stage_calls import BEATS_PER_SILENCE, HEARTBEAT
from baton.telemetry import metrics, tracing
from baton.v1.stage_pb2 import InfoRequest, InfoResponse, RunRequest, RunResponse
from baton_services.adapters.budget import adapter_budget
from baton_services.adapters.folder import Folder
from baton_services.adapters.library import Library
from baton_services.backends.threads import use_one_thread
from baton_services.parallel.processes import RankProcesses
from baton_services.runtime import filters
from baton_services.runtime.device import use
from baton_services.runtime.fair_queue import share_of
from baton_services.runtime.faults import is_out_of_memory, out_of_memory
from baton_services.runtime.loading import LoadedStage, load_stage
from baton_services.runtime.watchdog import stall_ratios
from baton_services.transfer import wire

log = structlog.get_logger()

_SERVICE = "baton.v1.StageService"
# A plan has embeddings in float32, decoded images, and a lost worker's journal.
_OPTIONS = [("grpc.max_receive_message_length", 3 * MAX_REQUEST_BYTES + MAX_JOURNAL_BYTES)]
_LOOPBACK = ("127.", "localhost", "::1", "[::1]")


class Worker:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._name = f"the {settings.kind} worker"
        self._instance = secrets.token_hex(4)
        self._loaded: LoadedStage | None = None
        self._adapters: Library  # set together with `_loaded`
        self._folder = Folder(settings.adapter_dir, settings.adapters) if settings.adapter_dir else None
        if settings.adapter_memory and not self._folder:  # under `baton serve`, the flag reaches all the workers
            log.warning("adapter_memory does nothing in this worker, since it has no adapter_dir")
        self._stuck = False
        self._places = Places()
        tls = live_credentials.serving(settings.cluster_cert, settings.cluster_key, settings.cluster_ca)
        guard = None
        if settings.cluster_token:
            guard = AuthInterceptor({credentials.digest(settings.cluster_token)}, "the cluster token")
        if not (tls or guard or settings.host.startswith(_LOOPBACK)):
            log.warning("anyone who reaches this worker can use it; set cluster_token or cluster_cert")
        self.server = Server(_SERVICE, settings, _OPTIONS, tls, guard)
        handlers: dict[str, Any] = {
            "Info": grpc.unary_unary_rpc_method_handler(
                self.Info, InfoRequest.FromString, InfoResponse.SerializeToString
            ),
            "Run": grpc.unary_stream_rpc_method_handler(self.Run, RunRequest.FromString, wire.serialize),
        }
        self.server.grpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, handlers)])
        metrics.QUEUE_DEPTH.set_function(lambda: self._places.taken - self._running)

    @property
    def _running(self) -> int:
        return min(self._places.taken, self._loaded.stage.engine.running) if self._loaded else 0

    async def serve(self, report: Report) -> None:
        """Listens before it loads the model, so that health checks are answered meanwhile."""
        report(address=await self.server.start())
        processes = RankProcesses(self._settings)
        following = [self._folder.follow()] if self._folder else []
        await asyncio.gather(
            self._run(processes, report), processes.ended, self._stop_with_ranks(processes), *following
        )

    async def drain(self) -> None:
        await self.server.drain()

    async def _stop_with_ranks(self, processes: RankProcesses) -> None:
        """Drains the worker when any of its ranks is told to stop."""
        await processes.any_rank_stopping.wait()
        if not self.server.draining:
            await self.drain()
            raise unavailable(f"{self._name} has drained, since one of its ranks was told to stop")

    async def _run(self, processes: RankProcesses, report: Report) -> None:
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "engine")
        loaded = await loop.run_in_executor(thread, load_stage, self._settings, processes, report)
        if self._folder:
            await self._folder.listed.wait()
        budget, between_steps = adapter_budget(self._settings), loaded.stage.engine.between_steps
        self._adapters = Library(loaded.rank.loaded, self._folder, budget, between_steps)
        self._loaded = loaded
        use(loaded.device)
        use_one_thread()  # or the event loop would keep helpers; see `release_threads`
        await self.server.set_ready(True)
        try:
            await asyncio.gather(loop.run_in_executor(thread, loaded.stage.engine.run), self._watch(loaded))
        finally:
            loaded.stage.engine.stop()
            if loaded.cache:
                loaded.cache.close()

    async def _watch(self, loaded: LoadedStage) -> None:
        """Fails the health checks while the engine is stuck, and ends the worker if it stays so."""
        seconds = self._settings.stuck_seconds
        async for ratio in stall_ratios(loaded.cores, seconds):
            if ratio >= 2:  # no supervisor has acted on the failed liveness check, so the worker ends itself
                raise BatonError(grpc.StatusCode.INTERNAL, f"{self._name}'s engine was stuck for {2 * seconds:g} s")
            if self._stuck != (ratio >= 1):
                self._stuck = ratio >= 1
                log.error("engine stuck" if self._stuck else "engine moves again")
                await self.server.set_alive(not self._stuck)
                await self.server.set_ready(not self._stuck)

    async def Info(self, message: InfoRequest, context: Context) -> InfoResponse:
        async with as_status(context):
            facts = self._check_ready().info
        info = InfoResponse(instance=self._instance, running=self._running)
        info.waiting = self._places.taken - info.running
        info.MergeFrom(facts)
        self._adapters.describe(info)
        return info

    async def Run(self, plan: RunRequest, context: Context) -> None:
        async with as_status(context), self.server.request("Run", context) as caller:
            loaded = self._check_plan(plan)
            tracing.describe(stage=plan.stage)
            if plan.HasField("adapter_query"):
                async with self._attending(plan, caller):
                    answer = await self._adapters.answer(plan.adapter_query)
                    return await caller.write(RunResponse(adapter_answer=answer))
            if plan.HasField("filter_query"):
                async with self._attending(plan, caller):
                    return await caller.write(RunResponse(filter_answer=await filters.answer(plan.filter_query)))
            capacity = loaded.info.max_batch + loaded.info.max_queue
            if plan.retry:
                capacity *= 2
            with self._places.take(
                share_of(plan), capacity, f"{self._name} is full, with {self._places.taken} requests"
            ):
                await self._run_plan(loaded, plan, caller)

    async def _run_plan(self, loaded: LoadedStage, plan: RunRequest, caller: Caller) -> None:
        loras = self._adapters.select(plan)
        async with self._attending(plan, caller), self._adapters.holding(plan):
            await loaded.stage.run(plan, loras, caller)

    @asynccontextmanager
    async def _attending(self, plan: RunRequest, caller: Caller) -> AsyncIterator[None]:
        """Sends heartbeats while the block runs."""
        heartbeats = asyncio.create_task(self._send_heartbeats(caller, plan.silence_s)) if plan.silence_s > 0 else None
        try:
            if heartbeats:  # before any work, so that the caller knows who had the request if it is fatal
                await caller.write(HEARTBEAT)
            yield
        except (RuntimeError, MemoryError) as error:  # outside the engine: a copy of the state, or the decoder
            if not is_out_of_memory(error):
                raise
            log.exception("out of memory")
            raise out_of_memory() from None
        finally:
            if heartbeats:
                heartbeats.cancel()

    async def _send_heartbeats(self, caller: Caller, silence_s: float) -> None:
        with suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # the caller has gone
            while True:
                await asyncio.sleep(silence_s / BEATS_PER_SILENCE)
                if not self._stuck:
                    await caller.write(HEARTBEAT)

    def _check_ready(self) -> LoadedStage:
        if self._loaded is None:
            raise unavailable(f"{self._name} is loading its model")
        if self._stuck or self.server.draining:
            raise unavailable(f"{self._name} is {'stuck' if self._stuck else 'shutting down'}")
        return self._loaded

    def _check_plan(self, plan: RunRequest) -> LoadedStage:
        loaded = self._check_ready()
        info = loaded.info
        own = "decode" if (info.family, info.stage) == ("stock", VAE_STAGE) else info.kind
        if plan.WhichOneof("work") not in (own, "adapter_query", "filter_query"):
            raise invalid("work", f"this worker is of kind {info.kind}, and the plan is for {plan.WhichOneof('work')}")
        if plan.fingerprint != info.fingerprint:
            raise unusable(f"{self._name} holds another model: its fingerprint is {info.fingerprint}")
        return loaded
