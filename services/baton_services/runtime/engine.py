"""The step loop that both stages share.

One thread owns the device and runs `Engine.run`. An RPC handler on the event loop submits a job and reads its
outbox. Jobs join and leave only between steps, and all leave through `_retire`, however they end.
"""

import asyncio
import bisect
import math
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import grpc
import structlog
import torch

from baton.errors import BatonError
from baton.fairness.share import ANYONE, Share
from baton.telemetry import metrics, tracing
from baton.v1.gateway_pb2 import StageTiming
from baton_services.runtime.device import CoreShare
from baton_services.runtime.fair_queue import FairQueue, sort_key_for
from baton_services.runtime.faults import check_device, is_out_of_memory, out_of_memory

OUTBOX_EVENTS = 8  # a job with this many unread events is left out of steps

Event = TypeVar("Event")


class Job(Generic[Event]):
    """All that one request owns in a worker."""

    def __init__(self, priority: int) -> None:
        self.share = ANYONE
        self.priority = priority
        self.sort_key = sort_key_for(priority)
        self.lane: Hashable = None  # see `FairQueue`
        self.log = structlog.get_logger().bind(**structlog.contextvars.get_contextvars())
        self.outbox: deque[Event] = deque()
        self.finished = False
        self.error: BatonError | None = None
        self.steps_run = 0
        self.created_at = time.perf_counter()
        self._started_at = 0.0
        self._ended_at = 0.0

    @property
    def width(self) -> int:
        """What it could add to the next pass, in the stage's own unit."""
        return 1

    def start(self) -> None:
        self._started_at = self._started_at or time.perf_counter()

    def finish(self, error: BatonError | None = None) -> None:
        self.error, self._ended_at = error, time.perf_counter()
        self.finished = True  # last, since the handler reads it without a lock

    def fail(self) -> None:
        """Finishes the job with the exception that is being handled. Call it in an `except` block."""
        self.log.exception("step failed")
        unknown = BatonError(grpc.StatusCode.INTERNAL, "a step failed; see the log")
        self.finish(out_of_memory() if is_out_of_memory(sys.exception()) else unknown)

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        """An exception in the block fails this job, and not the rest of its batch."""
        try:
            yield
        except BatonError as error:
            self.finish(error)
        except Exception:
            self.fail()

    def release(self) -> None:
        """Frees the job's memory."""
        raise NotImplementedError

    def timing(self, stage: str) -> StageTiming:
        run_s = (self._ended_at or time.perf_counter()) - self._started_at
        return StageTiming(stage=stage, queue_s=self._started_at - self.created_at, run_s=run_s)

    def trace(self, work: str) -> None:
        """Records the job's spans. The RPC handler calls it when it is done with the job."""
        if self._started_at:
            tracing.phase("queue", self.created_at, self._started_at)
            tracing.phase(work, self._started_at, self._ended_at or time.perf_counter())


J = TypeVar("J", bound=Job[Any])


def run_bisecting(jobs: list[J], run: Callable[[list[J]], None]) -> None:
    """Runs the jobs as one batch. If that raises it retries in halves, so that a job fails only if it fails alone.

    When `run` raises, it must have left the jobs as they were.
    """
    try:
        return run(jobs)
    except Exception:
        if len(jobs) == 1:
            return jobs[0].fail()
    if jobs:  # outside the handler, whose traceback would keep the failed pass's tensors
        run_bisecting(jobs[: len(jobs) // 2], run)
        run_bisecting(jobs[len(jobs) // 2 :], run)


class _JobHandle(Generic[J]):
    """A submitted job, and the event that wakes its RPC handler."""

    def __init__(self, job: J) -> None:
        self.job = job
        self.abandoned = False
        self.updated = asyncio.Event()
        self.woken_at = -math.inf
        self.loop = asyncio.get_running_loop()


def _wake(handles: list[_JobHandle[J]]) -> None:
    for handle in handles:
        handle.updated.set()


class Engine(Generic[J]):
    def __init__(
        self, step: Callable[[list[J], list[J]], Mapping[J, int]], cores: CoreShare, device: torch.device
    ) -> None:
        """`step` gets the runnable jobs in the fair queue's order, and those whose outboxes are full.

        It returns its batch, with each job's part in it.
        """
        self.running = 0
        self.wake_interval_s = 0.0  # a handler is woken once in this time, unless its events pile up
        self._step = step
        self._queue = FairQueue()
        self._cores = cores
        self._device = device
        self._changed = threading.Condition()  # guards `_handles` and `_chores`
        self._handles: list[_JobHandle[J]] = []
        self._chores: list[tuple[Callable[[], None], Future[None]]] = []
        self._stopped = False

    @contextmanager
    def submit(self, job: J, share: Share = ANYONE) -> Iterator[AsyncIterator[Any]]:
        """Queues the job and yields its events. Leaving the block early ends the job before the next step."""
        job.share = share
        handle = _JobHandle(job)
        with self._changed:
            bisect.insort(self._handles, handle, key=lambda handle: handle.job.sort_key)
            self._changed.notify()
        try:
            yield self._events(handle)
        finally:
            with self._changed:
                handle.abandoned = True
                self._changed.notify()

    async def _events(self, handle: _JobHandle[J]) -> AsyncIterator[Any]:
        job, finished = handle.job, False
        while not finished:
            await handle.updated.wait()
            handle.updated.clear()
            finished = job.finished
            while job.outbox:
                event = job.outbox.popleft()
                if len(job.outbox) >= OUTBOX_EVENTS - 1:
                    with self._changed:
                        self._changed.notify()
                yield event
        if job.error:
            raise job.error

    async def between_steps(self, chore: Callable[[], None]) -> None:
        """Calls the function on the engine's thread. No step after it runs a job that was abandoned before it."""
        done = Future[None]()
        with self._changed:
            self._chores.append((chore, done))
            self._changed.notify()
        await asyncio.wrap_future(done)

    def run(self) -> None:
        with torch.inference_mode():
            while not self._stopped:
                self._run_once()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def _run_once(self) -> None:
        """Retires the jobs that have ended, then runs one step or waits until a job can run."""
        self._retire()
        if self._chores:
            self._do_chores()
        ready: list[_JobHandle[J]] = []
        stalled: list[_JobHandle[J]] = []
        with self._changed:
            if any(handle.abandoned for handle in self._handles):
                return
            for handle in self._handles:
                if len(handle.job.outbox) < OUTBOX_EVENTS:
                    ready.append(handle)
                else:
                    stalled.append(handle)
            if not ready:
                self.running = 0
                self._cores.release()
                self._changed.wait_for(
                    lambda: self._stopped or self._chores or any(map(self._needs_attention, self._handles))
                )
                return
        self._run_step([handle.job for handle in ready], [handle.job for handle in stalled])
        now = time.perf_counter()
        if updated := [handle for handle in ready if self._is_due(handle, now)]:
            for handle in updated:
                handle.woken_at = now
            updated[0].loop.call_soon_threadsafe(_wake, updated)

    def _is_due(self, handle: _JobHandle[J], now: float) -> bool:
        events = len(handle.job.outbox)
        has_waited = now - handle.woken_at >= self.wake_interval_s
        return handle.job.finished or events >= OUTBOX_EVENTS // 2 or (events > 0 and has_waited)

    def _do_chores(self) -> None:
        with self._changed:
            chores, self._chores = self._chores, []
        for chore, done in chores:
            if not done.set_running_or_notify_cancel():
                continue
            try:
                chore()
            except Exception as error:
                check_device(self._device)
                done.set_exception(error)
            else:
                done.set_result(None)

    def _run_step(self, ready: list[J], stalled: list[J]) -> None:
        self._cores.claim()
        started = time.perf_counter()
        try:
            batch = self._step(self._queue.order(ready), stalled)
        except Exception:
            batch = {}
            for job in ready:
                job.fail()
        if any(job.error for job in ready):
            check_device(self._device)  # before the handlers hear, so that failover takes the requests
        seconds = time.perf_counter() - started
        self._queue.charge(batch, seconds)
        self.running = len(batch)
        metrics.STEP_TIME.observe(seconds)
        metrics.BATCH_SIZE.observe(self.running)

    @staticmethod
    def _needs_attention(handle: _JobHandle[J]) -> bool:
        return handle.abandoned or len(handle.job.outbox) < OUTBOX_EVENTS

    def _retire(self) -> None:
        with self._changed:
            leaving = [handle for handle in self._handles if handle.abandoned or handle.job.finished]
            for handle in leaving:
                self._handles.remove(handle)
        for handle in leaving:  # without the lock, since this may copy state to the cache
            handle.job.release()
            if handle.abandoned:
                handle.job.outbox.clear()
            handle.job.log.debug("job left the batch", steps_run=handle.job.steps_run)
