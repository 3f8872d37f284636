"""A worker's KV store, prompt cache and memory for requests, sized from its settings."""

import resource
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch

from baton.config.choices import Offload
from baton.config.settings import CacheSettings, WorkerSettings
from baton.errors import summary, unusable
from baton_services.kv.disk_cache import DiskCache
from baton_services.kv.ram_cache import RamCache
from baton_services.kv.row import BLOCK_SIZE, blocks_for
from baton_services.kv.store import KvStore, PromptCache, block_bytes
from baton_services.models.interfaces import SequenceModel, Stateful
from baton_services.weights.build import MemoryEstimate

_FIXED_KV_BYTES = 2 << 30
_MIN_REQUEST_MEMORY = 512 << 20
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class MemoryPlan:
    estimate: MemoryEstimate
    default_state: int  # the bytes that the fullest of the worker's GPUs has for its state
    needs: dict[str, int] = field(default_factory=dict)  # what the worker's local ranks hold of each device at most
    free: dict[str, int] = field(default_factory=dict)  # what the plan took each of those devices to have
    offload: Offload = "none"
    ceiling: int | None = None  # for this rank's allocator, if `device_memory` limits its GPU


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    own = psutil.Process().memory_info()
    addresses, _ = resource.getrlimit(resource.RLIMIT_AS)
    limits = [psutil.virtual_memory().available]
    if addresses != resource.RLIM_INFINITY:
        limits.append(addresses - own.vms)
    with suppress(OSError, ValueError):  # there is no cgroup file, or it says "max"
        limits.append(int(_CGROUP_LIMIT.read_text()) - own.rss)
    return min(limits)


def usable_memory(settings: WorkerSettings, device: torch.device, free: int) -> int:
    """What the workers on a device may take together, given what it has `free` now."""
    capacity = settings.device_capacity.get(str(device), free)
    return min(capacity, settings.device_memory or capacity)


def host_memory(settings: WorkerSettings) -> int:
    """What offloaded weights may take."""
    return settings.device_capacity.get("cpu") or free_memory(torch.device("cpu"))


def is_budgeted(settings: WorkerSettings, device: torch.device) -> bool:
    """Whether activations and state are planned for. Without a limit, a CPU's plan has only the weights."""
    return device.type == "cuda" or settings.device_memory is not None


def state_budget(settings: WorkerSettings, device: torch.device, plan: MemoryPlan, free: int) -> int:
    """An AR rank's `kv_size` or a DiT worker's `request_memory`.

    `free` is what its device has now, which is less than planned only if another program has taken some since.
    """
    estimate = plan.estimate
    if settings.kind == "encoder":
        return 0
    limits = []
    if is_budgeted(settings, device):
        limits.append(min(plan.default_state, free // 2))
    if device.type != "cuda" or settings.wait_for_room:  # the spare memory is for the other models
        limits.append(
            _FIXED_KV_BYTES if settings.kind == "ar" else max(_MIN_REQUEST_MEMORY, estimate.weight_bytes // 8)
        )
    if settings.kind == "dit":
        return settings.request_memory or min(limits)
    full_batch = 2 * settings.batch_size * blocks_for(estimate.context_length) * BLOCK_SIZE * estimate.token_bytes
    return settings.kv_size or min(*limits, full_batch, estimate.max_state_bytes or full_batch)


def open_cache(settings: CacheSettings, model: Stateful, identity: str) -> PromptCache | None:
    if not settings.cache:
        return None
    cache: PromptCache
    try:
        if settings.cache_type == "disk":
            cache = DiskCache(model, settings.cache_size, settings.cache_folder, identity)
        else:
            cache = RamCache(model, settings.cache_size)
    except RuntimeError as error:
        raise unusable(f"cache_size: this machine cannot give {settings.cache_size} bytes of RAM") from error
    if not cache.capacity:
        raise unusable(
            f"cache_size: {_too_small(settings.cache_size, block_bytes(model))}; to do without, give --no-cache"
        )
    return cache


def open_store(size: int, model: SequenceModel, cache: PromptCache | None) -> KvStore:
    """Allocates the KV store. `size` is in bytes for each rank."""
    heads = model.kv_shape.heads
    block = block_bytes(model) // heads * len(model.ranks.shard_range(heads))
    if size < block:
        raise unusable(f"kv_size: {_too_small(size, block)}")
    try:
        return KvStore(model, size // block, cache)
    except RuntimeError as error:
        raise unusable(f"kv_size: {model.device} has no room for {size} bytes ({summary(error)})") from error


def _too_small(size: int, block: int) -> str:
    return f"{size} bytes do not hold one block of {BLOCK_SIZE} tokens, whose state alone takes {block}"
