"""The step loop that both stages share.

One thread owns the device and runs `Engine.run`. An RPC handler on the event loop submits a job and reads its
outbox. Jobs join and leave only between steps, and all leave through `_retire`, however they end.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import grpc
import structlog
import torch

from baton.errors import BatonError
from baton.v1.gateway_pb2 import StageTiming
from baton_services.device import Cores

log = structlog.get_logger()

OUTBOX_EVENTS = 8  # a job with this many unread events sits steps out

Event = TypeVar("Event")


class Job(Generic[Event]):
    """All that one request owns in a worker."""

    def __init__(self) -> None:
        self.outbox: deque[Event] = deque()
        self.finished = False
        self.error: BatonError | None = None
        self.steps_run = 0
        self.queue_s = 0.0
        self.admitted_at = 0.0
        self.ended_at = 0.0

    def finish(self, error: BatonError | None = None) -> None:
        self.error, self.ended_at = error, time.perf_counter()
        self.finished = True  # last, since the handler reads it without a lock

    def release(self) -> None:
        """Drops the job's tensors."""
        raise NotImplementedError

    def timing(self, stage: str) -> StageTiming:
        return StageTiming(stage=stage, queue_s=self.queue_s, run_s=self.ended_at - self.admitted_at)


J = TypeVar("J", bound=Job[Any])


class _PassFailed(Exception):
    def __init__(self, jobs: Sequence[object]) -> None:
        super().__init__(f"a pass over {len(jobs)} of the batch's jobs failed")
        self.jobs = jobs


@contextmanager
def affecting(jobs: Sequence[Job[Any]]) -> Iterator[None]:
    """Inside a step: an exception in this block fails these jobs, and not the whole batch."""
    try:
        yield
    except Exception as error:
        raise _PassFailed(jobs) from error


class _Ticket(Generic[J]):
    """A job's place in the engine, and the way to wake its handler."""

    def __init__(self, job: J) -> None:
        self.job = job
        self.submitted_at = time.perf_counter()
        self.abandoned = False
        self.news = asyncio.Event()
        self.loop = asyncio.get_running_loop()
        self.log = log.bind(**structlog.contextvars.get_contextvars())


class Engine(Generic[J]):
    def __init__(self, step: Callable[[list[J]], None], max_batch: int, cores: Cores) -> None:
        self._step = step
        self._max_batch = max_batch
        self._cores = cores
        self._changed = threading.Condition()  # guards the two lists
        self._waiting: deque[_Ticket[J]] = deque()
        self._running: list[_Ticket[J]] = []
        self._stopped = False

    @property
    def running(self) -> int:
        return len(self._running)

    @contextmanager
    def submit(self, job: J) -> Iterator[AsyncIterator[Any]]:
        """Gives the job's events. Leaving the block early ends the job before the next step."""
        ticket = _Ticket(job)
        with self._changed:
            self._waiting.append(ticket)
            self._changed.notify()
        try:
            yield self._events(ticket)
        finally:
            with self._changed:
                ticket.abandoned = True
                if ticket in self._waiting:
                    self._waiting.remove(ticket)
                self._changed.notify()

    async def _events(self, ticket: _Ticket[J]) -> AsyncIterator[Any]:
        job, finished = ticket.job, False
        while not finished:
            await ticket.news.wait()
            ticket.news.clear()
            finished = job.finished
            while job.outbox:
                event = job.outbox.popleft()
                if len(job.outbox) >= OUTBOX_EVENTS - 1:
                    with self._changed:
                        self._changed.notify()
                yield event
        if job.error:
            raise job.error

    def run(self) -> None:
        with torch.inference_mode():
            while batch := self._next_batch():
                self._cores.claim()
                try:
                    self._step([ticket.job for ticket in batch])
                except Exception as error:
                    for ticket in batch:
                        if not isinstance(error, _PassFailed) or ticket.job in error.jobs:
                            ticket.log.exception("step failed")
                            ticket.job.finish(BatonError(grpc.StatusCode.INTERNAL, "a step failed; see the log"))
                for ticket in batch:
                    if ticket.job.outbox or ticket.job.finished:
                        ticket.loop.call_soon_threadsafe(ticket.news.set)

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def _next_batch(self) -> list[_Ticket[J]]:
        with self._changed:
            while not self._stopped:
                self._retire()  # first, so that waiting jobs can have the places
                self._admit()
                if batch := [ticket for ticket in self._running if len(ticket.job.outbox) < OUTBOX_EVENTS]:
                    return batch
                self._cores.release()
                self._changed.wait()
        return []

    def _retire(self) -> None:
        for ticket in [ticket for ticket in self._running if ticket.abandoned or ticket.job.finished]:
            ticket.job.release()
            if ticket.abandoned:
                ticket.job.outbox.clear()
            ticket.log.debug("job left the batch", steps_run=ticket.job.steps_run)
            self._running.remove(ticket)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._max_batch:
            ticket = self._waiting.popleft()
            ticket.job.admitted_at = time.perf_counter()
            ticket.job.queue_s += ticket.job.admitted_at - ticket.submitted_at
            self._running.append(ticket)
