"""A worker's KV store, prompt cache and memory for requests, sized from its settings."""

import torch

from baton.errors import summary, unusable
from baton.settings import CacheSettings
from baton_services.kv.disk_cache import DiskCache
from baton_services.kv.ram_cache import RamCache
from baton_services.kv.row import BLOCK, blocks_for
from baton_services.kv.store import KvStore, PromptCache, block_bytes
from baton_services.models.interfaces import SequenceModel

_CPU_KV_BYTES = 2 << 30
_LEAST_REQUEST_MEMORY = 512 << 20


def default_request_memory(model: SequenceModel, weights: int) -> int:
    """On a GPU, the rest is for a pass's activations and the decoder's."""
    if model.device.type == "cuda":
        return torch.cuda.mem_get_info(model.device)[0] // 3
    return max(_LEAST_REQUEST_MEMORY, weights * model.dtype.itemsize // 8)


def open_cache(settings: CacheSettings, model: SequenceModel, identity: str) -> PromptCache | None:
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
        raise unusable(f"cache_size: {_too_small(settings.cache_size, model)}; to do without, give --no-cache")
    return cache


def open_store(size: int | None, model: SequenceModel, max_batch: int, cache: PromptCache | None) -> KvStore:
    if size is None:
        size = torch.cuda.mem_get_info(model.device)[0] // 2 if model.device.type == "cuda" else _CPU_KV_BYTES
        size = min(size, 2 * max_batch * blocks_for(model.context_length) * block_bytes(model))
    if size < block_bytes(model):
        raise unusable(f"kv_size: {_too_small(size, model)}")
    try:
        return KvStore(model, size // block_bytes(model), cache)
    except RuntimeError as error:
        raise unusable(f"kv_size: {model.device} has no room for {size} bytes ({summary(error)})") from error


def _too_small(size: int, model: SequenceModel) -> str:
    return f"{size} bytes do not hold one block of {BLOCK} tokens, whose state alone takes {block_bytes(model)}"
