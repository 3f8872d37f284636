"""A launcher's worker processes, and what they take of the devices."""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import IO, Any

from baton.config.settings import SharedTable, Stack, WorkerSettings, listed_gpus
from baton.errors import unusable
from baton.launch.children import STOP_TIMEOUT_S, Child
from baton.launch.placement import Wanted

_SPARE_SLOTS = 256  # for workers that start later
_SHARED_OUT = {"cache_size", "first_gpu"}  # these depend on the stack's other workers


@dataclass(eq=False)
class LocalWorker:
    alias: str
    stage: str
    settings: WorkerSettings
    slot: int  # in the busy table; it also numbers the metrics port
    child: Child
    memory_table: IO[bytes]  # open for as long as a restart may read it
    has_room: bool  # it may read its weights
    address: str = ""
    needs: dict[str, int] | None = None  # bytes by device, once it has planned
    has_served: bool = False
    kill_at: float | None = None  # once it has been told to stop

    def is_like(self, stage: str, settings: WorkerSettings) -> bool:
        own, other = (each.model_dump(exclude=_SHARED_OUT) for each in (self.settings, settings))
        return stage == self.stage and own == other

    def stop_soon(self) -> None:
        """It never blocks, so call it repeatedly until the process has ended."""
        if self.kill_at is None:
            self.kill_at = time.monotonic() + STOP_TIMEOUT_S
            self.child.process.send_signal(self.child.stop_signal)
        elif time.monotonic() > self.kill_at:
            self.child.process.kill()

    def grant_room(self) -> None:
        self.has_room = True
        self.child.send({})


def needs_of(workers: Iterable[LocalWorker]) -> Counter[str]:
    return sum((Counter(worker.needs) for worker in workers), Counter())


class LocalWorkers:
    def __init__(self, stack: Stack, wanted_count: int) -> None:
        self.all: list[LocalWorker] = []
        self._stack = stack
        self._capacity: dict[str, int] = {}  # what each device in use had free before any of these took from it
        self._slots = wanted_count + _SPARE_SLOTS
        self._busy_table = tempfile.TemporaryFile()  # noqa: SIM115  # see `baton_services.runtime.device.CoreShare`
        self._busy_table.truncate(self._slots)

    def start(self, wanted: Sequence[Wanted], staying: Sequence[LocalWorker] | None = None) -> list[LocalWorker]:
        """Starts workers that plan their memory together.

        With `staying`, they plan for all that those workers leave of the devices, and then wait for `grant_room`.
        """
        if len(self.all) + len(wanted) > self._slots:
            raise unusable(f"replicas: this launcher runs {self._slots} workers at most; restart it for more")
        self._capacity = {device: size for device, size in self._capacity.items() if device in needs_of(self.all)}
        table = tempfile.TemporaryFile()  # noqa: SIM115
        started: list[LocalWorker] = []
        for row, (alias, stage, settings) in enumerate(wanted):
            slot = min(set(range(self._slots)) - {worker.slot for worker in self.all})
            own: dict[str, Any] = {"cores": (self._busy_table.fileno(), slot)}
            own["memory_table"] = SharedTable(descriptor=table.fileno(), slot=row, slots=len(wanted))
            if (first := self._stack.metrics_port) is not None:
                own["metrics_host"] = self._stack.host
                own["metrics_port"] = first + 1 + slot if first else 0  # 0 takes a free port
            if staying is not None:
                taken = needs_of(staying)
                own["device_capacity"] = {
                    device: max(1, size - taken[device]) for device, size in self._capacity.items()
                }
                own["wait_for_room"] = True
                own["first_gpu"] = _first_free_gpu(settings, [*staying, *started])
            descriptors = (self._busy_table.fileno(), table.fileno())
            child = Child(["worker", settings.kind], settings.model_copy(update=own), descriptors)
            started.append(LocalWorker(alias, stage, settings, slot, child, table, has_room=staying is None))
            self.all.append(started[-1])
        return started

    def record_report(self, worker: LocalWorker, report: Mapping[str, Any]) -> None:
        worker.address = report.get("address", worker.address)
        if "needs" in report:
            worker.needs = report["needs"]
            self._capacity = report["free"] | self._capacity
            if report.get("wait") and worker.has_room:  # it has been restarted
                worker.grant_room()

    def short_devices(self, new: Sequence[LocalWorker], beside: Iterable[LocalWorker]) -> set[str]:
        """The devices on which the new workers do not fit beside the others."""
        total = needs_of([*new, *beside])
        limits = [worker.settings.device_memory for worker in new if worker.settings.device_memory]
        return {device for device in needs_of(new) if total[device] > min([self._capacity[device], *limits])}

    def mark_idle(self, worker: LocalWorker) -> None:
        """A process that was killed leaves its busy threads in the table."""
        os.pwrite(self._busy_table.fileno(), b"\0", worker.slot)

    def remove(self, worker: LocalWorker) -> None:
        worker.child.stop()
        self.mark_idle(worker)
        self.all.remove(worker)

    def close(self) -> None:
        try:
            while self.all:
                self.remove(self.all[-1])
        finally:
            self._busy_table.close()


def _first_free_gpu(settings: WorkerSettings, others: Sequence[LocalWorker]) -> int:
    """The start of the first run of GPUs that the others have not been given."""
    taken: set[int] = set()
    for worker in others:
        own = worker.child.settings
        assert isinstance(own, WorkerSettings)
        if own.device != "cpu":
            taken.update(listed_gpus(own.device) or range(own.first_gpu, own.first_gpu + own.world_size))
    return next(first for first in count() if taken.isdisjoint(range(first, first + settings.world_size)))
