"""Runs a request until it ends, on other replicas when its own fail."""

import asyncio
import copy
import hashlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import grpc
import structlog
from cachetools import TTLCache

from baton.config.settings import GatewaySettings
from baton.errors import BatonError, StageFailure
from baton.telemetry import metrics, tracing
from baton.v1 import gateway_pb2 as pb
from baton_gateway.routing.fleet import Fleet, RouteHints
from baton_gateway.routing.refusals import Refusals
from baton_gateway.routing.replicas import Replica

log = structlog.get_logger()

Message = pb.GenerateRequest | pb.EmbedRequest
_PAUSE_S = 0.1
_SUSPECT_LOSSES = 2
_QUARANTINE_S = 300
_MAX_QUARANTINED = 1024


class _NotAccepted(BatonError):
    """No replica would take the request."""


class Route:
    """One attempt's replicas. The request counts in the load of each until that stage is done."""

    def __init__(self, replicas: list[Replica], retries: int) -> None:
        self.replicas = {replica.stage.id: replica for replica in replicas}  # upstream first
        self.last = replicas[-1]
        self.retries = retries  # the workers that the request has lost so far
        self._busy = dict(self.replicas)
        for replica in replicas:
            replica.in_flight += 1

    def caller_of(self, stage: str) -> Replica:
        """Returns the replica that calls this stage. The gateway calls the last stage, which gets its own replica."""
        return next((replica for replica in self.replicas.values() if stage in replica.stage.inputs), self.last)

    def release(self, *stages: str) -> None:
        for stage in stages:
            if replica := self._busy.pop(stage, None):
                replica.in_flight -= 1


class Failover:
    def __init__(self, settings: GatewaySettings) -> None:
        self._retries, self._wait_s = settings.retries, settings.failover_wait
        self._suspects = asyncio.Lock()
        self._quarantine: TTLCache[bytes, None] = TTLCache(_MAX_QUARANTINED, _QUARANTINE_S)  # by request hash

    async def check_quarantine(self, message: Message) -> None:
        """Refuses a request that was recently given up, so that a client's own retries cannot go on killing workers."""
        if self._quarantine and await asyncio.to_thread(_request_hash, message) in self._quarantine:
            problem = f"the same request has just lost too many workers, and is refused for {_QUARANTINE_S} s"
            raise BatonError(grpc.StatusCode.ABORTED, problem)

    async def run(
        self, fleet: Fleet, hints: RouteHints, message: Message, attempt: Callable[[Route], Awaitable[None]]
    ) -> None:
        losses = Counter[str]()
        while True:
            suspect = max(losses.values(), default=0) >= _SUSPECT_LOSSES
            try:
                async with self._isolate(suspect):
                    loss = await self._run_until_accepted(fleet, hints, attempt, losses.total())
            except _NotAccepted as error:
                if suspect and error.code == grpc.StatusCode.UNAVAILABLE:  # it may have ended the last worker
                    raise await self._give_up(message, *losses.most_common(1)[0]) from None
                raise
            if not loss:
                return
            if not self._retries:
                raise BatonError(loss.code, str(loss))
            losses[loss.stage] += 1
            if losses[loss.stage] > self._retries:
                raise await self._give_up(message, loss.stage, losses[loss.stage])
            log.warning("worker lost; retrying", stage=loss.stage, cause=str(loss))
            metrics.RETRIES.labels(fleet.alias, loss.stage).inc()
            tracing.event("retry", stage=loss.stage)

    async def _run_until_accepted(
        self, fleet: Fleet, hints: RouteHints, attempt: Callable[[Route], Awaitable[None]], retries: int
    ) -> StageFailure | None:
        """Tries replicas until one accepts the request. Refusals do not count as retries.

        Returns None when the request succeeded, or the failure when the worker that accepted it was lost.
        """
        refusals, deadline = Refusals(), None
        while True:
            try:
                route = Route(fleet.route(hints, refusals), retries)
            except BatonError as error:
                deadline = deadline or time.monotonic() + self._wait_s
                if time.monotonic() >= deadline or not self._is_transient(error, fleet, under_way=retries > 0):
                    raise _NotAccepted(error.code, str(error), error.field) from None
                refusals.excluded.clear()
                await asyncio.sleep(_PAUSE_S)
                continue
            try:
                await attempt(route)
                return None
            except StageFailure as failure:
                replica = route.replicas[failure.stage]
                if failure.lost or replica is route.last:
                    replica.failed(failure)
                failure.__traceback__ = None  # its frames hold the plan
                if failure.lost:
                    return failure
                refusals.add(failure, replica, route.caller_of(failure.stage))
            finally:
                route.release(*route.replicas)

    def _is_transient(self, error: BatonError, fleet: Fleet, under_way: bool) -> bool:
        if error.code == grpc.StatusCode.UNAVAILABLE:
            return under_way or time.monotonic() - fleet.ready_at < self._wait_s
        return under_way and error.code == grpc.StatusCode.RESOURCE_EXHAUSTED

    @asynccontextmanager
    async def _isolate(self, suspect: bool) -> AsyncIterator[None]:
        """Runs suspect requests one at a time, so one that kills workers does not use up its batch mates' retries."""
        held = False
        if suspect:
            with suppress(TimeoutError):
                async with asyncio.timeout(3 * self._wait_s):
                    held = await self._suspects.acquire()
        try:
            yield
        finally:
            if held:
                self._suspects.release()

    async def _give_up(self, message: Message, stage: str, lost: int) -> BatonError:
        key = await asyncio.to_thread(_request_hash, message)
        if key not in self._quarantine:  # setting it again would extend its time
            self._quarantine[key] = None
        problem = f"{lost} workers of stage {stage!r} were lost during this request"
        log.error("request given up", cause=problem)
        return BatonError(grpc.StatusCode.ABORTED, f"{problem}, so it may be the cause; it is not tried again")


def _request_hash(message: Message) -> bytes:
    """Hashes a request without the fields that change on a retry. A request may be large, so call it in a thread."""
    same = copy.copy(message)
    for name in {"request_id", "arrival_time"} & set(same.DESCRIPTOR.fields_by_name):
        same.ClearField(name)
    return hashlib.sha256(same.SerializeToString(deterministic=True)).digest()
