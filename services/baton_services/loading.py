"""From a worker's settings to its stage."""

import time
from dataclasses import dataclass

import structlog

from baton.checkpoint import Checkpoint
from baton.settings import WorkerSettings
from baton.stage_calls import Cluster
from baton.v1.stage_pb2 import InfoResponse
from baton_services.ar.holds import DEFAULT_SECONDS
from baton_services.ar.stage import ArStage
from baton_services.device import Cores, pick_device, pick_dtype
from baton_services.dit.pictures import DEFAULT_TILE
from baton_services.dit.stage import DitStage
from baton_services.kv.store import PromptCache
from baton_services.memory import default_request_memory, open_cache, open_store
from baton_services.models import load_model
from baton_services.tensors import dtype_name
from baton_services.watchdog import beat_in_layers

log = structlog.get_logger()

_MAX_BATCH = {"ar": 64, "dit": 8}


@dataclass(frozen=True)
class LoadedStage:
    stage: ArStage | DitStage
    info: InfoResponse
    cores: Cores
    cache: PromptCache | None


def load_stage(settings: WorkerSettings) -> LoadedStage:
    info, started = InfoResponse(kind=settings.kind, max_queue=settings.max_queue), time.perf_counter()
    checkpoint = Checkpoint(settings.model)
    device = pick_device(settings.device)
    dtype = pick_dtype(settings.dtype, device)
    loaded = load_model(checkpoint, settings.kind, settings.own_prefix, device, dtype, settings.adapters)
    model, cores = loaded.model, Cores(settings.threads, settings.cores, loaded.weights)
    beat_in_layers(model, cores)
    info.fingerprint, info.weights_id = checkpoint.fingerprint, loaded.shared_id
    info.stage_weights_id = loaded.stage_id
    info.adapters.update(loaded.adapters)
    info.vocabulary, info.embedding_width = model.vocab_size, model.width * model.takes_embeddings
    info.device, info.dtype = str(device), dtype_name(dtype)
    info.reads_tokens, info.max_batch = settings.reads_tokens, settings.max_batch or _MAX_BATCH[settings.kind]
    cache = None
    if settings.reads_tokens:
        cache = open_cache(settings, model, f"{info.fingerprint} {loaded.whole_id} {info.dtype}")
    info.caches = cache is not None
    stage: ArStage | DitStage
    if settings.kind == "ar":
        info.resume_seconds = settings.resume_seconds or DEFAULT_SECONDS
        store = open_store(settings.kv_size, model, info.max_batch, cache)
        stage = ArStage(model, store, info.max_batch, cores, info.resume_seconds)
    else:
        stage = DitStage(
            model,
            info.max_batch,
            cores,
            own_prefix=settings.own_prefix,
            cache=cache,
            memory=settings.request_memory or default_request_memory(model, loaded.weights),
            tile=settings.vae_tile or DEFAULT_TILE,
            cluster=Cluster(settings),
        )
    info.context_tokens = stage.context_tokens
    log.info("model loaded", device=info.device, dtype=info.dtype, seconds=round(time.perf_counter() - started, 2))
    return LoadedStage(stage, info, cores, cache)
