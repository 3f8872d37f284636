"""How far workers have loaded: bars on a terminal, and a line in the log now and then anywhere else."""

import math
import sys
import time
from typing import Any

import structlog

log = structlog.get_logger()

_LINE_EVERY_S = 10


class LoadingBars:
    def __init__(self) -> None:
        self._bars: Any = None
        self._tasks: dict[object, Any] = {}
        self._logged_at: dict[object, float] = {}

    def show(self, worker: object, name: str, share: float) -> None:
        if sys.stderr.isatty():
            self._draw(worker, name, share)
        elif time.monotonic() - self._logged_at.get(worker, -math.inf) >= _LINE_EVERY_S:
            self._logged_at[worker] = time.monotonic()
            log.info("loading weights", worker=name, percent=round(100 * share))

    def close(self) -> None:
        if self._bars:
            self._bars.stop()
        self._bars, self._tasks = None, {}

    def _draw(self, worker: object, name: str, share: float) -> None:
        from rich import console, markup, progress  # slow to import

        if self._bars is None:
            self._bars = progress.Progress(console=console.Console(stderr=True), transient=True)
            self._bars.start()
        if worker not in self._tasks:
            self._tasks[worker] = self._bars.add_task(f"Loading {markup.escape(name)}", total=1)
        self._bars.update(self._tasks[worker], completed=share)
        if self._bars.finished:
            self.close()
