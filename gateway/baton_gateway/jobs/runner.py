"""Runs the jobs that the queue hands to this gateway, and gives those of dead gateways back to the queue."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar

import structlog

from baton.config.settings import GatewaySettings
from baton.errors import BatonError, summary, unavailable
from baton_gateway.api.endpoints import Endpoints
from baton_gateway.database import Database
from baton_gateway.jobs import rows
from baton_gateway.jobs.attempt import Attempt
from baton_gateway.jobs.outputs import Outputs
from baton_gateway.jobs.queue import Queue, attempt_of
from baton_gateway.jobs.webhooks import Webhooks

log = structlog.get_logger()

Result = TypeVar("Result")

_TICK_S = 1
_DEAD_TICKS = 6  # a gateway whose beat has stood still for so many of this one's is taken for dead
_START_S = 20
_RELEASE_S = 0.02  # by then the queue has counted a workflow out, and has room for the next


class Runner:
    def __init__(self, settings: GatewaySettings, database: Database, outputs: Outputs, endpoints: Endpoints) -> None:
        self.webhooks = Webhooks(settings, database)
        self.attempts: dict[tuple[str, int], tuple[Attempt, asyncio.Task[Any]]] = {}
        self.on_end: Callable[[str], None] = lambda job_id: None
        self._settings, self._database, self._outputs, self._endpoints = settings, database, outputs, endpoints
        self._thread = ThreadPoolExecutor(1, "queue")
        self._started = asyncio.Event()
        self._is_leaving = False
        self._beats: dict[str, int] = {}
        self._silences = Counter[str]()  # ticks since each gateway's beat last moved

    async def ready_queue(self) -> Queue:
        self._database.check_exists("jobs")
        if not self._started.is_set():
            await self._database.run(lambda _: None)  # says at once if it is away
            with suppress(TimeoutError):
                await asyncio.wait_for(self._started.wait(), _START_S)
        if not self._started.is_set():
            raise unavailable("the jobs' queue has not started yet; try again later")
        return self._queue

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        await self._database.open()
        await self._start_queue()
        self._started.set()
        async with asyncio.TaskGroup() as tasks:  # apart, so that one which waits holds up no beat
            for chore in (self._beat, self._recover, self._delete_expired, self.webhooks.call_due):
                tasks.create_task(_every_tick(chore))

    async def leave(self) -> None:
        """Lets the results that are being stored land. The other gateways then take over at once."""
        self._is_leaving = True
        if ending := [task for attempt, task in self.attempts.values() if attempt.is_ending]:
            await asyncio.wait(ending, timeout=_TICK_S)
        if self._started.is_set():
            with suppress(BatonError, TimeoutError):
                await asyncio.wait_for(self._database.run(rows.forget_gateways, [self._queue.gateway]), _TICK_S)

    async def _start_queue(self) -> None:
        url, engine = self._database.url, self._database.engine
        assert url
        while True:
            try:
                self._queue = await self._in_thread(Queue, url, engine, self._settings.job_concurrency, self._run_job)
                await self._database.persist(rows.beat, self._queue.gateway, {}, [])  # before it takes any job
                return await self._in_thread(self._queue.serve, self._endpoints.aliases)
            except Exception as error:  # the database has gone away again, or another gateway is migrating it
                log.warning("the jobs' queue cannot start yet", cause=summary(error))
                await asyncio.sleep(_TICK_S)

    def _run_job(self, job_id: str, created_at: float, attempt: int) -> None:
        """Called on a thread of the queue's, which it keeps until the attempt is over."""
        work = self._attempt(job_id, created_at, attempt)
        running = Context().run(asyncio.run_coroutine_threadsafe, work, self._loop)
        with suppress(CancelledError):
            running.result()

    async def _attempt(self, job_id: str, created_at: float, number: int) -> None:
        await self._started.wait()
        row = await self._database.persist(rows.claim, job_id, created_at, number)
        if not row:  # it was cancelled in the queue
            return self._make_room(self._endpoints.aliases)
        attempt, task = Attempt(row, self._settings, self._database, self._outputs), asyncio.current_task()
        assert task
        self.attempts[job_id, number] = attempt, task
        try:
            await attempt.run(self._endpoints)
        except Exception:  # the job goes back to the queue with this workflow's end
            log.exception("job crashed", job=job_id)
        finally:
            if self.attempts.get((job_id, number)) == (attempt, task):  # a deleted job's id may be another's by now
                del self.attempts[job_id, number]
            self.on_end(job_id)
            self._make_room([row.model])

    def _make_room(self, models: Collection[str]) -> None:
        for model in models:
            self._loop.call_later(_RELEASE_S, self._queue.wake, model)

    def stop_attempts(self, unwanted: Callable[[tuple[str, int]], bool]) -> None:
        for key, (attempt, task) in self.attempts.items():
            if unwanted(key) and not attempt.is_ending:
                task.cancel()

    async def _beat(self) -> None:
        if self._is_leaving:
            return
        own = {key: attempt.progress for key, (attempt, _) in self.attempts.items()}
        progress = {job_id: (now.step, now.total) for (job_id, _), now in own.items() if now.step}
        beats, wanted = await self._database.run(rows.beat, self._queue.gateway, progress, [key[0] for key in own])
        self.stop_attempts(lambda key: key in own and key not in wanted)
        still = (name for name, beat in beats.items() if self._beats.get(name) == beat)
        self._silences, self._beats = Counter({name: self._silences[name] + 1 for name in still}), beats
        if dead := [name for name, ticks in self._silences.items() if ticks >= _DEAD_TICKS]:
            await self._database.run(rows.forget_gateways, dead)

    async def _recover(self) -> None:
        """Forgets each workflow that has ended or lost its gateway. A job that has not ended gets another."""
        queue = self._queue
        if not queue.serves(self._endpoints.aliases):
            await self._in_thread(queue.serve, self._endpoints.aliases)
        taken = await self._in_thread(queue.taken)
        living = await self._database.run(rows.gateways_alive) | {queue.gateway}  # after it, so that none is too new
        over = [workflow for workflow, gateway in taken.items() if gateway not in living]
        if over := over + await self._in_thread(queue.ended):
            for row in await self._database.run(rows.requeue, set(map(attempt_of, over)), queue.enqueue):
                log.warning("a job has lost its gateway, and goes on at another", job=row.id)
                queue.wake(row.model)
            await self._in_thread(queue.forget, over)

    async def _delete_expired(self) -> None:
        await self._database.run(rows.delete_expired)
        if folders := await self._database.run(rows.due_leftovers):
            await asyncio.gather(*map(self._outputs.delete, folders))
            await self._database.run(rows.forget_leftovers, folders)

    async def _in_thread(self, call: Callable[..., Result], *args: Any) -> Result:
        return await asyncio.wrap_future(self._thread.submit(call, *args))


async def _every_tick(chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await chore()
        except BatonError:  # the database or the outputs are away, which the log has said
            pass
        except Exception as error:  # the queue's own queries raise what their driver does
            log.warning("a chore of the jobs failed, and is tried again", chore=chore.__name__, cause=summary(error))
        await asyncio.sleep(_TICK_S)
