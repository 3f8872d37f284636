"""The key/value state of the rows that are running, in blocks of one allocation.

Rows with the same start share its full blocks. A block that no row holds is free at once: what outlives a request is
the prompt cache's copy. Only the engine thread calls any of this.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from baton_services.kv.row import BLOCK, Row, blocks_for
from baton_services.models.interfaces import SequenceModel


class PromptCache(Protocol):
    """Keeps the state [layers, 2, up to BLOCK tokens, kv heads, d] of blocks by their keys."""

    capacity: int  # in blocks

    def get(self, key: bytes) -> Tensor | None:
        """The result is valid until the next `put`."""

    def put(self, key: bytes, state: Tensor) -> None:
        """Makes the entry the newest, and copies the state if it is missing."""

    def close(self) -> None: ...


def block_bytes(model: SequenceModel) -> int:
    kv = model.kv_shape
    return kv.layers * 2 * BLOCK * kv.heads * kv.head_dim * model.dtype.itemsize


class KvStore:
    def __init__(self, model: SequenceModel, capacity: int, cache: PromptCache | None = None) -> None:
        kv = model.kv_shape
        shape = (kv.layers, 2, capacity * BLOCK, kv.heads, kv.head_dim)
        self.state = torch.empty(shape, device=model.device, dtype=model.dtype)
        self.capacity = capacity
        self.cache = cache
        self._free = list(reversed(range(capacity)))  # a stack, so that untouched memory stays untouched
        self._holders = [0] * capacity
        self._shared: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def missing(self, rows: Iterable[Row]) -> int:
        return sum(blocks_for(len(row.ids)) - len(row.blocks) for row in rows)

    def freed_by(self, rows: Iterable[Row]) -> int:
        held = Counter(block for row in rows for block in row.blocks)
        return sum(count == self._holders[block] for block, count in held.items())

    def reserve(self, row: Row) -> None:
        for _ in range(self.missing([row])):
            row.blocks.append(self._free.pop())
            self._holders[row.blocks[-1]] = 1

    def share(self, row: Row) -> None:
        """Moves the row on through the blocks that other rows hold."""
        inherited = row.source.blocks[: self._inheritable(row) // BLOCK] if row.source else []
        for index in range(row.computed // BLOCK, row.reusable // BLOCK if self._shared or inherited else 0):
            block = inherited[index] if index < len(inherited) else self._shared.get(row.key(index))
            if block is None:
                return
            self._holders[block] += 1
            self._drop(row.blocks[index : index + 1])
            row.blocks[index : index + 1] = [block]
            row.advance((index + 1) * BLOCK, reused=True)

    def take_over(self, row: Row) -> None:
        """Copies what `share` has left of the source's state: a part of one block."""
        if row.source and (stop := self._inheritable(row)) > row.computed:
            index, count = divmod(stop, BLOCK)
            self._view(row, index, count).copy_(self._view(row.source, index, count))
            self._advance(row, stop, reused=True)
        row.source = None

    def _inheritable(self, row: Row) -> int:
        return min(row.source.computed, row.inherits, row.reusable) if row.source else 0

    def restore(self, row: Row, most: int) -> int:
        """Moves the row on through at most this many of the cache's blocks. Returns how many there were."""
        restored = 0
        while self.cache and restored < most and row.computed < row.reusable:
            index, known = divmod(row.computed, BLOCK)
            lengths = range(min(BLOCK, row.goal - index * BLOCK), known, -1)
            found = (self.cache.get(row.key(index, length)) for length in lengths)
            state = next((state for state in found if state is not None), None)
            if state is None:
                break
            self._view(row, index, state.shape[2]).copy_(state)
            self._advance(row, min(index * BLOCK + state.shape[2], row.reusable), reused=True)
            restored += 1
            if state.shape[2] < BLOCK:
                break
        return restored

    def commit(self, row: Row, stop: int) -> None:
        """Records that a pass has written the row's state up to `stop`."""
        ends_prompt = stop == len(row.ids) and stop - row.computed > 1
        self._advance(row, stop, reused=False)
        if ends_prompt and stop % BLOCK:
            self._save(row, stop // BLOCK)

    def rewind(self, row: Row, position: int) -> None:
        """Forgets the state from `position` on, and the rest of its block, which other rows may hold."""
        kept = min(position, row.computed) // BLOCK
        self._drop(row.blocks[kept:])
        del row.blocks[kept:]
        row.computed = kept * BLOCK

    def release(self, row: Row) -> None:
        for index in reversed(range(blocks_for(row.computed))):  # so that the cache evicts a row from its end
            self._save(row, index)
        self.rewind(row, 0)

    def slots(self, rows: Sequence[Row], positions: Tensor) -> Tensor:
        """Where these positions [rows, any] of the rows lie along the state's token axis."""
        longest = max(len(row.blocks) for row in rows)
        table = torch.tensor([row.blocks + [0] * (longest - len(row.blocks)) for row in rows])
        return (table.gather(1, positions // BLOCK) * BLOCK + positions % BLOCK).to(self.state.device)

    def read(self, row: Row, start: int, stop: int) -> Tensor:
        """A copy, as [layers, 2, kv heads, tokens, d]."""
        [slots] = self.slots([row], torch.arange(start, stop)[None])
        return self.state[:, :, slots].transpose(2, 3).contiguous()

    def _advance(self, row: Row, stop: int, reused: bool) -> None:
        completed = range(row.computed // BLOCK, stop // BLOCK if self.cache else 0)
        row.advance(stop, reused)
        for index in completed:
            if (key := row.key(index)) not in self._shared:
                self._shared[key], self._key_of[row.blocks[index]] = row.blocks[index], key
            self._save(row, index)

    def _save(self, row: Row, index: int) -> None:
        if self.cache and index < self.cache.capacity:  # or a long row would evict its own start
            count = min(BLOCK, row.computed - index * BLOCK)
            self.cache.put(row.key(index, count), self._view(row, index, count))

    def _view(self, row: Row, index: int, count: int) -> Tensor:
        return self.state.narrow(2, row.blocks[index] * BLOCK, count)

    def _drop(self, blocks: list[int]) -> None:
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                self._free.append(block)
                if key := self._key_of.pop(block, None):
                    del self._shared[key]
