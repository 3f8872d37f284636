"""One model's workers: checks that they fit together, and picks a request's route through them."""

import asyncio
import math
import time
from dataclasses import dataclass

import grpc

from baton.config.checkpoint import Checkpoint
from baton.config.families import FamilySpec
from baton.config.settings import GatewaySettings
from baton.config.topology import VAE_BRIDGE, Pipeline
from baton.errors import BatonError, check_range, invalid, unusable
from baton.rpc.stage_calls import Cluster
from baton.telemetry import metrics
from baton.v1.stage_pb2 import InfoResponse, Prompt
from baton_gateway.routing.affinity import Prefix
from baton_gateway.routing.pool import Pool
from baton_gateway.routing.refusals import Refusals
from baton_gateway.routing.replicas import OVERDUE_S, Replica


@dataclass(frozen=True)
class RouteHints:
    """What a request brings to the choice of its replicas."""

    prefix: Prefix | None = None
    rank: int | None = None
    holder: str = ""  # the instance of the worker that holds the state to resume


class Fleet:
    def __init__(
        self, alias: str, family: FamilySpec, pipeline: Pipeline, checkpoint: Checkpoint, settings: GatewaySettings
    ) -> None:
        self.alias = alias
        self.pools: list[Pool] = []  # upstream first
        self.ready_at = -math.inf  # when it last had a ready replica of every stage
        self._family, self._takes_prompt = family.name, family.takes_prompt
        self._family_ids = family.own_stage_ids(pipeline)
        self._fingerprint, self._tokenizers_id = checkpoint.fingerprint, checkpoint.tokenizers_id
        self._timeout = settings.worker_timeout
        stages, cluster = settings.models[alias].stages, Cluster(settings)
        for stage in pipeline.chain:
            pool = Pool(stage, stages[stage.id].addresses, cluster, settings.mesh)
            self.pools.append(pool)
            metrics.RETRIES.labels(alias, stage.id)

    @property
    def main_pool(self) -> Pool:
        """That of the stage that does most of the work: the last, unless that one only decodes."""
        return next(pool for pool in reversed(self.pools) if pool.stage.bridge != VAE_BRIDGE)

    @property
    def replicas(self) -> list[Replica]:
        return [replica for pool in self.pools for replica in pool.replicas]

    @property
    def problem(self) -> BatonError | None:
        """Why no request can run now, or None when one can."""
        return next((problem for pool in self.pools if (problem := pool.problem)), None)

    def check_known(self) -> None:
        """Raises unless each stage has been ready once, since only a worker knows the model's weights and limits."""
        for pool in self.pools:
            if not pool.infos and (problem := pool.problem):
                raise problem

    def tick(self) -> None:
        for replica in self.replicas:
            if replica.due:
                replica.poll(self._mismatch, self._timeout)
        if all(pool.ready for pool in self.pools):
            self.ready_at = time.monotonic()

    async def refresh(self) -> None:
        """Polls every replica now. The wait is short, so that a frozen worker cannot hold it up."""
        if polls := [replica.poll(self._mismatch, self._timeout) for replica in self.replicas if not replica.overdue]:
            await asyncio.wait(polls, timeout=OVERDUE_S)

    def _mismatch(self, replica: Replica, info: InfoResponse) -> BatonError | None:
        stage, name = replica.stage, f"stage {replica.stage.id!r}"
        if info.kind != stage.kind:
            return unusable(f"{name} needs a worker of kind {stage.kind}, and its worker is of kind {info.kind}")
        if info.family and info.family != self._family and info.fingerprint == self._fingerprint:
            remedy = "give the gateway --pipeline stock and its workers --stock, or none of them"
            return unusable(f"{name} has a worker that runs the model as {info.family}, not {self._family}; {remedy}")
        if info.fingerprint != self._fingerprint:
            return unusable(
                f"{name} holds another model: its fingerprint is {info.fingerprint}, not {self._fingerprint}"
            )
        if info.tokenizers_id and self._tokenizers_id and info.tokenizers_id != self._tokenizers_id:
            return unusable(f"{name} has a worker whose tokenizer differs from the gateway's; give both the same files")
        if info.stage != self._family_ids[stage.id]:
            return unusable(
                f"{name} needs a worker with --stage {self._family_ids[stage.id]}, and its has {info.stage}"
            )
        if self._takes_prompt and not stage.inputs and not info.reads_tokens:
            return unusable(f"{name} has no upstream, so its worker must be started with --own-prefix")
        for other in (other.info for other in self.replicas if other is not replica and not other.problem):
            if _weights_differ(info, other):
                return unusable(f"{name} has a worker with different weights from those of model {self.alias!r}")
            if other.stage == info.stage and other.dtype != info.dtype:  # a failover would change the picture
                return unusable(f"{name} has a worker in {info.dtype} beside those in {other.dtype}; set --dtype")
        return None

    def prefix(self, prompt: Prompt, adapters: dict[str, float]) -> Prefix | None:
        """Hashes a prompt for prefix affinity, or returns None when that cannot change the route. It is thread-safe."""
        first = self.pools[0]
        if len(first.replicas) < 2 or not any(replica.info.caches for replica in first.replicas):
            return None
        prefix = Prefix.of(prompt, adapters)
        return prefix if prefix.keys else None

    def find(self, instance: str) -> Replica | None:
        """Returns the ready replica with this instance id, among those of the stage that reads the prompt."""
        return next((replica for replica in self.pools[0].ready if replica.info.instance == instance), None)

    def route(self, hints: RouteHints, refusals: Refusals) -> list[Replica]:
        """Picks a replica of each stage, upstream first, and skips those that have just refused the request."""
        if hints.holder or hints.rank is not None:
            route = self._pinned(hints)
            for replica in route:
                if problem := replica.problem or refusals.excluded.get(replica):
                    field = "resume" if hints.holder else "data_parallel_rank"
                    raise BatonError(
                        problem.code, f"{field} pins the request to replica {replica.number}, and there {problem}"
                    )
        else:
            route = [pool.choose(None if pool.stage.inputs else hints.prefix, refusals) for pool in self.pools]
        if hints.prefix:
            route[0].prefixes.add(hints.prefix)
        return route

    def _pinned(self, hints: RouteHints) -> list[Replica]:
        if hints.holder:
            if not (holder := self.find(hints.holder)):
                message = "resume: that request's state is not held, since its worker has gone"
                raise BatonError(grpc.StatusCode.NOT_FOUND, message, "resume")
            if hints.rank not in (None, holder.number):
                raise invalid(
                    "data_parallel_rank", f"is {hints.rank}, and replica {holder.number} holds the state to resume"
                )
            return [holder]
        assert hints.rank is not None
        for pool in self.pools:
            if not pool.replicas and (problem := pool.problem):
                raise problem
        check_range("data_parallel_rank", hints.rank, 0, max(len(pool.replicas) for pool in self.pools) - 1)
        return [pool.replicas[hints.rank % len(pool.replicas)] for pool in self.pools]


def _weights_differ(one: InfoResponse, other: InfoResponse) -> bool:
    return (
        one.weights_id != other.weights_id
        or (one.stage == other.stage and one.stage_weights_id != other.stage_weights_id)
        or (one.stage == other.stage and _controlnets(one) != _controlnets(other))
        or any(other.adapters.get(name, own) != own for name, own in one.adapters.items())
    )


def _controlnets(info: InfoResponse) -> dict[str, str]:
    return {task.controlnet: task.controlnet_id for task in info.dit.tasks}
