"""Loads the model that a worker's settings name, and builds its stage."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import structlog
import torch

from baton.config.checkpoint import Checkpoint
from baton.config.families import detect_family
from baton.config.settings import WorkerSettings
from baton.errors import BatonError, unusable
from baton.launch.process import Report
from baton.rpc.server import Caller
from baton.rpc.stage_calls import Cluster
from baton.v1.stage_pb2 import InfoResponse, RunRequest
from baton_services.backends.checked import merge_running
from baton_services.backends.packing import keep_freed_memory
from baton_services.kv.row import LoraSelection
from baton_services.kv.store import PromptCache
from baton_services.models import load_model
from baton_services.models.interfaces import Stateful
from baton_services.offload.runner import OffloadedRunner
from baton_services.parallel.degrees import check_degrees
from baton_services.parallel.processes import RankProcesses
from baton_services.runtime.device import CoreShare, limit_memory, pick_device, use
from baton_services.runtime.engine import Engine
from baton_services.runtime.memory import free_memory, open_cache, open_store, state_budget
from baton_services.runtime.memory_plan import build_for, check_fit
from baton_services.runtime.watchdog import mark_progress_in_layers
from baton_services.stages.ar.sessions import DEFAULT_SECONDS
from baton_services.stages.ar.stage import ArStage
from baton_services.stages.dit.block_runner import BlockRunner
from baton_services.stages.dit.stage import DitStage
from baton_services.stages.encoder.cache import CacheLayout
from baton_services.stages.encoder.stage import EncoderStage
from baton_services.transfer.tensors import dtype_name
from baton_services.transfer.upstreams import Upstreams
from baton_services.weights.build import BuildConfig, LoadedModel

log = structlog.get_logger()


class Stage(Protocol):
    engine: Engine[Any]
    context_tokens: int

    async def run(self, plan: RunRequest, loras: LoraSelection, caller: Caller) -> None: ...


# The launcher does not read a restarted worker's reports, so all of them must fit the socket's buffer.
_PROGRESS_REPORTS = 50
_STOCK_REUSE = 4  # a pipeline applies each weight at hundreds of places or more, so a smaller one gains from threads


@dataclass(frozen=True)
class LoadedRank:
    checkpoint: Checkpoint
    build: BuildConfig
    loaded: LoadedModel
    devices: list[str]  # of all the ranks
    budget: int  # see `state_budget`


@dataclass(frozen=True)
class LoadedStage:
    stage: Stage
    info: InfoResponse
    cores: CoreShare
    cache: PromptCache | None
    device: torch.device
    rank: LoadedRank


def load_rank(settings: WorkerSettings, processes: RankProcesses, report: Report = lambda **_: None) -> LoadedRank:
    """Only rank 0 has a launcher to `report` to."""
    checkpoint = settings.open()
    check_degrees(checkpoint, settings)
    device = pick_device(settings)
    use(device)
    build = build_for(checkpoint, settings, device)
    build = replace(build, ranks=processes.connect(device), progress=_reporting(report))
    _check_alike(settings, checkpoint, build)
    plan = check_fit(checkpoint, settings, build)
    waiting = {"wait": True} if settings.wait_for_room else {}  # the report then returns once there is room
    build.ranks.all_gather(lambda: report(loaded=0.0, needs=plan.needs, free=plan.free, **waiting))
    build = replace(build, offload=plan.offload)
    if plan.offload != "none":
        build.backends.running["offload"] = plan.offload
    if plan.ceiling is not None:
        limit_memory(device, plan.ceiling)
    if settings.compile:  # code is compiled for one number of threads
        torch.set_num_threads(settings.threads or max(1, torch.get_num_threads() // settings.local_ranks))
    loaded = load_model(checkpoint, build, settings.adapters, more_adapters=bool(settings.adapter_dir))
    if settings.compile:  # from here on, no request waits for the compiler
        torch.compiler.set_stance("eager_on_recompile")
    devices, free = zip(*build.ranks.all_gather(lambda: (str(device), free_memory(device))), strict=True)
    build.backends.running = merge_running(build.ranks.all_gather(lambda: build.backends.running))
    if device.type == "cpu" and settings.kind == "dit":
        keep_freed_memory()
    processes.start_heartbeat()
    return LoadedRank(checkpoint, build, loaded, list(devices), state_budget(settings, device, plan, min(free)))


def _check_alike(settings: WorkerSettings, checkpoint: Checkpoint, build: BuildConfig) -> None:
    """Refuses ranks whose settings differ. They can under torchrun, where each machine has its own command line."""
    keys = {"kind", "quantize", "guidance_parallel", "sequence_parallel"}
    own = settings.model_dump(include=keys) | {"dtype": dtype_name(build.dtype)}
    own["adapter_dir"] = bool(settings.adapter_dir)
    first, *others = build.ranks.all_gather(
        lambda: own | {"model": checkpoint.fingerprint, "adapters": sorted(settings.adapters)}
    )
    for rank, other in enumerate(others, 1):
        if key := next((key for key in first if other[key] != first[key]), None):
            raise unusable(f"{key}: rank 0 has {first[key]}, and rank {rank} has {other[key]}")


def load_stage(settings: WorkerSettings, processes: RankProcesses, report: Report) -> LoadedStage:
    started = time.perf_counter()
    rank = load_rank(settings, processes, report)
    model, info = rank.loaded.model, _describe(settings, rank)
    threads = torch.get_num_threads() if settings.compile else settings.threads
    followers = settings.local_ranks - 1 if model.device.type == "cpu" else 0
    weights = rank.loaded.weights * (_STOCK_REUSE if info.family == "stock" else 1)
    cores = CoreShare(threads, settings.cores, weights, followers)
    mark_progress_in_layers(model, cores)
    if offloader := getattr(model, "offloader", None):
        offloader.turns.on_wait = cores.mark_progress
    make = _stock_stage if info.family == "stock" else _stage
    stage, cache = make(settings, rank, info, cores, Upstreams(Cluster(settings)))
    info.caches = cache is not None
    info.backends.update(rank.build.backends.running)
    log.info("model loaded", device=info.device, dtype=info.dtype, seconds=round(time.perf_counter() - started, 2))
    return LoadedStage(stage, info, cores, cache, model.device, rank)


def _open_cache(settings: WorkerSettings, rank: LoadedRank, layout: Stateful) -> PromptCache | None:
    # With 8-bit weights each shard has scales of its own, so the state depends on the number of ranks.
    rounding = f" over {settings.tensor_parallel}" if rank.build.quantize else ""
    if products := rank.build.backends.running.get("fp8 products"):  # real ones round the activations too
        rounding += f" by {products}"
    identity = f"{rank.checkpoint.fingerprint} {rank.loaded.whole_id} {rank.build.precision}{rounding}"
    return open_cache(settings, layout, identity)


def _stage(
    settings: WorkerSettings, rank: LoadedRank, info: InfoResponse, cores: CoreShare, upstreams: Upstreams
) -> tuple[Stage, PromptCache | None]:
    """Builds the stage, and adds to `info` what depends on it."""
    model, cache = rank.loaded.model, None
    if settings.reads_tokens:
        cache = _open_cache(settings, rank, CacheLayout.of(model) if settings.kind == "encoder" else model)
        info.vocabulary = model.vocab_size
        info.embedding_width = model.width if settings.kind != "encoder" and model.takes_embeddings else 0
    stage: Stage
    if settings.kind == "ar":
        info.resume_seconds = settings.resume_seconds or DEFAULT_SECONDS
        store = open_store(rank.budget, model, cache)
        backends, max_draft = rank.build.backends, settings.speculate
        stage = ArStage(model, store, info.max_batch, cores, upstreams, info.resume_seconds, backends, max_draft)
    elif settings.kind == "encoder":
        stage = EncoderStage(model, info.max_batch, cores, upstreams, cache)
    else:
        runner = (BlockRunner if rank.build.offload == "none" else OffloadedRunner)(model, settings.vae_tile)
        info.dit.CopyFrom(runner.describe())
        stage = DitStage(
            runner, info.max_batch, cores, upstreams, own_prefix=settings.own_prefix, cache=cache, memory=rank.budget
        )
    info.context_tokens = stage.context_tokens
    return stage, cache


def _stock_stage(
    settings: WorkerSettings, rank: LoadedRank, info: InfoResponse, cores: CoreShare, upstreams: Upstreams
) -> tuple[Stage, PromptCache | None]:
    # These import diffusers, which takes seconds that the other models' workers are spared.
    from baton_services.stages.dit.stock_runner import StockRunner
    from baton_services.stages.dit.vae_stage import VaeStage
    from baton_services.stages.encoder.stock import CACHE_LAYOUT, StockEncoderStage

    model = rank.loaded.model
    model.memo.is_on = settings.cache
    hang_seconds = settings.stuck_seconds / 2  # so that the request fails before the worker counts as stuck
    if settings.kind == "encoder":
        cache = _open_cache(settings, rank, CACHE_LAYOUT)
        return StockEncoderStage(model, cores, cache, hang_seconds), cache
    if settings.vae_tile and not any(hasattr(network, "decode") for network in model.modules):
        raise unusable("vae_tile: would do nothing, since this pipeline has no autoencoder")
    runner = StockRunner(model, settings.vae_tile, hang_seconds)
    if model.only_decodes:
        return VaeStage(runner, cores, upstreams), None
    info.dit.CopyFrom(runner.describe())
    return DitStage(runner, info.max_batch, cores, upstreams, own_prefix=False, cache=None, memory=rank.budget), None


def _describe(settings: WorkerSettings, rank: LoadedRank) -> InfoResponse:
    loaded = rank.loaded
    return InfoResponse(
        kind=settings.kind,
        family=detect_family(rank.checkpoint).name,
        stage=rank.build.stage,
        fingerprint=rank.checkpoint.fingerprint,
        tokenizers_id=_tokenizers_id(rank.checkpoint),
        weights_id=loaded.shared_id,
        stage_weights_id=loaded.stage_id,
        adapters=loaded.adapters,
        device=",".join(rank.devices),
        dtype=rank.build.precision,
        reads_tokens=settings.reads_tokens,
        max_batch=settings.batch_size,
        max_queue=settings.max_queue,
    )


def _tokenizers_id(checkpoint: Checkpoint) -> str:
    try:
        return checkpoint.tokenizers_id
    except BatonError as error:  # only the gateway needs the tokenizers
        log.warning("the gateway cannot compare its tokenizers with this worker's", problem=str(error))
        return ""


def _reporting(report: Report) -> Callable[[float], None]:
    """Returns a progress callback that reports about `_PROGRESS_REPORTS` times at most."""
    reported = -1

    def progress(share: float) -> None:
        nonlocal reported
        if (reached := int(share * _PROGRESS_REPORTS)) > reported:
            reported = reached
            report(loaded=share)

    return progress
