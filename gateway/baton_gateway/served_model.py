"""One model behind the gateway: its prompter, its pipeline and its workers."""

import asyncio

from baton.errors import BatonError, unusable
from baton.settings import ModelSettings
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import RunRequest, Upstream
from baton_gateway.prompts import Work, load_prompter
from baton_gateway.replicas import Replica


class ServedModel:
    def __init__(self, alias: str, settings: ModelSettings) -> None:
        self.alias = alias
        checkpoint, self.pipeline = settings.open()
        self.prompter = load_prompter(checkpoint, self.pipeline)
        self._fingerprint = checkpoint.fingerprint
        self._stages: list[list[Replica]] = []  # upstream first
        for stage in self.pipeline.chain:
            if stage.id not in settings.stages or not settings.stages[stage.id].addresses:
                raise unusable(
                    f"stage {stage.id!r} of model {alias!r} has no address; give --worker {stage.id}=HOST:PORT"
                )
            addresses = settings.stages[stage.id].addresses
            self._stages.append([Replica(stage, address, self._fingerprint) for address in addresses])
        self._replicas = [replica for stage in self._stages for replica in stage]

    @property
    def problem(self) -> BatonError | None:
        """Why no request can run now."""
        for stage in self._stages:
            if all(replica.problem for replica in stage):
                return stage[0].problem
        if self._weights_differ:
            return unusable(f"the workers of model {self.alias!r} hold different weights")
        return None

    @property
    def _weights_differ(self) -> bool:
        return len({replica.info.weights_id for replica in self._replicas if not replica.problem}) > 1

    async def refresh(self) -> None:
        await asyncio.gather(*(replica.refresh() for replica in self._replicas))

    def route(self) -> list[Replica]:
        """The least busy ready replica of each stage, upstream first."""
        if problem := self.problem:
            raise BatonError(problem.code, str(problem))  # a copy, or the stored one would collect tracebacks
        return [min((r for r in stage if not r.problem), key=lambda r: r.in_flight) for stage in self._stages]

    def plan(self, work: Work, route: list[Replica]) -> RunRequest:
        """The last stage's work, with the plan of the stage before it nested inside."""
        *before, last = route
        return RunRequest(
            stage=last.stage.id,
            fingerprint=self._fingerprint,
            ar=work.ar if last.stage.kind == "ar" else None,
            dit=work.dit if last.stage.kind == "dit" else None,
            upstream=Upstream(address=before[-1].address, plan=self.plan(work, before)) if before else None,
        )

    def describe(self) -> pb.Model:
        replicas = [replica.describe() for replica in self._replicas]
        if self._weights_differ:
            for replica in replicas:
                replica.ready, replica.problem = False, replica.problem or str(self.problem)
        return pb.Model(alias=self.alias, pipeline=self.pipeline.name, ready=not self.problem, replicas=replicas)
