"""A stage's replicas: how they are found, and which one gets a request."""

import asyncio
import math
import socket
import time

import structlog

from baton.config.settings import DNS
from baton.config.topology import Stage
from baton.errors import BatonError, unavailable, unusable
from baton.rpc.stage_calls import Cluster, Peer
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import InfoResponse
from baton_gateway.routing.affinity import Prefix
from baton_gateway.routing.refusals import Refusals
from baton_gateway.routing.replicas import Replica

log = structlog.get_logger()

_LOOK_UP_S = 2
# Missing 32 tokens costs as much as one more request in flight, and 2,000 as much as six.
_TOKENS_PER_REQUEST = 32
_PREFIX_WEIGHT = {"ar": 1, "encoder": 1, "dit": 0.1}  # beside denoising, a prefix is little work


class Pool:
    def __init__(self, stage: Stage, addresses: tuple[str, ...], cluster: Cluster, mesh: bool) -> None:
        self.stage, self._mesh = stage, mesh
        self.replicas: list[Replica] = []
        self._cluster = cluster
        self._given: tuple[str, ...] = ()
        self._listed: dict[str, str] = {}
        self._found: dict[str, list[str]] = {}  # the addresses behind each DNS name
        self._last_infos: list[InfoResponse] = []
        self.set_addresses(addresses)
        if mesh and (self._found or len(self._listed) > 1):
            raise unusable(f"mesh: the proxy finds the replicas, so stage {stage.id!r} takes one plain HOST:PORT")

    def set_addresses(self, addresses: tuple[str, ...]) -> None:
        """A replica that leaves finishes the calls that it has."""
        if addresses == self._given:
            return
        self._given = addresses
        self._listed = dict.fromkeys((address for address in addresses if not address.startswith(DNS)), "")
        names = [address.removeprefix(DNS) for address in addresses if address.startswith(DNS)]
        self._found = {name: self._found.get(name, []) for name in names}
        self._update()

    def close(self) -> None:
        for replica in self.replicas:
            replica.peer.retire()

    @property
    def addresses(self) -> list[str]:
        return [replica.address for replica in self.replicas]

    @property
    def ready(self) -> list[Replica]:
        return [replica for replica in self.replicas if not replica.problem]

    @property
    def infos(self) -> list[InfoResponse]:
        """The ready replicas' infos. With none ready, the last known ones, so requests can be checked in a failover."""
        return [replica.info for replica in self.ready] or self._last_infos

    @property
    def problem(self) -> BatonError | None:
        if not self._given:
            return unavailable("not loaded")
        if not self.replicas:
            return unavailable(f"stage {self.stage.id!r} is unavailable: DNS has no address for {min(self._found)}")
        problem = None if self.ready else self.replicas[0].problem
        return problem and BatonError(problem.code, str(problem))  # a copy, since raising adds a traceback

    @property
    def capacity(self) -> float:
        """How many requests the ready replicas take.

        It is infinite when unknown: behind a proxy, or with none ready.
        """
        return sum(replica.capacity for replica in self.ready if not replica.is_proxy) or math.inf

    def choose(self, prefix: Prefix | None, refusals: Refusals) -> Replica:
        if not (candidates := [replica for replica in self.ready if replica not in refusals.excluded]):
            raise self.problem or refusals.excluded[self.ready[0]]

        def cost(replica: Replica) -> tuple[object, ...]:
            penalties = (replica.overdue, refusals.strikes[replica], replica.load >= replica.capacity)
            if prefix is None:
                return *penalties, replica.load, replica.chosen_at
            missing = math.log2(1 + replica.prefixes.missing(prefix) / _TOKENS_PER_REQUEST)
            return (
                *penalties,
                replica.load + _PREFIX_WEIGHT[self.stage.kind] * missing,
                prefix.tie_breaker(replica.address),
            )

        chosen = min(candidates, key=cost)
        chosen.chosen_at = time.monotonic()
        return chosen

    async def follow_dns(self) -> None:
        while True:
            names = self._found  # `set_addresses` may put another in its place meanwhile
            for name, before in names.items():
                names[name] = await self._look_up(name, before)
            self._update()
            await asyncio.sleep(_LOOK_UP_S)

    async def _look_up(self, name: str, before: list[str]) -> list[str]:
        host, _, port = name.rpartition(":")
        try:
            entries = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):  # a failure of DNS must not take away workers that answer
            return [replica.address for replica in self.ready if replica.address in before]
        hosts = {str(entry[4][0]) for entry in entries}
        # A worker with both kinds of address is one replica.
        ipv4 = {ip for ip in hosts if ":" not in ip}
        ips = ipv4 or {f"[{ip}]" for ip in hosts}
        return sorted(f"{ip}:{port}" for ip in ips)

    def _update(self) -> None:
        found = {address: name.rpartition(":")[0] for name, addresses in self._found.items() for address in addresses}
        before = {replica.address: replica for replica in self.replicas}
        replicas = [
            before.get(address) or self._connect(address, name) for address, name in (self._listed | found).items()
        ]
        for number, replica in enumerate(replicas):
            replica.number = number
        self.replicas = replicas
        for gone in set(before.values()) - set(replicas):
            log.info("replica left", stage=self.stage.id, address=gone.address)
            gone.peer.retire()

    def _connect(self, address: str, server_name: str) -> Replica:
        peer = Peer(self._cluster, address, server_name)
        return Replica(self.stage, address, server_name, peer, self._mesh, on_answer=self._store_infos)

    def _store_infos(self) -> None:
        self._last_infos = self.infos

    def describe(self) -> list[pb.Replica]:
        described = [replica.describe() for replica in self.replicas]
        return described or [pb.Replica(stage=self.stage.id, problem=str(self.problem))]
