"""The files of jobs and of links, in a folder or, through fsspec, in an object store such as S3."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import fsspec
import grpc
import structlog

from baton.client.files import write_file
from baton.errors import BatonError, not_found, summary, unusable
from baton.rpc.tensors import CHUNK_BYTES

log = structlog.get_logger()

Result = TypeVar("Result")

_THREADS = 8
_RETRY_S = 2


class OutputsAway(BatonError):
    def __init__(self, error: Exception) -> None:
        cause = os.strerror(number) if (number := getattr(error, "errno", None)) else "they cannot be reached"
        problem = f"the server's outputs are unavailable ({cause}); try again later"
        super().__init__(grpc.StatusCode.UNAVAILABLE, problem, retry_after=_RETRY_S)


class Outputs:
    def __init__(self, location: str) -> None:
        """Names are Baton's own, with a slash between folders."""
        self._is_local = "://" not in location
        self._pool = ThreadPoolExecutor(_THREADS, "outputs")
        options = {} if self._is_local else {"use_listings_cache": False}  # other gateways write there too
        try:
            self._files, self._root = fsspec.core.url_to_fs(location, **options)
        except ImportError:
            extra = 'Baton with its extra "s3"' if location.startswith("s3") else "fsspec's package for it"
            raise unusable(f"outputs: to write to {location.partition(':')[0]}, install {extra}") from None
        except ValueError as error:
            raise unusable(f"outputs: {error}") from None

    async def write(self, name: str, data: bytes) -> None:
        """A file is whole or absent."""
        await self._run(self._write, f"{self._root}/{name}", data)

    async def size(self, name: str) -> int:
        return await self._run(self._files.size, f"{self._root}/{name}")

    async def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        return await self._run(self._files.cat_file, f"{self._root}/{name}", start=start, end=end)

    async def pieces(self, name: str, start: int, end: int) -> AsyncIterator[bytes]:
        for own in range(start, end, CHUNK_BYTES):
            yield await self.read(name, own, min(own + CHUNK_BYTES, end))

    async def names_in(self, folder: str) -> list[str]:
        return [path.rpartition("/")[2] for path in await self._run(self._files.find, f"{self._root}/{folder}")]

    async def delete(self, name: str) -> None:
        """Takes a file, or a folder with all in it."""
        await self._run(self._delete, f"{self._root}/{name}")

    def _write(self, path: str, data: bytes) -> None:
        if not self._is_local:
            return self._files.pipe_file(path, data)
        Path(self._root).mkdir(0o700, parents=True, exist_ok=True)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_file(Path(path), data)

    def _delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm(path, recursive=True)

    async def _run(self, call: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        try:
            return await asyncio.wrap_future(self._pool.submit(call, *args, **kwargs))
        except Exception as error:  # each store's library has its own
            if isinstance(error, FileNotFoundError) and call != self._write:
                raise not_found("the file is not in the server's outputs") from None
            log.error("the outputs are unavailable", cause=summary(error))
            raise OutputsAway(error) from None
