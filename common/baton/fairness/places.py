"""A limit on the requests in flight, which one key cannot use to shut out another."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from baton.errors import overloaded
from baton.fairness.share import Share

_MAX_OVERDRAFT = 2  # times the capacity


class Places:
    """One key may take all the places. Another is then let in beyond the capacity, up to its share of it.

    The first key is refused until the excess has drained, so no request that was accepted has to be dropped.
    """

    def __init__(self) -> None:
        self.taken = 0
        self._held = Counter[Share]()

    def held_by(self, share: Share) -> int:
        return self._held[share]

    def has_room(self, share: Share, capacity: float) -> bool:
        held = self._held[share]
        if self.taken < capacity or not held:
            return True
        own_capacity = capacity * share.weight / sum(holder.weight for holder in self._held)
        return held + 1 <= own_capacity and self.taken < _MAX_OVERDRAFT * capacity

    def check_room(self, share: Share, capacity: float, when_full: str) -> None:
        if not self.has_room(share, capacity):
            raise overloaded(when_full)

    @contextmanager
    def take(self, share: Share, capacity: float, when_full: str) -> Iterator[None]:
        self.check_room(share, capacity, when_full)
        self.taken += 1
        self._held[share] += 1
        try:
            yield
        finally:
            self.taken -= 1
            self._held[share] -= 1
            if not self._held[share]:
                del self._held[share]
