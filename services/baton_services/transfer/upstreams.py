"""A DiT worker's connections to the stages that plans name."""

from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc

from baton.errors import StageFailure
from baton.rpc.server import Caller
from baton.rpc.stage_calls import Cluster, Peer
from baton.v1.stage_pb2 import Upstream
from baton_services.transfer import wire

_KEPT = 256  # replicas come and go, and each has a new address


class Upstreams:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._peers: OrderedDict[tuple[str, str], Peer] = OrderedDict()  # the least recently used first

    @asynccontextmanager
    async def run(self, upstream: Upstream, caller: Caller) -> AsyncIterator[AsyncIterator[Any]]:
        key = (upstream.address, upstream.server_name)
        peer = self._peers[key] = self._peers.get(key) or Peer(self._cluster, *key, wire.parse)
        self._peers.move_to_end(key)
        if len(self._peers) > _KEPT:
            self._peers.popitem(last=False)[1].retire()
        try:
            async with aclosing(peer.run(upstream.plan, caller)) as events:
                yield events
        except StageFailure as failure:
            if failure.code == grpc.StatusCode.UNAVAILABLE and self._peers.get(key) is peer:
                self._peers.pop(key).retire()  # or its back-off would hide a worker that came back
            raise
