"""Admits requests by the memory that they need. The key that holds the least goes first."""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from baton.errors import invalid
from baton.fairness.share import ANYONE, Share

# Memory cannot be taken back from a request. So a key that holds some leaves this part free for keys that hold none.
_HEADROOM = 1 / 8


@dataclass(eq=False)
class _Claim:
    share: Share
    lane: Hashable
    sort_key: float
    size: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class MemoryBudget:
    def __init__(self, size: int) -> None:
        self.free = self._size = size
        self._waiting: dict[Share, list[_Claim]] = {}
        self._held = Counter[Share]()  # bytes
        self._running = Counter[tuple[Share, Hashable]]()  # the granted claims of each lane
        self._turns = itertools.count(1)
        self._last_turn = Counter[Share]()

    @asynccontextmanager
    async def reserve(
        self, size: int, sort_key: float, share: Share = ANYONE, lane: Hashable = None
    ) -> AsyncIterator[Callable[[int], None]]:
        """Waits for these bytes and holds them during the block. Yields a function that lowers the amount held."""
        if size > self._size:
            problem = f"needs up to {size} bytes, and the DiT worker's request_memory is {self._size}"
            raise invalid("request", f"{problem}; lower n, max_tokens, the prompt's length or the input images' size")
        claim = _Claim(share, lane, sort_key, size)
        self._waiting.setdefault(share, []).append(claim)
        try:
            self._grant()
            await claim.granted.wait()
            yield partial(self._shrink, claim)
        finally:
            if claim.granted.is_set():
                self._running[share, lane] -= 1
                self._hold(share, -claim.size)
            else:
                self._stop_waiting(claim)
            self._grant()

    def _shrink(self, claim: _Claim, size: int) -> None:
        if size < claim.size:
            self._hold(claim.share, size - claim.size)
            claim.size = size
            self._grant()

    def _grant(self) -> None:
        """No claim passes the next one, or small requests could starve a large one."""
        while self._waiting and self._fits(claim := self._next()):
            self._stop_waiting(claim)
            self._hold(claim.share, claim.size)
            self._running[claim.share, claim.lane] += 1
            self._last_turn[claim.share] = next(self._turns)
            claim.granted.set()

    def _next(self) -> _Claim:
        """Among a key's own claims, those of a lane with nothing running go first."""
        share = min(self._waiting, key=lambda share: (self._held[share] / share.weight, self._last_turn[share]))
        return min(self._waiting[share], key=lambda claim: (self._running[share, claim.lane] > 0, claim.sort_key))

    def _fits(self, claim: _Claim) -> bool:
        leaves_headroom = claim.share != ANYONE and self._held[claim.share]
        return claim.size <= self.free - (self._size * _HEADROOM if leaves_headroom else 0)

    def _hold(self, share: Share, size: int) -> None:
        self._held[share] += size
        self.free -= size

    def _stop_waiting(self, claim: _Claim) -> None:
        self._waiting[claim.share].remove(claim)
        if not self._waiting[claim.share]:
            del self._waiting[claim.share]
