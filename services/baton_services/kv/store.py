"""The key/value state of the rows that are running, in blocks of one allocation.

Rows with the same start share its full blocks. A block that no row holds is free at once: what outlives a request is
the prompt cache's copy, with all the ranks' heads. Only the engine thread calls any of this.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

from torch import Tensor

from baton_services.kv.graphs import DecodeGraphs
from baton_services.kv.pages import PagedState
from baton_services.kv.row import BLOCK_SIZE, Row, blocks_for
from baton_services.models.interfaces import SequenceModel, Stateful
from baton_services.runtime.faults import is_out_of_memory
from baton_services.transfer.copies import Download, upload


class PromptCache(Protocol):
    """Keeps the state [layers, 2, up to BLOCK tokens, kv heads, d] of blocks by their keys."""

    capacity: int  # in blocks

    def get(self, key: bytes) -> Tensor | None:
        """Returns the block's state, or None. The tensor is valid until the next `put`."""

    def touch(self, key: bytes) -> bool:
        """Marks the entry as the most recently used, and says whether it exists."""

    def put(self, key: bytes, state: Tensor) -> None:
        """Marks the entry as the most recently used, and copies the state in if it is missing."""

    def close(self) -> None: ...


def block_bytes(model: Stateful) -> int:
    return BLOCK_SIZE * model.kv_shape.values * model.dtype.itemsize


@contextmanager
def _if_memory_allows() -> Iterator[None]:
    """Ignores running out of memory in a copy to or from the cache, since the state can be computed again."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise


class KvStore:
    def __init__(self, model: SequenceModel, capacity: int, cache: PromptCache | None = None) -> None:
        self._ranks, self._heads = model.ranks, model.kv_shape.heads
        self.pages = model.ranks.call_and_keep(PagedState, model, capacity)
        self.state = self.pages.state  # this rank's
        self.graphs: DecodeGraphs | None = None  # they hold the state's address
        self.capacity = capacity
        self.cache = cache
        self._free = list(reversed(range(capacity)))  # a stack, so that untouched memory stays untouched
        self._ref_counts = [0] * capacity
        self._shared: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._saving: list[tuple[list[bytes], Download]] = []  # blocks on their way from a GPU to the cache
        # What this step has read for the cache, so that a hand-off need not gather it from the ranks again.
        self.just_saved: dict[Row, tuple[list[int], Tensor]] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def missing_blocks(self, rows: Iterable[Row]) -> int:
        """The number of blocks that these rows still need for their tokens."""
        return sum(blocks_for(len(row.ids) + len(row.draft)) - len(row.block_table) for row in rows)

    def freed_by(self, rows: Iterable[Row]) -> int:
        """The number of blocks that releasing these rows would free."""
        held = Counter(block for row in rows for block in row.block_table)
        return sum(count == self._ref_counts[block] for block, count in held.items())

    def reserve(self, row: Row) -> None:
        for _ in range(self.missing_blocks([row])):
            row.block_table.append(self._free.pop())
            self._ref_counts[row.block_table[-1]] = 1

    def drop_draft(self, row: Row) -> None:
        """Frees the blocks that only the draft needed."""
        row.draft, kept = [], blocks_for(len(row.ids))
        self._drop(row.block_table[kept:])
        del row.block_table[kept:]

    def share(self, row: Row) -> None:
        """Advances the row over the prefix blocks that other rows hold, by sharing them."""
        inherited = row.source.block_table[: self._inheritable(row) // BLOCK_SIZE] if row.source else []
        if not (self._shared or inherited):
            return
        for index in range(row.num_computed_tokens // BLOCK_SIZE, row.max_cached_tokens // BLOCK_SIZE):
            block = inherited[index] if index < len(inherited) else self._shared.get(row.key(index))
            if block is None:
                return
            self._ref_counts[block] += 1
            self._drop(row.block_table[index : index + 1])
            row.block_table[index : index + 1] = [block]
            row.advance((index + 1) * BLOCK_SIZE, reused=True)

    def copy_inherited(self, row: Row) -> None:
        """Copies the source row's last, partial block, which `share` cannot share."""
        if row.source and (stop := self._inheritable(row)) > row.num_computed_tokens:
            index, count = divmod(stop, BLOCK_SIZE)
            source, target = row.source.block_table[index] * BLOCK_SIZE, row.block_table[index] * BLOCK_SIZE
            self._ranks.call(PagedState.copy, self.pages, source, target, count)
            self._advance(row, stop, reused=True)
        row.source = None

    def _inheritable(self, row: Row) -> int:
        return min(row.source.num_computed_tokens, row.num_inherited_tokens, row.max_cached_tokens) if row.source else 0

    def restore(self, row: Row, max_blocks: int) -> int:
        """Advances the row by loading up to `max_blocks` from the prompt cache. Returns how many it found."""
        self._finish_saving()
        pieces: list[tuple[int, Tensor]] = []
        reached = row.num_computed_tokens
        while self.cache and len(pieces) < max_blocks and reached < row.max_cached_tokens:
            index, known = divmod(reached, BLOCK_SIZE)
            lengths = range(min(BLOCK_SIZE, row.target_length - index * BLOCK_SIZE), known, -1)
            found = (self.cache.get(row.key(index, length)) for length in lengths)
            state = next((state for state in found if state is not None), None)
            if state is None:
                break
            pieces.append((row.block_table[index] * BLOCK_SIZE, state))
            reached = min(index * BLOCK_SIZE + state.shape[2], row.max_cached_tokens)
            if state.shape[2] < BLOCK_SIZE:
                break
        if pieces:
            with _if_memory_allows():
                shares = [(slot, self._ranks.split(upload(state, self.state.device), 3)) for slot, state in pieces]
                self._ranks.call(PagedState.write, self.pages, shares)
                self._advance(row, reached, reused=True)
        return len(pieces)

    def commit(self, row: Row, stop: int) -> None:
        """Records that a pass has written the row's state up to `stop`."""
        ends_prompt = stop == len(row.ids) and stop - row.num_computed_tokens > 1
        self._advance(row, stop, reused=False)
        if ends_prompt and stop % BLOCK_SIZE:
            self._save(row, [stop // BLOCK_SIZE])

    def rewind(self, row: Row, position: int) -> None:
        """Forgets the state from `position` on, and the rest of its block, which other rows may hold."""
        kept = min(position, row.num_computed_tokens) // BLOCK_SIZE
        self.just_saved.pop(row, None)
        self._drop(row.block_table[kept:])
        del row.block_table[kept:]
        row.num_computed_tokens = kept * BLOCK_SIZE

    def release(self, row: Row) -> None:
        # Last block first, so that the cache evicts a row from its end.
        for index in reversed(range(blocks_for(row.num_computed_tokens))):
            self._save(row, [index])
            self._finish_saving()
        self.rewind(row, 0)

    def read(self, row: Row, start: int, stop: int) -> Tensor:
        """Returns a copy of the row's state, as [layers, 2, kv heads, tokens, d]."""
        positions, state = self.just_saved.pop(row, ([], None))
        if state is None or positions != list(range(start, stop)):
            state = self._read(row, range(start, stop))
        return state.transpose(2, 3).contiguous()

    def _read(self, row: Row, positions: Iterable[int]) -> Tensor:
        slots = [row.slot(position) for position in positions]
        return self._ranks.call_and_gather(3, self._heads, PagedState.read, self.pages, slots)

    def _advance(self, row: Row, stop: int, reused: bool) -> None:
        completed = range(row.num_computed_tokens // BLOCK_SIZE, stop // BLOCK_SIZE)
        row.advance(stop, reused)
        if not self.cache:
            return
        for index in completed:
            if (key := row.key(index)) not in self._shared:
                self._shared[key] = row.block_table[index]
                self._key_of[row.block_table[index]] = key
        self._save(row, completed)

    def _save(self, row: Row, indexes: Iterable[int]) -> None:
        """Starts copying these blocks of the row to the prompt cache. The indexes must ascend."""
        if not self.cache:
            return
        # Only as many blocks as the cache holds, or a long row would evict its own start.
        keys = {
            index: row.key_up_to(index, row.num_computed_tokens) for index in indexes if index < self.cache.capacity
        }
        if missing := [index for index, key in keys.items() if not self.cache.touch(key)]:
            positions: list[int] = []
            for index in missing:
                positions += range(index * BLOCK_SIZE, min((index + 1) * BLOCK_SIZE, row.num_computed_tokens))
            with _if_memory_allows():
                state = self._read(row, positions)
                self._saving.append(([keys[index] for index in missing], Download(state)))
                if len(positions) == BLOCK_SIZE:  # as in decoding. A prefill's would hold much memory
                    self.just_saved[row] = positions, state
        self._finish_saving(wait=False)

    def _finish_saving(self, wait: bool = True) -> None:
        while self.cache and self._saving and (wait or self._saving[0][1].done):
            keys, download = self._saving.pop(0)
            for key, state in zip(keys, download.wait().split(BLOCK_SIZE, dim=2), strict=True):
                self.cache.put(key, state)

    def _drop(self, blocks: list[int]) -> None:
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                self._free.append(block)
                if key := self._key_of.pop(block, None):
                    del self._shared[key]
