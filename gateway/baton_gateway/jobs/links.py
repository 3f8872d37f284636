"""Links to files. One is signed and expires, so it needs no API key."""

import hmac
import math
import time
import uuid

import grpc

from baton.errors import BatonError
from baton_gateway.database import Database
from baton_gateway.jobs import rows
from baton_gateway.jobs.outputs import Outputs

PATH = "/v1/outputs/"


class Links:
    def __init__(self, database: Database, outputs: Outputs, seconds: float) -> None:
        self._database, self._outputs, self._seconds = database, outputs, seconds

    async def store(self, files: list[tuple[bytes, str]]) -> list[str]:
        """Takes each file's bytes and MIME type, and returns its path. The files last as long as their links."""
        folder, paths = f"links/{uuid.uuid4().hex}", []
        await self._database.run(rows.add_leftover, folder, time.time() + self._seconds + 1)
        for number, (data, mime_type) in enumerate(files):
            paths.append(self.path_of(name := f"{folder}/{number}.{mime_type.partition('/')[2]}"))
            await self._outputs.write(name, data)
        return paths

    def path_of(self, name: str) -> str:
        expires = str(math.ceil(time.time() + self._seconds))
        return f"{PATH}{name}?expires={expires}&signature={self._signature(name, expires)}"

    async def check(self, name: str, expires: str, signature: str) -> None:
        self._database.check_exists("links")
        if not self._database.link_secret:
            await self._database.run(lambda _: None)  # which opens it
        if not hmac.compare_digest(self._signature(name, expires).encode(), signature.encode()):
            raise BatonError(grpc.StatusCode.PERMISSION_DENIED, "this link is not one that the server has made")
        if int(expires) < time.time():
            raise BatonError(grpc.StatusCode.PERMISSION_DENIED, "this link has expired")

    def _signature(self, name: str, expires: str) -> str:
        return hmac.new(self._database.link_secret, repr((name, expires)).encode(), "sha256").hexdigest()
