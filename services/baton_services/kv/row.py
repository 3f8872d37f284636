"""One sequence of tokens, with its block table and the cache keys of its blocks."""

import hashlib
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from baton_services.kv.features import Placeholder

BLOCK_SIZE = 16  # tokens. This and `Row.key` are part of the disk cache's format


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


@dataclass(frozen=True)
class LoraSelection:
    """The adapters that a request uses in this stage."""

    scales: dict[str, float] = field(default_factory=dict)
    identity: bytes = b""  # a hash of their weights and scales


NO_LORAS = LoraSelection()


class Row:
    """One token sequence. A request has one, or two with classifier-free guidance."""

    def __init__(
        self, ids: list[int], salt: str = "", features: Sequence[Placeholder] = (), loras: LoraSelection = NO_LORAS
    ) -> None:
        self.ids = ids
        self.draft: list[int] = []  # guesses at the next tokens, which only the pass under way reads
        self.features = features  # in order
        self.scales = loras.scales
        self.position_ids: list[list[int]] | None = None  # see `Prompt.places`
        self.source: Row | None = None  # a row that it continues, and whose state it may take over
        self.num_inherited_tokens = 0  # the length of the prefix that it shares with `source`
        # The first token whose hidden state is still needed; it must run even if cached.
        self.hidden_from: int | None = None
        self.block_table: list[int] = []  # the store's block for each BLOCK_SIZE tokens
        self.num_computed_tokens = 0  # the tokens whose state is in the store
        self.needs_logits = False  # if so, its last token must run even if cached
        self.deferred = False  # nothing needs it yet, so it runs only whole blocks, which may be cached
        self.num_cached_tokens = 0  # the prompt's tokens that it did not have to compute
        self._unseen = range(len(ids))  # the prompt's tokens that it has neither computed nor reused
        self.root = hashlib.sha256(salt.encode()).digest()  # hashes what a key depends on beside tokens and model
        if loras.identity:
            self.root = hashlib.sha256(self.root + loras.identity).digest()
        self._chain = [self.root]  # then the key of each full block

    @property
    def target_length(self) -> int:
        """The number of tokens that should be computed by now."""
        return self.chunk_end(len(self.ids) // BLOCK_SIZE * BLOCK_SIZE) if self.deferred else len(self.ids)

    @property
    def pending(self) -> int:
        """The number of tokens that are left to compute."""
        return max(0, self.target_length - self.num_computed_tokens)

    @property
    def max_cached_tokens(self) -> int:
        """The longest prefix that may come from a cache. Tokens whose outputs are needed must run."""
        limit = self.target_length - 1 if self.needs_logits else self.target_length
        return limit if self.hidden_from is None else min(limit, self.hidden_from)

    def slot(self, position: int) -> int:
        """The token's place along the store's token axis."""
        return self.block_table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE

    def features_in(self, start: int, stop: int) -> Iterator[Placeholder]:
        return (placeholder for placeholder in self.features if placeholder.start < stop and start < placeholder.stop)

    def chunk_end(self, stop: int) -> int:
        """Moves `stop` to the end of any image that it falls in.

        An image's tokens attend to later ones, so a chunk cannot end inside it.
        """
        for placeholder in self.features:
            if placeholder.bidirectional.start < stop < placeholder.bidirectional.stop:
                return placeholder.stop
        return stop

    def key(self, index: int, count: int = BLOCK_SIZE) -> bytes:
        """The cache key of the first `count` tokens of block `index`.

        It also covers all earlier tokens and the root.
        """
        is_full = count == BLOCK_SIZE
        full_blocks = index + 1 if is_full else index
        while len(self._chain) <= full_blocks:
            self._chain.append(self._digest(len(self._chain) - 1, BLOCK_SIZE))
        return self._chain[full_blocks] if is_full else self._digest(index, count)

    def key_up_to(self, index: int, stop: int) -> bytes:
        return self.key(index, min(BLOCK_SIZE, stop - index * BLOCK_SIZE))

    def advance(self, stop: int, reused: bool) -> None:
        """Records that the state up to `stop` is in the store. `reused` says that it was not computed for this row."""
        unseen = range(max(stop, self._unseen.start), self._unseen.stop)
        if reused:
            self.num_cached_tokens += len(self._unseen) - len(unseen)
        self.num_computed_tokens = stop
        self._unseen = unseen

    def delete(self, start: int, stop: int) -> None:
        del self.ids[start:stop]
        del self._chain[start // BLOCK_SIZE + 1 :]
        if self.hidden_from is not None and self.hidden_from > start:
            self.hidden_from = max(start, self.hidden_from - (stop - start))

    def _digest(self, index: int, count: int) -> bytes:
        tokens = struct.pack(f"<{count}i", *self.ids[index * BLOCK_SIZE : index * BLOCK_SIZE + count])
        features = self.features_in(index * BLOCK_SIZE, index * BLOCK_SIZE + count)
        named = b"".join(
            placeholder.feature.identity + struct.pack("<2i", placeholder.start, placeholder.stop)
            for placeholder in features
        )
        return hashlib.sha256(self._chain[index] + tokens + named).digest()
