"""Refuses a request that has been shown to kill workers, so that a client's own retries cannot go on killing them."""

import asyncio
import copy
import hashlib

import grpc
from cachetools import TTLCache
from google.protobuf.message import Message

from baton.errors import BatonError

_QUARANTINE_S = 300
_MAX_REMEMBERED = 1024
_PROOF = 2  # one worker may die by chance


class Quarantine:
    """Remembers the requests that were given up, each with its strikes: the lost workers that point to it alone."""

    def __init__(self) -> None:
        self._strikes: TTLCache[bytes, int] = TTLCache(_MAX_REMEMBERED, _QUARANTINE_S)  # by request hash

    async def check(self, message: Message) -> None:
        if (await self.strikes(message) or 0) >= _PROOF:
            problem = f"the same request has just lost too many workers, and is refused for {_QUARANTINE_S} s"
            raise BatonError(grpc.StatusCode.ABORTED, problem)

    async def strikes(self, message: Message) -> int | None:
        """None for a request that was not given up recently."""
        if not self._strikes:
            return None
        return self._strikes.get(await asyncio.to_thread(_request_hash, message))

    async def record(self, message: Message, strikes: int) -> bool:
        """Adds to a request's strikes, and says whether it is now in quarantine."""
        key = await asyncio.to_thread(_request_hash, message)
        before = self._strikes.get(key, 0)
        if before < _PROOF:  # or setting it would extend its time
            self._strikes[key] = before + strikes
        return before + strikes >= _PROOF


def _request_hash(message: Message) -> bytes:
    """Hashes a request without the fields that change on a retry. A request may be large, so call it in a thread."""
    same = copy.copy(message)
    for name in {"request_id", "arrival_time"} & set(same.DESCRIPTOR.fields_by_name):
        same.ClearField(name)
    return hashlib.sha256(same.SerializeToString(deterministic=True)).digest()
