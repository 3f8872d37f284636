"""The sequences of resumable requests, kept for their follow-ups.

A session keeps its tokens until it expires, and its blocks only until a running request needs them.
"""

import math
import threading
import time
from collections import OrderedDict, deque
from dataclasses import dataclass

import grpc

from baton.errors import BatonError
from baton.v1.stage_pb2 import Resumption
from baton_services.kv.row import Row
from baton_services.kv.store import KvStore

DEFAULT_SECONDS = 300.0
_MAX_BYTES = 1 << 30  # of tokens and features, in host memory
_TOKEN_BYTES = 48
_ROW_BYTES = 2048


@dataclass
class _Session:
    row: Row
    size: int
    ends_at: float = math.inf


class SessionStore:
    """Handlers call `open` and `find`. The engine thread calls the rest."""

    def __init__(self, store: KvStore, seconds: float) -> None:
        self._store = store
        self._seconds = seconds
        self._all: dict[str, _Session] = {}  # entered at `open`, since a stop string ends a call before its job leaves
        self._ended: deque[str] = deque()  # the oldest first
        self._resident: OrderedDict[str, Row] = OrderedDict()  # the ended sessions that still have blocks
        self._size = 0
        self._lock = threading.Lock()

    def open(self, name: str, row: Row, max_tokens: int) -> None:
        features = sum(placeholder.feature.nbytes for placeholder in row.features)
        size = _ROW_BYTES + _TOKEN_BYTES * (len(row.ids) + max_tokens) + features
        with self._lock:
            if name in self._all:
                raise BatonError(grpc.StatusCode.ALREADY_EXISTS, "hold_as: this plan has come before", "hold_as")
            if self._size + size > _MAX_BYTES and not self._oldest_has_expired():  # an idle engine expires nothing
                message = "resumable: this worker holds all the state that it can; try again later"
                raise BatonError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, "resumable")
            self._all[name] = _Session(row, size)
            self._size += size

    def find(self, resumption: Resumption) -> Row:
        session = self._all.get(resumption.name)
        if not (session and session.ends_at > time.monotonic() and 0 < resumption.length <= len(session.row.ids)):
            message = "resume: that request's state is not held; its time has passed, or its worker has restarted"
            raise BatonError(grpc.StatusCode.NOT_FOUND, message, "resume")
        return session.row

    def keep(self, name: str, unused_tokens: int) -> None:
        """Starts the expiry time of a session whose job has ended."""
        with self._lock:
            session = self._all[name]
            spare = _TOKEN_BYTES * unused_tokens
            session.ends_at = time.monotonic() + self._seconds
            session.size -= spare
            self._size -= spare
            self._ended.append(name)
        self._resident[name] = session.row

    def discard(self, name: str) -> None:
        with self._lock:
            self._size -= self._all.pop(name).size

    def expire(self) -> None:
        while self._oldest_has_expired():
            with self._lock:
                name = self._ended.popleft()
            self.discard(name)
            if row := self._resident.pop(name, None):
                self._store.release(row)

    def make_room(self, blocks: int) -> None:
        """Moves the oldest sessions' state to the prompt cache, until this many blocks are free."""
        while self._store.free < blocks and self._resident:
            self._store.release(self._resident.popitem(last=False)[1])

    def _oldest_has_expired(self) -> bool:
        return bool(self._ended) and self._all[self._ended[0]].ends_at <= time.monotonic()
