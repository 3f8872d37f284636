"""The order in which a stage serves its jobs.

Keys share the stage's time by weight. A key's jobs fall into lanes by their size, and its lanes share the key's time.
A lane is served by arrival and priority. So equal requests finish one after another, and a short one passes a long one.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Protocol, TypeVar

from baton.fairness.clock import VirtualClock
from baton.fairness.share import Share
from baton.v1.stage_pb2 import RunRequest

HEAD_START_S = 10  # for each point of priority. It is finite, so a job that has waited long enough beats any newcomer
_MAX_HALVINGS = 6  # each point of priority below its key's highest halves a lane's time, up to this often


class Queued(Protocol):
    share: Share
    priority: int
    lane: Hashable

    @property
    def width(self) -> int: ...


Q = TypeVar("Q", bound=Queued)


def share_of(plan: RunRequest) -> Share:
    return Share(plan.caller, plan.weight if plan.weight > 0 else 1)


def sort_key_for(priority: int) -> float:
    """The place in its lane of a request that arrives now. Lower goes first."""
    return time.perf_counter() - priority * HEAD_START_S


def size_class(amount: int) -> int:
    """Amounts in one class differ by less than a factor of 4."""
    return amount.bit_length() // 2


class FairQueue:
    def __init__(self) -> None:
        self._keys = VirtualClock[Share]()
        self._lanes: defaultdict[Share, VirtualClock[Hashable]] = defaultdict(VirtualClock)
        self._weights: dict[Share, dict[Hashable, float]] = {}  # of the lanes in the last order

    def order(self, jobs: Iterable[Q]) -> list[Q]:
        """Puts the least served key first, and each key's least served lane first. A lane keeps the given order."""
        queues: defaultdict[Share, defaultdict[Hashable, list[Q]]] = defaultdict(lambda: defaultdict(list))
        for job in jobs:
            queues[job.share][job.lane].append(job)
        self._weights = {share: _lane_weights(lanes) for share, lanes in queues.items()}
        ordered: list[Q] = []
        for share in self._keys.order(queues):
            for lane in self._lanes[share].order(queues[share]):
                ordered += queues[share][lane]
        return ordered

    def charge(self, batch: Mapping[Q, int], seconds: float) -> None:
        """Records a step that followed `order`. `batch` has each job's part in it."""
        parts: defaultdict[Share, Counter[Hashable]] = defaultdict(Counter)
        for job, part in batch.items():
            parts[job.share][job.lane] += part
        if not parts:
            return
        self._keys.charge(seconds, {share: own.total() for share, own in parts.items()}, attrgetter("weight"))
        for share, own in parts.items():
            self._lanes[share].charge(seconds, own, self._weights[share].__getitem__)


def _lane_weights(lanes: Mapping[Hashable, Sequence[Queued]]) -> dict[Hashable, float]:
    priorities = {lane: max(job.priority for job in jobs) for lane, jobs in lanes.items()}
    highest = max(priorities.values())
    return {lane: 0.5 ** min(highest - priority, _MAX_HALVINGS) for lane, priority in priorities.items()}


def heavier_keys(ordered: Sequence[Queued]) -> set[Share]:
    """The keys that sit out the first key's pass, since they have at least twice its work and would slow it as much.

    They are first in their own turn, and then fill the pass. Keys with like loads always share passes.
    """
    first = ordered[0].share
    if ordered[-1].share == first:
        return set()
    widths = Counter[Share]()
    for job in ordered:
        widths[job.share] += job.width
    return {share for share, width in widths.items() if share != first and width >= 2 * widths[first]}
