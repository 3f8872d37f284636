"""HTTP connections: how long one may keep the gateway waiting, and how many there may be."""

import asyncio
import resource
import time
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

READ_S = 15  # for a request's headers, and for a silence in its body
IDLE_S = 75  # longer than common proxies keep a connection, so they never send on one that is closing
_MIN_BYTES_PER_S = 1024  # of a body, or a trickle could hold a connection for ever
_MIN_CAP = 4096
_DESCRIPTOR_SHARE = 0.5  # the rest is for gRPC, the workers, and the files that hold uploads
_BUSY_SHARE = 2 / 3  # of the cap. A second key's share of that again still fits


class Connection(H11Protocol):
    """uvicorn's connection, with a time by which its client must have sent more."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.closed = asyncio.Event()
        self.heard_at = time.monotonic()
        self._due = self.heard_at + READ_S

    @property
    def awaits_request(self) -> bool:
        """False while the gateway owes an answer, or has stopped reading of its own accord."""
        if self.cycle is None or self.cycle.response_complete:
            return True
        return self.conn.their_state is h11.SEND_BODY and not self.flow.read_paused

    @property
    def awaits_client(self) -> bool:
        return self.awaits_request or self.flow.write_paused

    def is_overdue(self, now: float) -> bool:
        """A client that is slow to read an answer is never overdue."""
        if not self.awaits_request or (self.flow and self.flow.write_paused):
            self._due = now + READ_S
        return now > self._due

    def data_received(self, data: bytes) -> None:
        self.heard_at = time.monotonic()
        cycle = self.cycle
        super().data_received(data)
        latest = self.heard_at + READ_S
        if self.cycle is not cycle:  # the headers are whole
            self._due = latest
        elif cycle and not cycle.response_complete:
            self._due = min(latest, self._due + len(data) / _MIN_BYTES_PER_S)
        else:  # part of the headers, or the rest of a refused body, which is dropped so that the client sees the answer
            self._due = min(latest, self._due)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.closed.set()

    def on_response_complete(self) -> None:
        self.heard_at = time.monotonic()
        self._due = self.heard_at + (READ_S if self.conn.their_state is h11.SEND_BODY else IDLE_S)
        super().on_response_complete()


def connection_cap(max_requests: int) -> int:
    """Above `max_requests` where the descriptors allow, so that the excess gets an answer with a hint."""
    wanted = max(_MIN_CAP, 2 * max_requests)
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors == resource.RLIM_INFINITY:
        return wanted
    return min(wanted, int(descriptors * _DESCRIPTOR_SHARE))


def request_cap(max_requests: int) -> int:
    """Below the cap on connections, since one that waits for its answer cannot be closed to make room."""
    return int(connection_cap(max_requests) * _BUSY_SHARE)
