"""The workers that the gateway can call, and what it last heard from each."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc
import structlog

from baton.channels import stage_stub
from baton.errors import BatonError, unusable
from baton.topology import Stage
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import InfoRequest, InfoResponse

log = structlog.get_logger()

_INFO_TIMEOUT_S = 5


class Replica:
    def __init__(self, stage: Stage, number: int, address: str, fingerprint: str) -> None:
        self.stage = stage
        self.number = number  # among its stage's
        self.address = address
        self.stub = stage_stub(address)
        self.info = InfoResponse()
        self.problem: BatonError | None = BatonError(
            grpc.StatusCode.UNAVAILABLE, f"stage {stage.id!r} has not answered yet"
        )
        self.in_flight = 0  # from this gateway
        self._fingerprint = fingerprint

    async def refresh(self) -> None:
        before = str(self.problem)
        try:
            self.info = await self.stub.Info(InfoRequest(), timeout=_INFO_TIMEOUT_S)
            self.problem = self._mismatch()
        except grpc.RpcError as error:
            self.info = InfoResponse()
            self.problem = BatonError(
                grpc.StatusCode.UNAVAILABLE, str(BatonError.from_call(error, f"stage {self.stage.id!r}"))
            )
        if str(self.problem) != before:
            log.info("replica changed", stage=self.stage.id, address=self.address, state=str(self.problem or "ready"))

    def _mismatch(self) -> BatonError | None:
        name, info = f"stage {self.stage.id!r}", self.info
        if info.kind != self.stage.kind:
            return unusable(f"{name} needs a worker of kind {self.stage.kind}, and its worker is of kind {info.kind}")
        if info.fingerprint != self._fingerprint:
            return unusable(
                f"{name} holds another model: its fingerprint is {info.fingerprint}, not {self._fingerprint}"
            )
        if not self.stage.inputs and not info.reads_tokens:
            return unusable(f"{name} has no upstream, so its worker must be started with --own-prefix")
        return None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    def describe(self) -> pb.Replica:
        return pb.Replica(
            stage=self.stage.id,
            ready=self.problem is None,
            problem=str(self.problem or ""),
            device=self.info.device,
            dtype=self.info.dtype,
            running=self.info.running,
            waiting=self.info.waiting,
        )
