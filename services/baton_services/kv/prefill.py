"""Chunked prefill: chooses the tokens that one step computes."""

from collections.abc import Sequence

from baton_services.kv.forward import Span
from baton_services.kv.row import BLOCK_SIZE, Row, blocks_for
from baton_services.kv.store import KvStore

# Prompt tokens in one step: enough to keep the device busy, and few enough that running streams keep flowing.
CHUNK_TOKENS = {"cpu": 256, "cuda": 2048}
_SHORT_TOKENS = 64  # a row with this few left may exceed the budget by a chunk, so as not to wait behind a long one


class StepBudget:
    """Hands out a step's prompt tokens to the rows in the order in which they ask. A decoded token is free."""

    def __init__(self, store: KvStore) -> None:
        self._store = store
        self._chunk = self._left = CHUNK_TOKENS["cpu" if store.state.is_cpu else "cuda"]
        self._scheduled_keys: set[bytes] = set()  # the blocks that this step computes; other rows wait for them

    def can_move(self, rows: Sequence[Row]) -> bool:
        """Whether any of the rows can advance in this step, or none needs to."""
        for row in rows:
            self._store.share(row)
        return any(map(self._allowance, rows)) or not any(row.pending for row in rows)

    def take(self, rows: Sequence[Row]) -> list[Span]:
        """Allocates the rows' blocks and returns the spans to compute. The store must have room for the rows."""
        spans = []
        for row in rows:
            self._store.share(row)
            self._store.reserve(row)
            self._store.copy_inherited(row)
            if row.pending > 1:
                self._left -= self._store.restore(row, self._allowance(row))  # a block takes about a token's time
            if count := min(row.pending, self._allowance(row)):
                stop = row.chunk_end(row.num_computed_tokens + count)
                count = stop - row.num_computed_tokens
                spans.append(Span(row, row.num_computed_tokens, stop))
                if count > 1:
                    self._left -= count
                    if self._store.cache:
                        blocks = range(row.num_computed_tokens // BLOCK_SIZE, blocks_for(stop))
                        self._scheduled_keys.update(row.key_up_to(index, row.target_length) for index in blocks)
        return spans

    def _allowance(self, row: Row) -> int:
        """The most tokens that the row may compute in this step."""
        if row.pending <= 1:
            return row.pending
        may_reuse = row.hidden_from is None or row.hidden_from > row.num_computed_tokens
        if self._scheduled_keys and may_reuse:
            next_key = row.key_up_to(row.num_computed_tokens // BLOCK_SIZE, row.target_length)
            if next_key in self._scheduled_keys:
                return 0
        overdraft = self._chunk if row.pending <= _SHORT_TOKENS else 0
        return max(0, self._left + overdraft)
