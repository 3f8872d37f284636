"""A thread pool whose time is shared between keys."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from operator import attrgetter
from typing import Any, TypeVar

from baton.fairness.clock import VirtualClock
from baton.fairness.share import Share

Result = TypeVar("Result")


class FairExecutor:
    """A free thread takes the oldest call of the key that has had the least time."""

    def __init__(self, threads: int, name: str, initializer: Callable[[], None] | None = None) -> None:
        self._pool = ThreadPoolExecutor(threads, name, initializer)
        self._lock = threading.Lock()  # guards the two below
        self._waiting: dict[Share, deque[tuple[Future[Any], Callable[[], Any]]]] = {}
        self._clock = VirtualClock[Share]()

    async def run(self, share: Share, call: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._submit(share, call))

    def _submit(self, share: Share, call: Callable[[], Result]) -> Future[Result]:
        future = Future[Result]()
        with self._lock:
            self._waiting.setdefault(share, deque()).append((future, call))
        self._pool.submit(self._run_next)
        return future

    def _run_next(self) -> None:
        with self._lock:
            share = self._clock.order(self._waiting)[0]
            future, call = self._waiting[share].popleft()
            if not self._waiting[share]:
                del self._waiting[share]
        if not future.set_running_or_notify_cancel():
            return
        started = time.perf_counter()
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
        del future, call  # an error's traceback holds this frame, so they would last until a garbage collection
        with self._lock:
            self._clock.charge(time.perf_counter() - started, {share: 1}, attrgetter("weight"))
