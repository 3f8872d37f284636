"""Start-time fair queueing: whoever has had the least time goes next."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Generic, TypeVar

Flow = TypeVar("Flow", bound=Hashable)


class VirtualClock(Generic[Flow]):
    """Counts each flow's seconds of service, divided by its weight.

    An idle flow saves up no time. It joins at the start of the last step, so it is owed that one step at most.
    """

    def __init__(self) -> None:
        self._now = 0.0
        self._ahead: dict[Flow, float] = {}  # the times of the flows that are past `_now`

    def order(self, flows: Iterable[Flow]) -> list[Flow]:
        """The least served first. Ties keep their order."""
        return sorted(flows, key=self._time_of)

    def charge(self, seconds: float, parts: Mapping[Flow, float], weight_of: Callable[[Flow], float]) -> None:
        """Divides a step's seconds between the flows that were in it, in proportion to their parts."""
        self._now = min(map(self._time_of, parts))
        total = sum(parts.values())
        for flow, part in parts.items():
            before, whole_step = self._time_of(flow), seconds / weight_of(flow)
            # A flow that fills spare room in others' steps never owes more than one step, or it would starve later.
            self._ahead[flow] = max(before, min(before + whole_step * part / total, self._now + whole_step))
        self._ahead = {flow: time for flow, time in self._ahead.items() if time > self._now}

    def _time_of(self, flow: Flow) -> float:
        return self._ahead.get(flow, self._now)
