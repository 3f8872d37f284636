"""A worker's calls to the stage before it. Any kind of stage may have one."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc
from cachetools import LRUCache

from baton.errors import StageFailure
from baton.rpc.server import Caller
from baton.rpc.stage_calls import Cluster, Peer
from baton.v1.stage_pb2 import RunRequest, Upstream
from baton_services.models.interfaces import Reader
from baton_services.transfer import wire
from baton_services.transfer.handoff import Handoff

_MAX_PEERS = 256  # replicas come and go, and each has a new address


class _Peers(LRUCache[tuple[str, str], Peer]):
    def popitem(self) -> tuple[tuple[str, str], Peer]:
        key, peer = super().popitem()
        peer.retire()
        return key, peer


class Upstreams:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._peers = _Peers(_MAX_PEERS)

    async def receive(self, plan: RunRequest, model: Reader, caller: Caller) -> Handoff:
        """Runs the plan's upstream, if it has one. Keeps its tensors, and relays its other events to the caller."""
        handoff = Handoff(model)
        if not plan.HasField("upstream"):
            return handoff
        async with self._run(plan.upstream, caller) as events:
            async for event in events:
                if isinstance(event, memoryview) or event.HasField("tensor"):
                    handoff.add_message(event)
                    continue
                if event.HasField("tokens"):
                    handoff.note_tokens()
                await caller.write(event)
        handoff.close(plan.upstream.tensors)
        return handoff

    @asynccontextmanager
    async def _run(self, upstream: Upstream, caller: Caller) -> AsyncIterator[AsyncIterator[Any]]:
        key = (upstream.address, upstream.server_name)
        peer = self._peers.get(key)
        if peer is None:
            peer = self._peers[key] = Peer(self._cluster, *key, wire.parse)
        try:
            async with aclosing(peer.run(upstream.plan, caller)) as events:
                yield events
        except StageFailure as failure:
            if failure.code == grpc.StatusCode.UNAVAILABLE and self._peers.get(key) is peer:
                self._peers.pop(key).retire()  # or the channel's reconnect back-off would hide a restarted worker
            raise
