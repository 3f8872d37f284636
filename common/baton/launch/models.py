"""A model under a launcher: the version that is served, and the one that is to replace it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from baton.config.settings import ModelSettings, StageSettings
from baton.launch.messages import ModelUse, Version
from baton.launch.placement import Wanted
from baton.launch.workers import LocalWorker

_numbers = count(1)


@dataclass(eq=False)
class LocalVersion:
    settings: ModelSettings
    wanted: list[Wanted]
    number: int = field(default_factory=lambda: next(_numbers))
    workers: list[LocalWorker] = field(default_factory=list)  # empty while it is not loaded
    due_at: float | None = None  # since when it has been waiting for its turn to start
    started_at: float = 0
    loaded_at: float | None = None  # when the gateway found all its workers ready
    failures: int = 0
    problem: str = ""

    @property
    def on_demand(self) -> bool:
        return self.settings.idle_seconds is not None

    @property
    def is_listening(self) -> bool:
        return len(self.workers) == len(self.wanted) and all(worker.address for worker in self.workers)

    def take_over(self, running: Sequence[LocalWorker]) -> list[Wanted]:
        """Takes those of the running workers whose settings it shares. Returns the ones that are left to start."""
        missing = []
        for alias, stage, settings in self.wanted:
            alike = (worker for worker in running if worker not in self.workers and worker.is_like(stage, settings))
            if worker := next(alike, None):
                self.workers.append(worker)
            else:
                missing.append(Wanted(alias, stage, settings))
        return missing

    def unload(self) -> None:
        """The launcher stops the workers once the gateway has finished with them."""
        self.workers, self.loaded_at, self.due_at = [], None, None

    def for_gateway(self) -> Version:
        workers = self.workers if self.is_listening else []
        stages = dict(self.settings.stages)
        for _, stage, _ in self.wanted:
            stages[stage] = StageSettings(addresses=tuple(own.address for own in workers if own.stage == stage))
        return Version(
            number=self.number,
            settings=self.settings.model_copy(update={"stages": stages}),
            launched=tuple(worker.address for worker in workers),
            failures=self.failures,
            problem=self.problem,
        )


@dataclass(eq=False)
class LocalModel:
    alias: str
    current: LocalVersion
    next: LocalVersion | None = None
    is_busy: bool = False
    used_at: float = field(default_factory=time.monotonic)
    _arrivals: int = 0

    @property
    def versions(self) -> list[LocalVersion]:
        return [self.current, self.next] if self.next else [self.current]

    @property
    def has_had_its_turn(self) -> bool:
        """A busy model stays for as long as it took to load, so two that take turns serve half the time at least."""
        own = self.current
        if own.loaded_at is None or self.next:
            return False
        return not self.is_busy or time.monotonic() - own.loaded_at >= own.loaded_at - own.started_at

    @property
    def has_idled_too_long(self) -> bool:
        limit = self.current.settings.idle_seconds
        return limit is not None and not (self.is_busy or self.next) and time.monotonic() - self.used_at >= limit

    def note(self, use: ModelUse) -> None:
        self.is_busy = bool(use.running or use.waiting)
        if self.is_busy or use.arrivals != self._arrivals:
            self.used_at, self._arrivals = time.monotonic(), use.arrivals

    def for_gateway(self) -> tuple[Version, ...]:
        """The gateway hears of the next version once all its workers listen, or at once if it stays unloaded."""
        upcoming = self.next
        if upcoming and upcoming.due_at is None and (upcoming.is_listening or not upcoming.workers):
            return self.current.for_gateway(), upcoming.for_gateway()
        return (self.current.for_gateway(),)
