"""The prompt cache on disk: one safetensors file for each block. docs/prompt-cache.md gives the format.

The engine thread reads. One background thread does all that changes the folder, in the order in which it was asked.
"""

import hashlib
import os
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import BoundedSemaphore

import safetensors.torch
import structlog
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.errors import summary, unusable
from baton_services.kv.folder import OVERHEAD, Folder, disk_bytes
from baton_services.kv.store import block_bytes
from baton_services.models.interfaces import Stateful

log = structlog.get_logger()

_VERSION = "1"
_HEADER_BYTES = 512
_BACKLOG_BYTES = 256 << 20  # state that may wait for a slow disk; what comes beyond it is not cached
_BACKLOG_TASKS = 1 << 16
_CLOSE_TIMEOUT_S = 3


def _metadata(name: str, state: Tensor) -> dict[str, str]:
    """A file's metadata. Its checksum detects damage from a power cut or a bad disk, so writes need no fsync."""
    layout = zlib.crc32(f"{name} {str(state.dtype).removeprefix('torch.')} {list(state.shape)}".encode())
    checksum = zlib.crc32(state.flatten().view(torch.uint8).numpy().data, layout)
    return {"format": "baton-prompt-cache", "version": _VERSION, "crc32": f"{checksum:08x}"}


class DiskCache:
    def __init__(self, model: Stateful, size: int, path: Path, identity: str) -> None:
        """`identity` names everything that the state depends on, other than the tokens and the salt."""
        self.capacity = max(0, size - OVERHEAD) // disk_bytes(block_bytes(model) + _HEADER_BYTES)
        self._path = path
        self._identity = f"{_VERSION} {identity} ".encode()
        self._folder = Folder(path, size)
        self._writer = ThreadPoolExecutor(1, "cache")
        self._tasks = BoundedSemaphore(_BACKLOG_TASKS)
        self._unwritten: dict[str, Tensor] = {}
        self._max_unwritten = max(1, min(size, _BACKLOG_BYTES) // block_bytes(model))
        self._damaged: set[str] = set()  # files that are queued for removal
        self._last_problem: int | None = None
        with suppress(OSError):
            path.mkdir(0o700, parents=True, exist_ok=True)
        if not (path.is_dir() and os.access(path, os.W_OK | os.X_OK)):
            raise unusable(f"cache_dir: {path} is not a folder that this process can make or write to")
        if self.capacity:
            self._in_background(self._folder.trim)

    def get(self, key: bytes) -> Tensor | None:
        name = self._name(key)
        if (state := self._unwritten.get(name)) is not None or not self._exists(name):
            return state
        try:
            with safe_open(self._path / name, "pt", backend="pread") as file:
                state = file.get_tensor("state")
                if file.metadata() != _metadata(name, state):
                    raise ValueError("its checksum or version is wrong")
        except (OSError, SafetensorError, ValueError) as error:
            log.warning("a cache file is unreadable, so it counts as a miss", file=name, reason=summary(error))
            self._damaged.add(name)
            self._in_background(lambda: self._folder.remove(name), lambda: self._damaged.discard(name))
            return None
        self._in_background(lambda: self._folder.touch(name))
        return state

    def touch(self, key: bytes) -> bool:
        name = self._name(key)
        if known := name in self._unwritten or self._exists(name):
            self._in_background(lambda: self._folder.touch(name))
        return known

    def put(self, key: bytes, state: Tensor) -> None:
        if not self.touch(key) and len(self._unwritten) < self._max_unwritten:
            name = self._name(key)
            self._unwritten[name] = state.to("cpu", copy=True, memory_format=torch.contiguous_format)
            self._in_background(lambda: self._write(name), lambda: self._unwritten.pop(name))

    def close(self) -> None:
        """Waits a short time for the queued writes to finish."""
        with suppress(TimeoutError):
            self._writer.submit(lambda: None).result(_CLOSE_TIMEOUT_S)

    def _name(self, key: bytes) -> str:
        return f"{hashlib.sha256(self._identity + key).hexdigest()}.safetensors"

    def _exists(self, name: str) -> bool:
        return name not in self._damaged and os.path.isfile(self._path / name)

    def _write(self, name: str) -> None:
        state = self._unwritten[name]
        self._folder.write(name, safetensors.torch.save({"state": state}, _metadata(name, state)))

    def _in_background(self, task: Callable[[], None], then: Callable[[], object] = lambda: None) -> None:
        """Queues the task for the writer thread. `then` runs whether the task succeeds, fails or is dropped."""

        def run() -> None:
            try:
                task()
            except OSError as error:
                if error.errno != self._last_problem:  # a full disk fails every write alike
                    log.warning("the prompt cache cannot write; requests go on without it", reason=summary(error))
                self._last_problem = error.errno
            finally:
                then()
                self._tasks.release()

        if self._tasks.acquire(blocking=False):
            self._writer.submit(run)
        else:
            then()
