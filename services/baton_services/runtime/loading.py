"""Loads the model that a worker's settings name, and builds its stage."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import structlog
import torch

from baton.config.checkpoint import Checkpoint
from baton.config.families import detect_family
from baton.config.settings import WorkerSettings
from baton.errors import BatonError, unusable
from baton.launch.process import Report
from baton.rpc.stage_calls import Cluster
from baton.v1.stage_pb2 import InfoResponse
from baton_services.backends.checked import merge_running
from baton_services.backends.packing import keep_freed_memory
from baton_services.kv.store import PromptCache
from baton_services.models import load_model
from baton_services.models.interfaces import StockModel
from baton_services.parallel.degrees import check_degrees
from baton_services.parallel.processes import RankProcesses
from baton_services.runtime.device import CoreShare, pick_device, use
from baton_services.runtime.memory import free_memory, open_cache, open_store, state_budget
from baton_services.runtime.memory_plan import build_for, check_fit
from baton_services.runtime.watchdog import mark_progress_in_layers
from baton_services.stages.ar.sessions import DEFAULT_SECONDS
from baton_services.stages.ar.stage import ArStage
from baton_services.stages.dit.block_runner import BlockRunner
from baton_services.stages.dit.runner import Runner
from baton_services.stages.dit.stage import DitStage
from baton_services.stages.dit.stock.runner import StockRunner
from baton_services.stages.encoder.cache import CacheLayout
from baton_services.stages.encoder.stage import EncoderStage
from baton_services.transfer.tensors import dtype_name
from baton_services.transfer.upstreams import Upstreams
from baton_services.weights.build import BuildConfig, LoadedModel

log = structlog.get_logger()

Stage = ArStage | EncoderStage | DitStage
# The launcher does not read a restarted worker's reports, so all of them must fit the socket's buffer.
_PROGRESS_REPORTS = 50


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


def load_rank(
    settings: WorkerSettings, processes: RankProcesses, progress: Callable[[float], None] = lambda _: None
) -> LoadedRank:
    checkpoint = settings.open()
    check_degrees(checkpoint, settings)
    device = pick_device(settings)
    use(device)
    build = replace(build_for(checkpoint, settings, device), ranks=processes.connect(device), progress=progress)
    _check_alike(settings, checkpoint, build)
    plan = check_fit(checkpoint, settings, build)
    if settings.compile:  # code is compiled for one number of threads
        torch.set_num_threads(settings.threads or max(1, torch.get_num_threads() // settings.local_ranks))
    loaded = load_model(checkpoint, build, settings.adapters)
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
    first, *others = build.ranks.all_gather(
        lambda: own | {"model": checkpoint.fingerprint, "adapters": sorted(settings.adapters)}
    )
    for rank, other in enumerate(others, 1):
        if key := next((key for key in first if other[key] != first[key]), None):
            raise unusable(f"{key}: rank 0 has {first[key]}, and rank {rank} has {other[key]}")


def load_stage(settings: WorkerSettings, processes: RankProcesses, report: Report) -> LoadedStage:
    started = time.perf_counter()
    rank = load_rank(settings, processes, _reporting(report))
    model, info = rank.loaded.model, _describe(settings, rank)
    threads = torch.get_num_threads() if settings.compile else settings.threads
    followers = settings.local_ranks - 1 if model.device.type == "cpu" else 0
    cores = CoreShare(threads, settings.cores, rank.loaded.weights, followers)
    mark_progress_in_layers(model, cores)
    cache = None
    if settings.reads_tokens:
        # With 8-bit weights each shard has scales of its own, so the state depends on the number of ranks.
        rounding = f" over {settings.tensor_parallel}" if rank.build.quantize else ""
        if products := rank.build.backends.running.get("fp8 products"):  # real ones round the activations too
            rounding += f" by {products}"
        cache = open_cache(
            settings,
            CacheLayout.of(model) if settings.kind == "encoder" else model,
            f"{info.fingerprint} {rank.loaded.whole_id} {info.dtype}{rounding}",
        )
    info.caches = cache is not None
    stage: Stage
    upstreams = Upstreams(Cluster(settings))
    if settings.kind == "ar":
        info.resume_seconds = settings.resume_seconds or DEFAULT_SECONDS
        store = open_store(rank.budget, model, cache)
        stage = ArStage(model, store, info.max_batch, cores, upstreams, info.resume_seconds, rank.build.backends)
    elif settings.kind == "encoder":
        stage = EncoderStage(model, info.max_batch, cores, upstreams, cache)
    else:
        runner = _runner(model, settings)
        info.dit.CopyFrom(runner.describe())
        stage = DitStage(
            runner, info.max_batch, cores, upstreams, own_prefix=settings.own_prefix, cache=cache, memory=rank.budget
        )
    info.context_tokens = stage.context_tokens
    info.backends.update(rank.build.backends.running)
    log.info("model loaded", device=info.device, dtype=info.dtype, seconds=round(time.perf_counter() - started, 2))
    return LoadedStage(stage, info, cores, cache, model.device)


def _runner(model: Any, settings: WorkerSettings) -> Runner:
    if not isinstance(model, StockModel):
        return BlockRunner(model, settings.vae_tile)
    if settings.vae_tile:
        raise unusable("vae_tile: would do nothing, since this pipeline has no autoencoder")
    return StockRunner(model)


def _describe(settings: WorkerSettings, rank: LoadedRank) -> InfoResponse:
    loaded, model = rank.loaded, rank.loaded.model
    takes_embeddings = (settings.kind == "ar" or settings.own_prefix) and model.takes_embeddings
    return InfoResponse(
        kind=settings.kind,
        family=detect_family(rank.checkpoint).name,
        stage=rank.build.stage,
        fingerprint=rank.checkpoint.fingerprint,
        tokenizers_id=_tokenizers_id(rank.checkpoint),
        weights_id=loaded.shared_id,
        stage_weights_id=loaded.stage_id,
        adapters=loaded.adapters,
        vocabulary=model.vocab_size if settings.reads_tokens else 0,
        embedding_width=model.width if takes_embeddings else 0,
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
