"""Follows a folder of adapters by polling, which also works on network disks and through Kubernetes' symlinks.

A change counts once two scans in a row have seen the same sizes and times. A file that is being written may look whole,
since some tools set its size first. No weights are read here.
"""

import asyncio
import hashlib
import math
import os
import stat
import time
import unicodedata
from collections import defaultdict
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import structlog

from baton.config.single_files import PICKLES
from baton.errors import BatonError, not_found
from baton_services.weights.files import open_safetensors

log = structlog.get_logger()

SCAN_SECONDS = 1
_HEADER_SECONDS = 0.02  # of each scan, for checking new files' headers
_WEIGHTS, _SETTINGS = ".safetensors", "adapter_config.json"


class FileStamp(NamedTuple):
    path: str
    size: int
    modified_ns: int
    changed_ns: int  # `cp -p` and rsync set the other time, and cannot set this one


Sources = dict[str, tuple[FileStamp, ...]]  # the files or folders that have one name, each with its files


@dataclass
class Entry:
    """One state of a name's files. A change makes a new one."""

    name: str
    sources: Sources
    problem: str = ""
    is_checked: bool = False  # its header, or all of it
    version: str = ""  # once it has been read
    size: int = 0
    read_at: float = -math.inf

    @property
    def source(self) -> str:
        return min(self.sources)

    @cached_property
    def mark(self) -> str:
        described = [(file.size, file.modified_ns) for file in self.sources[self.source]]
        return hashlib.sha256(repr(described).encode()).hexdigest()[:16]

    def is_unchanged(self) -> bool:
        return _stamps(self.source) == self.sources[self.source]


class Folder:
    def __init__(self, path: str, taken: Container[str]) -> None:
        """`taken` has the names of the adapters that the worker was started with."""
        self._path, self._taken = os.path.abspath(os.path.expanduser(path)), taken
        if not os.path.isdir(self._path):
            raise not_found(f"adapter_dir: {path!r} is no folder")
        self.entries: dict[str, Entry] = {}
        self.seen: dict[str, Sources] = {}  # by the last scan
        self.changes = 0  # counts those to `entries` and to their problems
        self.listed = asyncio.Event()  # set once `entries` has what was there at the start
        self._warned: set[str] = set()

    async def follow(self) -> None:
        await asyncio.to_thread(self.scan)
        while True:
            await asyncio.sleep(SCAN_SECONDS)
            await asyncio.to_thread(self.scan)
            self.listed.set()

    def scan(self) -> None:
        """It replaces `entries` and `seen` whole, so another thread may read them meanwhile."""
        try:
            found, warnings = self._list()
        except OSError as error:  # the last listing stands
            return self._warn({*self._warned, f"the folder cannot be read: {error.strerror}"})
        self._warn(warnings)
        entries = {name: entry for name, entry in self.entries.items() if name in found or name in self.seen}
        is_changed = len(entries) < len(self.entries)
        for name, sources in found.items():
            if sources == self.seen.get(name) and (name not in entries or entries[name].sources != sources):
                entries[name], is_changed = Entry(name, sources), True
        self._check_headers([entry for entry in entries.values() if not entry.is_checked])
        self.entries, self.seen = entries, found
        if is_changed:
            self.changes += 1

    def report(self, entry: Entry, problem: str) -> None:
        """Records why an entry cannot be used, or with no problem that it can. Callers never see the folder's path."""
        problem = problem.replace(self._path + os.sep, "")
        if problem != entry.problem:
            entry.problem = problem
            self.changes += 1
            if problem:
                log.warning("an adapter's file cannot be used", adapter=entry.name, problem=problem)

    def _list(self) -> tuple[dict[str, Sources], set[str]]:
        """Returns the sources by name, and what is wrong with the files that get no name."""
        found: dict[str, Sources] = defaultdict(dict)
        warnings = set()
        for filename in os.listdir(self._path):
            if filename.startswith("."):  # Kubernetes' `..data`, macOS's `._NAME`, and rsync's unfinished files
                continue
            path, (stem, ending) = f"{self._path}/{filename}", os.path.splitext(filename)
            if not (stamps := _stamps(path)):
                if ending.lower() in PICKLES:
                    warnings.add(f"{filename!r} is a pickle, and Baton reads only safetensors")
                continue
            name = unicodedata.normalize("NFC", stem if stamps[0].path == path else filename)  # macOS decomposes
            if name.encode(errors="replace").decode() != name:
                warnings.add(f"the name of {filename!a} is not UTF-8")
            elif name in self._taken:
                warnings.add(f"{filename!r} is left out, since --adapter gives the name {name!r} to another")
            else:
                found[name][path] = stamps
        return dict(found), warnings

    def _warn(self, warnings: set[str]) -> None:
        for warning in sorted(warnings - self._warned):
            log.warning("something in adapter_dir cannot be used", problem=warning)
        self._warned = warnings

    def _check_headers(self, entries: list[Entry]) -> None:
        """Finds truncated files before any request names them. Of thousands, each scan takes the newest few."""
        for entry in entries:
            if len(entry.sources) > 1:
                entry.is_checked = True
                self.report(entry, f"{' and '.join(sorted(entry.sources))} have the same name; remove one")
        deadline = time.monotonic() + _HEADER_SECONDS
        for entry in sorted(entries, key=lambda entry: -entry.sources[entry.source][0].changed_ns):
            weights = [file.path for file in entry.sources[entry.source] if file.path.lower().endswith(_WEIGHTS)]
            if len(weights) == 1 and not entry.is_checked:
                try:
                    with open_safetensors(Path(weights[0])):
                        pass
                except (BatonError, OSError) as error:
                    if entry.is_unchanged():
                        self.report(entry, str(error))
            entry.is_checked = True
            if time.monotonic() > deadline:
                return


def _stamps(path: str) -> tuple[FileStamp, ...]:
    """The files of the adapter at this path, through any symlinks. There are none if it is no adapter."""
    with suppress(OSError):  # it has just gone, or it is a broken link
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and path.lower().endswith(_WEIGHTS):
            return (_stamp(path, status),)
        if stat.S_ISDIR(status.st_mode):
            names = [name for name in sorted(os.listdir(path)) if not name.startswith(".")]
            if weights := [name for name in names if name.lower().endswith(_WEIGHTS)]:
                files = [f"{path}/{name}" for name in names if name in weights or name == _SETTINGS]
                return tuple(_stamp(file, os.stat(file)) for file in files)
    return ()


def _stamp(path: str, status: os.stat_result) -> FileStamp:
    return FileStamp(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
