"""Receives a request's body, within its size limit."""

import asyncio
from tempfile import SpooledTemporaryFile

import grpc
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from baton.config.limits import MAX_REQUEST_BYTES
from baton.errors import BatonError

_PIECE_BYTES = 1 << 20


class BodyReader:
    """The only reader of a connection. It reads the body, and then waits for a disconnect.

    A body waits in a temporary file until it is whole, so one that is slow or too large holds little memory.
    """

    def __init__(self, receive: Receive) -> None:
        self.key_limit: int | None = None
        self.size = 0
        self._receive = receive
        self._spool = UploadFile(SpooledTemporaryFile(_PIECE_BYTES))  # type: ignore[arg-type]  # noqa: SIM115
        self._whole = asyncio.Event()
        self._handed_over = False

    def check_size(self, size: int) -> None:
        for limit, name in ((self.key_limit, "this key's limit"), (MAX_REQUEST_BYTES, "the limit")):
            if limit and size > limit:
                raise BatonError(grpc.StatusCode.OUT_OF_RANGE, f"the body has more than {name} of {limit} bytes")

    async def __call__(self) -> Message:
        if self._handed_over:
            await asyncio.Future()  # the middleware cancels this when the caller leaves
        if not self._whole.is_set():
            await self._read_all()
        piece = await self._spool.read(_PIECE_BYTES)
        if len(piece) < _PIECE_BYTES:
            self._handed_over = True
            self.close()
        return {"type": "http.request", "body": piece, "more_body": not self._handed_over}

    async def _read_all(self) -> None:
        while not self._whole.is_set():
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            self.size += len(message["body"])
            self.check_size(self.size)
            await self._spool.write(message["body"])
            if not message["more_body"]:
                self._whole.set()
        await self._spool.seek(0)

    async def closed(self) -> None:
        await self._whole.wait()
        await self._receive()

    def close(self) -> None:
        self._spool.file.close()
