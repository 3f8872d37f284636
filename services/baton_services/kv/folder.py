"""A folder of cache files that stays under a size, even with several writers or a writer that crashes.

A file's age is its modification time. `ledger` holds the bytes in use, and its lock lets one process at a time add or
remove files. It rises before a write and falls after a removal, so a crash can only leave it too high, and every scan
of the folder sets it right.
"""

import fcntl
import os
import re
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_ENTRY = re.compile(r"[0-9a-f]{64}\.safetensors")  # nothing else is counted or removed
_PAGE = 4096
_LEDGER = struct.Struct("<QI")  # the bytes, and their checksum
OVERHEAD = 2 * _PAGE  # the ledger, and the folder itself


def disk_bytes(size: int) -> int:
    """The bytes that a file takes on disk: whole pages, and its directory entry."""
    return -(-size // _PAGE) * _PAGE + 256


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)


class Folder:
    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self._room = size - OVERHEAD
        self._incoming = path / "incoming.part"
        self._oldest: list[tuple[int, str]] = []  # (time, name) at the last scan, the oldest last
        self._ledger = -1
        self._used = 0

    def trim(self) -> None:
        with self._locked():
            self._scan()
            self._make_room(0)

    def touch(self, name: str) -> None:
        now = time.time_ns()  # the kernel's own stamps are milliseconds apart
        with suppress(FileNotFoundError):
            os.utime(self._path / name, ns=(now, now))

    def write(self, name: str, content: bytes) -> None:
        with self._locked():
            if not (self._path / name).exists() and self._make_room(disk_bytes(len(content))):
                self._record(self._used + disk_bytes(len(content)))
                try:
                    with open(self._incoming, "wb", opener=_open_private) as file:
                        file.write(content)
                    self._incoming.replace(self._path / name)
                except OSError:
                    self._incoming.unlink(missing_ok=True)
                    self._record(self._used - disk_bytes(len(content)))
                    raise
            self.touch(name)

    def remove(self, name: str) -> None:
        with self._locked():
            self._remove(name)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._path.mkdir(0o700, parents=True, exist_ok=True)  # each time, since users may delete it
        with open(self._path / "ledger", "r+b", opener=_open_private) as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            self._ledger = ledger.fileno()
            stored = os.pread(self._ledger, _LEDGER.size, 0)
            self._used = int.from_bytes(stored[:8], "little")
            if stored != self._entry(self._used):
                self._scan()
            yield

    def _make_room(self, size: int) -> bool:
        """Removes the oldest files until `size` more bytes fit, and says whether they do.

        A file written after the last scan is newer than all that the scan listed, so one scan serves many calls.
        """
        if size > self._room:
            return False
        while self._used + size > self._room:
            if self._oldest:
                modified, name = self._oldest.pop()
                self._remove(name, unless_touched_since=modified)
            else:
                self._scan()
        return True

    def _remove(self, name: str, unless_touched_since: int | None = None) -> None:
        with suppress(FileNotFoundError):
            status = (self._path / name).stat()
            if unless_touched_since in (None, status.st_mtime_ns):
                (self._path / name).unlink()
                self._record(max(0, self._used - disk_bytes(status.st_size)))

    def _scan(self) -> None:
        self._incoming.unlink(missing_ok=True)
        with os.scandir(self._path) as listing:
            files = {file.name: file.stat() for file in listing if _ENTRY.fullmatch(file.name) and file.is_file()}
        self._oldest = sorted(((status.st_mtime_ns, name) for name, status in files.items()), reverse=True)
        self._record(sum(disk_bytes(status.st_size) for status in files.values()))

    def _record(self, used: int) -> None:
        self._used = used
        os.pwrite(self._ledger, self._entry(used), 0)

    @staticmethod
    def _entry(used: int) -> bytes:
        return _LEDGER.pack(used, zlib.crc32(used.to_bytes(8, "little")))
