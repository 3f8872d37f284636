"""Settles which version of each adapter a request runs with, in all its stages and attempts.

A folder's file has no version until a worker has read it. So before the first attempt the route's workers are asked,
and the plan names a version that all of them have. A worker that has lost it since refuses before it computes anything.
The request is then planned again, unless the caller already has some of its result.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing

import grpc

from baton.errors import BatonError, StageFailure
from baton.rpc.server import Caller
from baton_gateway.planning.plan import Planner, Scales
from baton_gateway.routing.failover import Route
from baton_gateway.routing.replicas import Replica

Versions = Mapping[str, str]  # a hash of each adapter, by its name

_FIELD = "adapter_versions"
_PAUSE_S = 0.2
_PATIENCE_S = 90  # Kubernetes takes about a minute to bring a ConfigMap's change to every node
_KEPT_PATIENCE_S = 5  # for a version that must be kept: a worker that is behind has seen its file by then


class VersionChoice:
    def __init__(self, planner: Planner, scales: Scales) -> None:
        self._planner, self._scales = planner, scales
        self._in_folders: set[str] = set()  # the others never change in a worker, and its `Info` has their versions
        self._chosen: Versions | None = None  # of those in folders
        self._kept: Versions | None = None

    def keep(self, versions: Versions) -> None:
        """Call it before a part of the result is passed on. From then on, no other versions will do."""
        if self._kept is None:
            self._kept = {name: versions[name] for name in self._in_folders}
        elif not self._kept.items() <= versions.items():  # another choice of the same prompt was first
            raise _changing("the adapters changed between two choices")

    async def run(self, caller: Caller, attempt: Callable[[Route, Versions], Awaitable[None]], route: Route) -> None:
        """Makes one of failover's attempts. It waits while a file is being written, or its workers disagree."""
        paused = 0.0
        loaded = {
            name: replica.info.adapters.get(name, "")
            for stage, replica in route.replicas.items()
            for name in self._scales[stage]
        }
        while True:
            try:
                chosen = self._kept or self._chosen or await self._look_up(route, caller)
                self._chosen = chosen
                return await attempt(route, {**loaded, **chosen})
            except BatonError as error:
                if error.field != _FIELD:
                    raise
                if paused > (_KEPT_PATIENCE_S if self._kept else _PATIENCE_S):
                    raise self._refusal(error, route) from None
            self._chosen = None
            paused += _PAUSE_S
            await asyncio.sleep(_PAUSE_S)

    def _refusal(self, error: BatonError, route: Route) -> BatonError:
        if not self._kept:
            return BatonError(error.code, f"adapters: {error}; send the request again", "adapters")
        problem = f"adapters: {error}, and the result so far was made with the earlier version; send the request again"
        # Another replica may still hold it.
        return StageFailure(BatonError(error.code, problem, "adapters"), route.last.stage.id, lost=False)

    async def _look_up(self, route: Route, caller: Caller) -> Versions:
        """Returns the versions of the adapters that any of the route's workers takes from its folder."""
        names = {
            name
            for stage, replica in route.replicas.items()
            for name in self._scales[stage]
            if replica.info.HasField("adapter_folder") and name not in replica.info.adapters
        }
        if not names:
            return {}
        self._in_folders |= names
        calls = [
            asyncio.create_task(self._ask(replica, sorted(own), caller))
            for stage, replica in route.replicas.items()
            if (own := names & self._scales[stage].keys())
        ]
        try:
            answers = await asyncio.gather(*calls)
        finally:
            for call in calls:
                call.cancel()
        return {name: _common(name, [answer[name] for answer in answers if name in answer]) for name in names}

    async def _ask(self, replica: Replica, names: list[str], caller: Caller) -> dict[str, Sequence[str]]:
        if not replica.info.HasField("adapter_folder"):
            return {name: [replica.info.adapters.get(name, "")] for name in names}
        async with aclosing(replica.peer.run(self._planner.adapter_query(replica.stage.id, names), caller)) as events:
            [event] = [event async for event in events]
        return {name: own.hashes for name, own in event.adapter_answer.adapters.items()}


def _common(name: str, by_stage: Sequence[Sequence[str]]) -> str:
    """A version that is the latest at one stage, and that all the others hold."""
    for latest, *_ in by_stage:
        if all(latest in own for own in by_stage):
            return latest
    raise _changing(f"the stages' workers have different files for adapter {name!r}")


def _changing(problem: str) -> BatonError:
    return BatonError(grpc.StatusCode.ABORTED, problem, _FIELD)
