"""Admits requests by the memory that they need, in queue order."""

import asyncio
import bisect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from baton.errors import invalid


@dataclass(eq=False)
class _Claim:
    sort_key: float
    size: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class MemoryBudget:
    def __init__(self, size: int) -> None:
        self.free = self._size = size
        self._waiting: list[_Claim] = []

    @asynccontextmanager
    async def reserve(self, size: int, sort_key: float) -> AsyncIterator[Callable[[int], None]]:
        """Waits for these bytes and holds them during the block. Yields a function that lowers the amount held."""
        if size > self._size:
            problem = f"needs up to {size} bytes, and the DiT worker's request_memory is {self._size}"
            raise invalid("request", f"{problem}; lower n, max_tokens or the prompt's length")
        claim = _Claim(sort_key, size)
        bisect.insort(self._waiting, claim, key=lambda claim: claim.sort_key)
        try:
            self._grant()
            await claim.granted.wait()
            yield partial(self._shrink, claim)
        finally:
            if claim.granted.is_set():
                self.free += claim.size
            else:
                self._waiting.remove(claim)
            self._grant()

    def _shrink(self, claim: _Claim, size: int) -> None:
        if size < claim.size:
            self.free += claim.size - size
            claim.size = size
            self._grant()

    def _grant(self) -> None:
        """Grants claims strictly in order, or small requests could starve a large one."""
        while self._waiting and self._waiting[0].size <= self.free:
            claim = self._waiting.pop(0)
            self.free -= claim.size
            claim.granted.set()
