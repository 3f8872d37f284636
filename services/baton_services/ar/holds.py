"""The sequences of resumable requests, kept for their follow-ups.

A hold keeps its tokens for the whole time, and its blocks until a running request needs them.
"""

import math
import threading
import time
from dataclasses import dataclass

import grpc

from baton.errors import BatonError
from baton.v1.stage_pb2 import Resumption
from baton_services.kv.row import Row
from baton_services.kv.store import KvStore

DEFAULT_SECONDS = 300.0
_MOST_BYTES = 1 << 30  # of tokens and features, in host memory
_TOKEN_BYTES, _ROW_BYTES = 48, 2048


@dataclass
class _Hold:
    row: Row
    size: int = 0
    ends_at: float = math.inf


class Holds:
    """Handlers call `open` and `find`. The engine thread calls the rest."""

    def __init__(self, store: KvStore, seconds: float = DEFAULT_SECONDS) -> None:
        self._store = store
        self._seconds = seconds
        self._running: dict[str, _Hold] = {}  # a stop string ends a call before its job has left
        self._ended: dict[str, _Hold] = {}  # the oldest first
        self._size = 0
        self._lock = threading.Lock()

    def open(self, name: str, row: Row) -> None:
        with self._lock:
            now = time.monotonic()  # an idle engine expires nothing
            if self._size >= _MOST_BYTES and next(iter(self._ended.values())).ends_at > now:
                message = "resumable: this worker holds all the state that it can; try again later"
                raise BatonError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, "resumable")
            self._running[name] = _Hold(row)

    def find(self, wanted: Resumption) -> Row:
        with self._lock:
            hold = self._running.get(wanted.name) or self._ended.get(wanted.name)
        if not (hold and hold.ends_at > time.monotonic() and 0 < wanted.length <= len(hold.row.ids)):
            message = "resume: that request's state is not held; its time has passed, or its worker has restarted"
            raise BatonError(grpc.StatusCode.NOT_FOUND, message, "resume")
        return hold.row

    def keep(self, name: str) -> None:
        with self._lock:
            hold = self._ended[name] = self._running.pop(name)
            features = sum(placed.feature.nbytes for placed in hold.row.features)
            hold.size = _ROW_BYTES + _TOKEN_BYTES * len(hold.row.ids) + features
            hold.ends_at = time.monotonic() + self._seconds
            self._size += hold.size

    def discard(self, name: str) -> None:
        with self._lock:
            del self._running[name]

    def expire(self) -> None:
        while self._ended and self._ended[name := next(iter(self._ended))].ends_at <= time.monotonic():
            with self._lock:
                hold = self._ended.pop(name)
                self._size -= hold.size
            self._store.release(hold.row)

    def make_room(self, blocks: int) -> None:
        """The oldest give their state up to the prompt cache, until this many blocks are free."""
        for hold in self._ended.values():
            if self._store.free >= blocks:
                return
            self._store.release(hold.row)
