"""One row of tokens, and the names of its blocks of state."""

import hashlib
import struct

BLOCK = 16  # tokens. This and `Row.key` are part of the disk cache's format


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


class Row:
    def __init__(self, ids: list[int], salt: str = "") -> None:
        self.ids = ids
        self.blocks: list[int] = []  # its places in the store
        self.computed = 0  # the tokens whose state is there
        self.needs_logits = False  # so its last token must run, whatever is cached
        self.deferred = False  # nothing waits for it yet, so it runs in whole blocks, which the cache may have
        self.reused = 0  # the prompt's tokens that it did not have to compute
        self._unseen = range(len(ids))  # the prompt's tokens that it has neither computed nor reused
        self._chain = [hashlib.sha256(salt.encode()).digest()]  # then the key of each full block

    @property
    def goal(self) -> int:
        return len(self.ids) // BLOCK * BLOCK if self.deferred else len(self.ids)

    @property
    def pending(self) -> int:
        return max(0, self.goal - self.computed)

    @property
    def reusable(self) -> int:
        return self.goal - self.needs_logits

    def key(self, index: int, count: int = BLOCK) -> bytes:
        """Names the first `count` tokens of block `index`, with all the tokens before them and the salt."""
        while len(self._chain) <= index + (count == BLOCK):
            self._chain.append(self._digest(len(self._chain) - 1, BLOCK))
        return self._chain[index + 1] if count == BLOCK else self._digest(index, count)

    def key_up_to(self, index: int, stop: int) -> bytes:
        return self.key(index, min(BLOCK, stop - index * BLOCK))

    def advance(self, stop: int, reused: bool) -> None:
        unseen = range(max(stop, self._unseen.start), self._unseen.stop)
        self.reused += reused * (len(self._unseen) - len(unseen))
        self.computed, self._unseen = stop, unseen

    def delete(self, start: int, stop: int) -> None:
        del self.ids[start:stop]
        del self._chain[start // BLOCK + 1 :]

    def _digest(self, index: int, count: int) -> bytes:
        tokens = struct.pack(f"<{count}i", *self.ids[index * BLOCK : index * BLOCK + count])
        return hashlib.sha256(self._chain[index] + tokens).digest()
