"""Keeps an upstream that only reads prompts from running far ahead of the DiT stage.

It would read all of a flood's prompts at once. That brings no picture sooner, and meanwhile other keys' requests would
share the upstream, this worker's event loop and the machine's cores with that work.
"""

import asyncio
import bisect
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from operator import attrgetter

from baton.v1.stage_pb2 import RunRequest
from baton_services.runtime.fair_queue import share_of
from baton_services.stages.dit.job import length_class

_BATCHES, _MIN_REQUESTS = 4, 32  # enough to keep the passes of both stages full


@dataclass(eq=False)
class _Place:
    sort_key: float
    is_near: asyncio.Event = field(default_factory=asyncio.Event)


class Lookahead:
    def __init__(self, max_batch: int) -> None:
        self._depth = max(_MIN_REQUESTS, _BATCHES * max_batch)
        self._lanes: dict[Hashable, list[_Place]] = {}  # each in the order in which it is served

    @asynccontextmanager
    async def near_front(self, plan: RunRequest, sort_key: float) -> AsyncIterator[None]:
        """Waits until the request is among the first of its lane, and keeps its place there during the block."""
        if not plan.HasField("upstream") or _picks_tokens(plan):  # that is slow, and its text streams meanwhile
            yield
            return
        sizes = tuple((size.width, size.height) for size in plan.dit.sizes)
        name = (share_of(plan), sizes, length_class(plan.dit))
        lane, place = self._lanes.setdefault(name, []), _Place(sort_key)
        bisect.insort(lane, place, key=attrgetter("sort_key"))
        try:
            self._wake_first(lane)
            await place.is_near.wait()
            yield
        finally:
            lane.remove(place)
            self._wake_first(lane)
            if not lane:
                del self._lanes[name]

    def _wake_first(self, lane: list[_Place]) -> None:
        for place in lane[: self._depth]:
            place.is_near.set()


def _picks_tokens(plan: RunRequest) -> bool:
    return bool(plan.ar.script) or (plan.HasField("upstream") and _picks_tokens(plan.upstream.plan))
