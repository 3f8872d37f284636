"""One version of a model at the gateway, from its first poll until its last request has ended."""

import asyncio
from collections.abc import Sequence
from functools import partial

import grpc

from baton.errors import BatonError, StageFailure
from baton.launch.messages import Version
from baton.telemetry import metrics
from baton.v1 import gateway_pb2 as pb
from baton_gateway.planning.served_model import ServedModel
from baton_gateway.planning.start_checks import try_defaults
from baton_gateway.routing.pool import Pool


class Edition:
    def __init__(self, model: ServedModel, version: Version) -> None:
        self.model = model
        self.version = version  # as last received. The pools may keep older addresses for the requests in flight
        self.running = 0
        self.is_loaded = False  # its present workers have all been ready, and its defaults fit them
        self.refusal: BatonError | None = None  # why it cannot be served with those workers
        self._is_draining = False  # it is being unloaded, and still has requests in flight
        self._filter_trial: asyncio.Task[None] | None = None
        self._lookups: list[asyncio.Task[None]] = []

    @property
    def pools(self) -> Sequence[Pool]:
        return [pool for fleet in self.model.fleets for pool in fleet.pools]

    @property
    def must_wait(self) -> bool:
        """Whether a launcher has yet to load it."""
        return self.version.is_unloaded or self._is_draining or bool(self.version.launched and not self.is_loaded)

    @property
    def takes_requests(self) -> bool:
        if self.refusal or self.version.problem:
            return False
        if self.must_wait:
            return self.version.settings.idle_seconds is not None
        return not any(fleet.problem for fleet in self.model.fleets)

    def describe(self) -> pb.Model:
        described = self.model.describe()
        described.ready = self.takes_requests
        if problem := str(self.refusal or self.version.problem):
            for replica in described.replicas:
                replica.ready, replica.problem = False, problem
        return described

    def export_metrics(self) -> None:
        """Makes the alias's gauges count this edition's replicas. Call it when it becomes the current one."""
        for pool in self.pools:
            gauge = metrics.REPLICAS_READY.labels(self.model.alias, pool.stage.id)
            gauge.set_function(lambda pool=pool: len(pool.ready))  # type: ignore[misc]

    def follow(self, version: Version) -> None:
        if version.is_unloaded and not self.version.is_unloaded:
            self._is_draining, self.is_loaded, self.refusal = True, False, None
        self.version = version
        self._set_addresses()

    def tick(self) -> None:
        self._set_addresses()
        self._lookups = self._lookups or [asyncio.create_task(pool.follow_dns()) for pool in self.pools]
        for task in filter(asyncio.Task.done, self._lookups):
            task.result()
        for fleet in self.model.fleets:
            fleet.tick()
        if not (self.is_loaded or self.refusal or self._is_draining or self.version.is_unloaded):
            try:
                self.is_loaded = self._try_workers()
            except BatonError as error:
                self.refusal = error

    def close(self) -> None:
        for task in self._lookups:
            task.cancel()
        for pool in self.pools:
            pool.close()

    def _set_addresses(self) -> None:
        """A model that is being unloaded keeps its workers until its last request has ended."""
        if self._is_draining and self.running:
            return
        self._is_draining = False
        for pool in self.pools:
            pool.set_addresses(self.version.settings.stages[pool.stage.id].addresses)

    def _try_workers(self) -> bool:
        own = [replica for pool in self.pools for replica in pool.replicas if replica.address in self.version.launched]
        for replica in own:
            if replica.problem and replica.problem.code == grpc.StatusCode.FAILED_PRECONDITION:
                raise replica.problem  # no other worker will come in its place
        if any(replica.problem for replica in own) or any(fleet.problem for fleet in self.model.fleets):
            return False
        try_defaults(self.model)
        return not self.model.filters or self._have_filters_loaded()

    def _have_filters_loaded(self) -> bool:
        filters, ready = self.model.filters, self.model.fleet.main_pool.ready
        self._filter_trial = trial = self._filter_trial or asyncio.create_task(
            filters.load(partial(filters.ask, ready[0]))
        )
        if not trial.done():
            return False
        self._filter_trial = None
        if (error := trial.exception()) and not isinstance(error, StageFailure):  # a lost worker's successor is asked
            raise error
        return not error
