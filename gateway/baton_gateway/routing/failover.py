"""Runs a request until it ends, on other replicas when its own fail."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import grpc
import structlog

from baton.config.settings import GatewaySettings
from baton.errors import BatonError, StageFailure, unavailable
from baton.telemetry import metrics, tracing
from baton.v1 import gateway_pb2 as pb
from baton_gateway.routing.fleet import Fleet, RouteHints
from baton_gateway.routing.quarantine import Quarantine
from baton_gateway.routing.refusals import Refusals
from baton_gateway.routing.replicas import Replica

log = structlog.get_logger()

Message = pb.GenerateRequest | pb.EmbedRequest
_PAUSE_S = 0.1
_SUSPECT_LOSSES = 2


class _NotAccepted(BatonError):
    """No replica would take the request."""


@dataclass(frozen=True)
class _Loss:
    failure: StageFailure
    alone: bool  # the worker had no other request


class Route:
    """One attempt's replicas. The request counts in the load of each until that stage is done."""

    def __init__(self, replicas: list[Replica], retries: int) -> None:
        self.replicas = {replica.stage.id: replica for replica in replicas}  # upstream first
        self.last = replicas[-1]
        self.retries = retries  # the workers that the request has lost so far
        self.started_at = time.monotonic()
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
        self.retries, self._wait_s = settings.retries, settings.failover_wait
        self._suspects = asyncio.Lock()
        self._crowded_at = WeakKeyDictionary[Replica, float]()  # when it was last lost with several requests
        self.quarantine = Quarantine()

    async def run(
        self, fleet: Fleet, hints: RouteHints, message: Message, attempt: Callable[[Route], Awaitable[None]]
    ) -> None:
        losses = Counter[str]()
        strikes = 0  # the losses at which it was the worker's only request, or the only suspect that was running
        suspect = False
        while True:
            try:
                async with self._isolate(suspect) as only_suspect:
                    loss = await self._run_until_accepted(fleet, hints, attempt, losses.total())
            except _NotAccepted as error:
                if suspect and error.code == grpc.StatusCode.UNAVAILABLE:  # it may have ended the last worker
                    raise await self._give_up(message, losses, strikes) from None
                raise
            if not loss:
                return
            failure = loss.failure
            if not self.retries:
                await self.quarantine.record(message, strikes=int(loss.alone))  # a job would be sent again for ever
                raise BatonError(failure.code, str(failure))
            losses[failure.stage] += 1
            if loss.alone or only_suspect:
                strikes += 1
            if losses[failure.stage] > self.retries:
                raise await self._give_up(message, losses, strikes)
            suspect = max(losses.values()) >= _SUSPECT_LOSSES or await self.quarantine.strikes(message) is not None
            log.warning("worker lost; retrying", stage=failure.stage, cause=str(failure))
            metrics.RETRIES.labels(fleet.alias, failure.stage).inc()
            tracing.event("retry", stage=failure.stage)

    async def _run_until_accepted(
        self, fleet: Fleet, hints: RouteHints, attempt: Callable[[Route], Awaitable[None]], retries: int
    ) -> _Loss | None:
        """Tries replicas until one accepts the request. Refusals do not count as retries.

        Returns None when the request succeeded, or the loss when the worker that accepted it was lost.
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
                    return _Loss(failure, self._was_alone(replica, route))
                refusals.add(failure, replica, route.caller_of(failure.stage))
            finally:
                route.release(*route.replicas)

    def _was_alone(self, replica: Replica, route: Route) -> bool:
        """A lost worker's requests hear of it one by one, so the first to hear notes the company for the last."""
        if replica.load > 1:
            self._crowded_at[replica] = time.monotonic()
        return self._crowded_at.get(replica, -math.inf) < route.started_at

    def _is_transient(self, error: BatonError, fleet: Fleet, under_way: bool) -> bool:
        if error.code == grpc.StatusCode.UNAVAILABLE:
            return under_way or time.monotonic() - fleet.ready_at < self._wait_s
        return under_way and error.code == grpc.StatusCode.RESOURCE_EXHAUSTED

    @asynccontextmanager
    async def _isolate(self, suspect: bool) -> AsyncIterator[bool]:
        """Runs suspect requests one at a time, so one that kills workers does not use up its batch mates' retries.

        Yields whether this one has the turn.
        """
        held = False
        if suspect:
            with suppress(TimeoutError):
                async with asyncio.timeout(3 * self._wait_s):
                    held = await self._suspects.acquire()
        try:
            yield held
        finally:
            if held:
                self._suspects.release()

    async def _give_up(self, message: Message, losses: Counter[str], strikes: int) -> BatonError:
        [(stage, lost)] = losses.most_common(1)
        problem = f"{lost} workers of stage {stage!r} were lost during this request"
        quarantined = await self.quarantine.record(message, strikes)
        log.error("request given up", cause=problem, quarantined=quarantined)
        if quarantined:
            return BatonError(
                grpc.StatusCode.ABORTED, f"{problem}, and it seems to be the cause; it is not tried again"
            )
        return unavailable(f"{problem}; it may be sent again")
