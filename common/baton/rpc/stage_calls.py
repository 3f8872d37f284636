"""The one way in which a service calls a stage."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import grpc
from grpc_status import rpc_status

from baton.config.settings import ServiceSettings
from baton.errors import BatonError, StageFailure, unavailable, unusable
from baton.rpc.channels import CHANNEL_OPTIONS, bearer
from baton.rpc.live_credentials import mutual_credentials
from baton.rpc.server import Caller
from baton.rpc.statuses import from_call
from baton.v1.stage_pb2 import InfoRequest, InfoResponse, RunRequest, RunResponse

HEARTBEAT = RunResponse()
BEATS_PER_SILENCE = 4
_SERVICE = "/baton.v1.StageService"
_RETRYABLE_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED)
_closing: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly


class Cluster:
    """This service's credentials among the others."""

    def __init__(self, settings: ServiceSettings) -> None:
        self.headers = bearer(settings.cluster_token)
        cert, key, authorities = settings.cluster_cert, settings.cluster_key, settings.cluster_ca
        self._watched = mutual_credentials(cert, key, authorities) if cert and key and authorities else None

    @property
    def certificates(self) -> grpc.ChannelCredentials | None:
        return self._watched.value if self._watched else None


class _Channel:
    """A channel keeps the certificates that it was opened with."""

    def __init__(
        self,
        address: str,
        server_name: str,
        certificates: grpc.ChannelCredentials | None,
        parse: Callable[[bytes], Any],
    ) -> None:
        self.certificates = certificates
        target = f"dns:///{address}"  # so that a host named `unix` is not read as a scheme
        if certificates is None:
            channel = grpc.aio.insecure_channel(target, CHANNEL_OPTIONS)
        else:
            named = [("grpc.default_authority", server_name)] if server_name else []
            channel = grpc.aio.secure_channel(target, certificates, [*CHANNEL_OPTIONS, *named])
        self._channel = channel
        self.info = channel.unary_unary(f"{_SERVICE}/Info", InfoRequest.SerializeToString, InfoResponse.FromString)
        self.run = channel.unary_stream(f"{_SERVICE}/Run", RunRequest.SerializeToString, parse)
        self.users = 1  # its peer, and each open call

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            _closing.add(task := asyncio.create_task(self._channel.close()))
            task.add_done_callback(_closing.discard)


class Peer:
    """A connection to a worker, which opens at the first call. `parse` reads the messages of `Run`."""

    def __init__(
        self,
        cluster: Cluster,
        address: str,
        server_name: str = "",
        parse: Callable[[bytes], Any] = RunResponse.FromString,
    ) -> None:
        self._cluster, self._headers = cluster, cluster.headers
        self._open = partial(_Channel, address, server_name, parse=parse)
        self._channel: _Channel | None = None
        self._is_retired = False

    async def info(self, stage: str, timeout: float) -> InfoResponse:
        with self._in_use() as channel:
            try:
                return await channel.info(InfoRequest(), timeout=timeout, metadata=self._headers)
            except grpc.RpcError as error:
                failure = _read_error(error, stage)
        if failure.code == grpc.StatusCode.DEADLINE_EXCEEDED:
            raise _silent(stage, timeout)
        raise failure if failure.code == grpc.StatusCode.FAILED_PRECONDITION else unavailable(str(failure))

    async def run(self, plan: RunRequest, caller: Caller) -> AsyncGenerator[Any]:
        """Yields the stage's events, without heartbeats. Closing the generator cancels the call."""
        headers = (("x-request-id", caller.request_id), *caller.trace_headers, *self._headers)
        with self._in_use() as channel:
            call = channel.run(plan, timeout=caller.link.time_remaining(), metadata=headers)
            idle_timeout, accepted = _IdleTimeout(plan.silence_s, call.cancel), False
            try:
                while (event := await idle_timeout.wait_for(call.read())) is not grpc.aio.EOF:
                    accepted = True
                    if not isinstance(event, RunResponse) or event.WhichOneof("event"):
                        yield event
            except TimeoutError:
                raise StageFailure(_silent(plan.stage, plan.silence_s), plan.stage, accepted) from None
            except grpc.RpcError as error:
                failure = _read_error(error, plan.stage)
                if failure.code in _RETRYABLE_CODES and not isinstance(failure, StageFailure):
                    failure = StageFailure(
                        failure, plan.stage, accepted and failure.code == grpc.StatusCode.UNAVAILABLE
                    )
                raise failure from None
            finally:
                idle_timeout.stop()
                call.cancel()

    def retire(self) -> None:
        """Closes the connection when its last call has ended."""
        self._is_retired = True
        self._drop_channel()

    def _drop_channel(self) -> None:
        if self._channel:
            self._channel.release()
        self._channel = None

    @contextmanager
    def _in_use(self) -> Iterator[_Channel]:
        certificates = self._cluster.certificates
        if self._channel is None or self._channel.certificates is not certificates:
            self._drop_channel()
            self._channel = self._open(certificates)
        channel = self._channel
        channel.users += 1
        if self._is_retired:  # a request had chosen this worker just before
            self._drop_channel()
        try:
            yield channel
        finally:
            channel.release()


class _IdleTimeout:
    """Cancels a call that sends nothing for too long.

    It counts timer ticks and not seconds, so that a pause of this process is not blamed on the peer.
    """

    def __init__(self, seconds: float, cancel: Callable[[], object]) -> None:
        self._interval, self._cancel = seconds / BEATS_PER_SILENCE, cancel
        self._ticks: int | None = None  # None while nothing is being read
        self._expired = False
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._tick) if seconds else None

    async def wait_for(self, read: Any) -> Any:
        self._ticks = 0
        try:
            return await read
        except asyncio.CancelledError:  # which is also how gRPC ends the read of a cancelled call
            if self._expired and not asyncio.current_task().cancelling():  # type: ignore[union-attr]
                raise TimeoutError from None
            raise
        finally:
            self._ticks = None

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._tick)
        if self._ticks is not None:
            self._ticks += 1
            if self._ticks > BEATS_PER_SILENCE:
                self._expired = True
                self._cancel()


def _silent(stage: str, seconds: float) -> BatonError:
    return unavailable(f"stage {stage!r} is unavailable: it has sent nothing for {seconds:g} s")


def _read_error(error: grpc.RpcError, stage: str) -> BatonError:
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:  # a client would take that for a fault in its own key
        return unusable(f"stage {stage!r} wants another cluster_token than its caller has")
    failure = from_call(error, f"stage {stage!r}")
    # A proxy resets the stream of a worker that has died, which gRPC reports under these codes, with no details.
    if error.code() in (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN) and rpc_status.from_call(error) is None:
        return unavailable(str(failure))
    return failure
