"""One worker that the gateway can call, and what it last heard from it."""

import asyncio
import time
from collections.abc import Callable

import grpc
import structlog

from baton.config.topology import Stage
from baton.errors import BatonError, StageFailure, unavailable
from baton.rpc.stage_calls import Peer
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import InfoResponse
from baton_gateway.routing.affinity import Prefixes

log = structlog.get_logger()

_POLL_READY_S, _POLL_UNREADY_S = 1, 0.2
OVERDUE_S = 1  # a worker that takes this long to describe itself may be frozen
_PROXY_FAILURES = 3  # behind a proxy, one failure speaks for one worker among many

Mismatch = Callable[["Replica", InfoResponse], BatonError | None]


def capacity_of(info: InfoResponse) -> int:
    """Returns how many requests a worker takes at once, running and waiting."""
    return info.max_batch + info.max_queue


class Replica:
    def __init__(
        self, stage: Stage, address: str, server_name: str, peer: Peer, is_proxy: bool, on_answer: Callable[[], None]
    ) -> None:
        self.stage, self.address, self.server_name, self.peer = stage, address, server_name, peer
        self.is_proxy = is_proxy
        self._on_answer = on_answer  # called after each answer to `Info` has been recorded
        self.number = 0  # its index among its stage's replicas
        self.info = InfoResponse()
        self.problem: BatonError | None = unavailable(f"stage {stage.id!r} has not answered yet")
        self.prefixes = Prefixes()
        self.in_flight = 0  # from this gateway
        self.chosen_at = 0.0
        self._others = 0  # requests from other gateways, when it last answered
        self._failures = 0
        self._polled_at = -float("inf")
        self._polling: asyncio.Task[None] | None = None

    @property
    def load(self) -> int:
        return self.in_flight + self._others

    @property
    def capacity(self) -> int:
        return capacity_of(self.info)

    @property
    def overdue(self) -> bool:
        return self._polling is not None and time.monotonic() - self._polled_at > OVERDUE_S

    @property
    def due(self) -> bool:
        return time.monotonic() - self._polled_at >= (
            _POLL_UNREADY_S if self._failures or self.problem else _POLL_READY_S
        )

    def poll(self, mismatch: Mismatch, timeout: float) -> asyncio.Task[None]:
        """Starts an `Info` call, or returns the one in flight, so that concurrent callers share it."""
        if self._polling is None:
            self._polled_at = time.monotonic()
            self._polling = asyncio.create_task(self._poll(mismatch, timeout))
        return self._polling

    async def _poll(self, mismatch: Mismatch, timeout: float) -> None:
        own = self.in_flight
        try:
            info = await self.peer.info(self.stage.id, timeout)
        except BatonError as error:
            self._failures += 1
            if self.problem or not self.is_proxy or self._failures >= _PROXY_FAILURES:
                self._set_problem(BatonError(error.code, str(error)))
        else:
            if info.instance != self.info.instance:
                self.prefixes = Prefixes()
            self.info, self._failures = info, 0
            self._others = max(0, info.running + info.waiting - max(own, self.in_flight))
            self._set_problem(mismatch(self, info))
            self._on_answer()
        finally:
            self._polling = None

    def failed(self, failure: StageFailure) -> None:
        """Takes an unreachable replica out of use until it answers again."""
        if failure.code == grpc.StatusCode.UNAVAILABLE and not self.is_proxy:
            self._set_problem(unavailable(str(failure)))

    def _set_problem(self, problem: BatonError | None) -> None:
        if str(problem) != str(self.problem):
            log.info("replica changed", stage=self.stage.id, address=self.address, state=str(problem or "ready"))
        self.problem = problem

    def describe(self) -> pb.Replica:
        info = InfoResponse() if self._failures and self.problem else self.info
        return pb.Replica(
            stage=self.stage.id,
            number=self.number,
            address=self.address,
            ready=self.problem is None,
            problem=str(self.problem or ""),
            device=info.device,
            dtype=info.dtype,
            running=info.running,
            waiting=info.waiting,
            capacity=capacity_of(info),
            backends=info.backends,
        )
