"""Decides which adapters are on the device, and which requests must wait for room. It runs on the event loop.

A request pins all its adapters at once, before any is loaded, so two requests never each hold half of what they need.
The pinned ones always fit the budget together, so evicting the others always makes room for them.
"""

import asyncio
from collections import Counter, OrderedDict, deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

Sizes = Mapping[str, int]  # bytes, by an adapter's key


@dataclass(eq=False)
class _Waiter:
    sizes: Sizes
    admitted: asyncio.Event = field(default_factory=asyncio.Event)


class Pool:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.resident = OrderedDict[str, int]()  # sizes, the least recently used first
        self._pins = Counter[str]()
        self._pinned: dict[str, int] = {}  # sizes
        self._waiting: dict[str, deque[_Waiter]] = {}  # by caller, in the order of their turns

    @asynccontextmanager
    async def pin(self, sizes: Sizes, caller: str) -> AsyncIterator[None]:
        """Waits until there is room for these adapters, which must fit the budget, and keeps it for them.

        Callers take turns, and each one's requests go in order. Nobody passes a request that waits, or a stream of
        requests for a popular adapter could keep it waiting for ever.
        """
        waiter = _Waiter(sizes)
        self._waiting.setdefault(caller, deque()).append(waiter)
        try:
            self._admit()
            await waiter.admitted.wait()
            yield
        finally:
            if waiter.admitted.is_set():
                self._unpin(sizes)
            else:
                self._waiting[caller].remove(waiter)
                if not self._waiting[caller]:
                    del self._waiting[caller]
            self._admit()

    def has_room(self, sizes: Sizes) -> bool:
        """Whether these fit beside the pinned ones."""
        return sum({**self._pinned, **sizes}.values()) <= self.budget

    def make_room(self, size: int) -> list[str]:
        """Returns the adapters that must leave for a new one, which from now on are not resident."""
        excess, leaving = sum(self.resident.values()) + size - self.budget, []
        for key in [key for key in self.resident if key not in self._pins]:
            if excess <= 0:
                break
            excess -= self.resident.pop(key)
            leaving.append(key)
        return leaving

    def touch(self, key: str) -> None:
        if key in self.resident:
            self.resident.move_to_end(key)

    def _admit(self) -> None:
        while self._waiting:
            caller, queue = next(iter(self._waiting.items()))
            if not self.has_room(queue[0].sizes):
                return
            waiter = queue.popleft()
            self._pins.update(waiter.sizes.keys())
            self._pinned.update(waiter.sizes)
            waiter.admitted.set()
            del self._waiting[caller]
            if queue:
                self._waiting[caller] = queue

    def _unpin(self, sizes: Sizes) -> None:
        for key in sizes:
            self.touch(key)
            self._pins[key] -= 1
            if not self._pins[key]:
                del self._pins[key], self._pinned[key]
