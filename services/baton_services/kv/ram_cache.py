"""The prompt cache in RAM: equal slots in one allocation, so that it can neither fragment nor outgrow its size."""

import torch
from cachetools import LRUCache
from torch import Tensor

from baton_services.kv.row import BLOCK_SIZE
from baton_services.kv.store import block_bytes
from baton_services.models.interfaces import Stateful

# A key, its value, and its entries in the LRU cache's two tables: up to 500 bytes once evictions have grown the tables.
ENTRY_BYTES = 512


class RamCache:
    def __init__(self, model: Stateful, size: int) -> None:
        kv = model.kv_shape
        self.capacity = size // (block_bytes(model) + ENTRY_BYTES)
        self._slots = torch.empty(
            self.capacity, kv.layers, kv.parts, BLOCK_SIZE, kv.heads, kv.head_dim, dtype=model.dtype
        )
        self._entries = LRUCache[bytes, tuple[int, int]](self.capacity)  # each block's slot and its number of tokens

    def get(self, key: bytes) -> Tensor | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        slot, tokens = entry
        return self._slots[slot, :, :, :tokens]

    def touch(self, key: bytes) -> bool:
        return self._entries.get(key) is not None  # `in` would not mark it as used

    def put(self, key: bytes, state: Tensor) -> None:
        if self.touch(key):
            return
        slot, tokens = len(self._entries), state.shape[2]
        if slot == self.capacity:
            _, (slot, _) = self._entries.popitem()  # the least recently used
        self._entries[key] = (slot, tokens)
        self._slots[slot, :, :, :tokens] = state

    def close(self) -> None:
        self._entries.clear()
