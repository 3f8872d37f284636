"""The prompt cache in RAM: equal slots in one allocation, so that it can neither fragment nor outgrow its size."""

from collections import OrderedDict

import torch
from torch import Tensor

from baton_services.kv.row import BLOCK_SIZE
from baton_services.kv.store import block_bytes
from baton_services.models.interfaces import Stateful

ENTRY_BYTES = 320  # a key and its place in the index


class RamCache:
    def __init__(self, model: Stateful, size: int) -> None:
        kv = model.kv_shape
        self.capacity = size // (block_bytes(model) + ENTRY_BYTES)
        self._slots = torch.empty(
            self.capacity, kv.layers, kv.parts, BLOCK_SIZE, kv.heads, kv.head_dim, dtype=model.dtype
        )
        self._entries: OrderedDict[bytes, tuple[int, int]] = OrderedDict()  # slot and tokens, the oldest first

    def get(self, key: bytes) -> Tensor | None:
        if not self.touch(key):
            return None
        slot, tokens = self._entries[key]
        return self._slots[slot, :, :, :tokens]

    def touch(self, key: bytes) -> bool:
        if key in self._entries:
            self._entries.move_to_end(key)
        return key in self._entries

    def put(self, key: bytes, state: Tensor) -> None:
        if self.touch(key):
            return
        slot, tokens = len(self._entries), state.shape[2]
        if slot == self.capacity:
            _, (slot, _) = self._entries.popitem(last=False)
        self._entries[key] = (slot, tokens)
        self._slots[slot, :, :, :tokens] = state

    def close(self) -> None:
        self._entries.clear()
