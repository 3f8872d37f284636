"""A worker's adapters: those that it was started with, and the versions of those in its folder.

Everything here runs on the event loop. A file is read on a thread of its own, and then handed to the engine between two
steps. One adapter at a time is on its way, which bounds the host's memory.

Passes select a folder's adapter by a key that has its version, so two versions can share a batch and no memo can
mistake one for the other.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import grpc
import structlog

from baton.errors import BatonError, invalid, summary
from baton.v1.stage_pb2 import AdapterAnswer, AdapterFolder, AdapterQuery, InfoResponse, RunRequest
from baton_services.adapters.folder import Entry, Folder
from baton_services.adapters.pool import Pool
from baton_services.backends.threads import use_one_thread
from baton_services.kv.row import LoraSelection
from baton_services.stages.prompt import check_adapter_versions, select_loras
from baton_services.weights.build import LoadedModel
from baton_services.weights.lora_layers import AdapterLayers, HostAdapter

log = structlog.get_logger()

_RETRY_SECONDS = 30  # a bad file is read again after this long, since the fault may have been the disk's
_LEAST_BYTES = 1024  # so that the versions of a file with nothing for this stage are evicted too


class Library:
    def __init__(
        self,
        model: LoadedModel,
        folder: Folder | None,
        budget: int,
        between_steps: Callable[[Callable[[], None]], Awaitable[None]],
    ) -> None:
        self._loaded, self._between_steps = model.adapters, between_steps
        self._layers: AdapterLayers = model.adapter_layers
        self._folder = folder
        self.pool = Pool(budget)
        self._latest: dict[str, str] = {}  # the version of each name's last good file
        self._loading = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None  # the loop holds tasks only weakly
        self._reader = ThreadPoolExecutor(1, "adapters", use_one_thread)
        self._listing, self._listed_at = AdapterFolder(), -1
        self._stand_ins: set[str] = set()  # listed names whose file is bad, and whose earlier version serves

    def describe(self, info: InfoResponse) -> None:
        if not self._folder:
            return
        if self._listed_at != (changes := self._folder.changes):
            entries = self._folder.entries
            self._latest = {name: version for name, version in self._latest.items() if name in entries}
            marks = {name: entry.mark for name, entry in entries.items() if not entry.problem}
            self._stand_ins = set(filter(self._holds_earlier, self._latest.keys() - marks.keys()))
            marks |= {name: self._listing.marks.get(name, self._latest[name]) for name in self._stand_ins}
            self._listing, self._listed_at = AdapterFolder(marks=marks), changes
        info.adapter_folder.SetInParent()
        info.adapter_folder.MergeFrom(self._listing)

    async def answer(self, query: AdapterQuery) -> AdapterAnswer:
        answer = AdapterAnswer()
        for name in query.names:
            if name in self._loaded:
                answer.adapters[name].hashes.append(self._loaded[name])
                continue
            latest, start = await self._latest_version(name), _key(name, "")
            self.pool.touch(_key(name, latest))
            held = (key.removeprefix(start) for key in self.pool.resident if key.startswith(start))
            answer.adapters[name].hashes.extend(dict.fromkeys([latest, *held]))
        return answer

    def select(self, plan: RunRequest) -> LoraSelection:
        pooled = self._pooled(plan)
        check_adapter_versions({k: v for k, v in plan.adapter_versions.items() if k not in pooled}, self._loaded)
        loras = select_loras(plan.adapters, self._loaded, pooled)
        if not pooled:
            return loras
        keys = {name: _key(name, version) for name, version in pooled.items()}
        return replace(loras, scales={keys.get(name, name): scale for name, scale in loras.scales.items()})

    @asynccontextmanager
    async def holding(self, plan: RunRequest) -> AsyncIterator[None]:
        """Keeps the plan's versions on the device while the block runs."""
        if not (pooled := self._pooled(plan)):
            yield
            return
        sizes = {_key(name, version): await self._size_of(name, version) for name, version in pooled.items()}
        if sum(sizes.values()) > self.pool.budget:
            raise invalid("adapters", f"together they {self._too_large(sum(sizes.values()))}")
        async with self.pool.pin(sizes, plan.caller):
            for name, version in pooled.items():
                await self._bring(name, version)
            yield

    def _pooled(self, plan: RunRequest) -> dict[str, str]:
        """The versions of the plan's adapters that are to come from the folder."""
        versions = plan.adapter_versions if self._folder else {}
        return {name: versions[name] for name in plan.adapters if name not in self._loaded and versions.get(name)}

    def _holds_earlier(self, name: str) -> bool:
        return _key(name, self._latest.get(name, "")) in self.pool.resident

    async def _latest_version(self, name: str) -> str:
        """That of the name's file or, while the file is bad or being written, the one before it."""
        folder = self._folder
        if not (folder and (name in folder.entries or name in folder.seen)):
            raise invalid("adapters", f"unknown adapter {name[:80]!r}; ListModels has the names")
        entry = await self._read_entry(name)
        if entry and entry.version and not entry.problem:
            return entry.version
        if self._holds_earlier(name):
            return self._latest[name]
        if entry and entry.problem and folder.seen.get(name) == entry.sources:
            raise invalid("adapters", f"{name!r} cannot be used: {entry.problem}")
        raise _changing(name)

    async def _size_of(self, name: str, version: str) -> int:
        if (key := _key(name, version)) in self.pool.resident:
            return self.pool.resident[key]
        entry = await self._read_entry(name)
        if not entry or entry.version != version:
            raise _changing(name)
        return entry.size

    async def _read_entry(self, name: str) -> Entry | None:
        """Returns the name's entry, after reading its files if that has not been done."""
        assert self._folder
        entry = self._folder.entries.get(name)
        if entry and _is_unread(entry):
            await self._in_turn(lambda: _is_unread(entry), partial(self._load, entry))
        return entry

    async def _bring(self, name: str, version: str) -> None:
        """Loads a pinned version."""
        assert self._folder
        if (key := _key(name, version)) in self.pool.resident:
            return
        if (entry := self._folder.entries.get(name)) and entry.version in ("", version) and not entry.problem:
            await self._in_turn(lambda: key not in self.pool.resident, partial(self._load, entry))
        if key not in self.pool.resident:
            raise _changing(name)

    async def _in_turn(self, is_needed: Callable[[], bool], load: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """A load that has begun is finished even if its request is cancelled, so the pool and the layers agree."""
        await self._loading.acquire()
        if not is_needed():  # an earlier request's load has done it
            return self._loading.release()
        self._task = asyncio.create_task(load())
        self._task.add_done_callback(lambda _: self._loading.release())
        await asyncio.shield(self._task)

    async def _load(self, entry: Entry) -> None:
        """Reads the entry, and puts it on the device if there is room beside the pinned adapters."""
        assert self._folder
        result = await asyncio.get_running_loop().run_in_executor(self._reader, self._read, entry)
        if result is None:  # the next scans will make a new entry
            return
        entry.is_checked, entry.read_at = True, time.monotonic()
        if isinstance(result, str):
            entry.version = ""
            return self._folder.report(entry, result)
        entry.version, entry.size = result.version, max(result.size, _LEAST_BYTES)
        self._folder.report(entry, "")
        self._latest[entry.name] = entry.version
        key = _key(entry.name, entry.version)
        if key not in self.pool.resident and self.pool.has_room({key: entry.size}):
            leaving = self.pool.make_room(entry.size)
            if any(gone.rpartition("/")[0] in self._stand_ins for gone in leaving):
                self._listed_at = -1
            await self._between_steps(partial(self._layers.swap, leaving, key, result))
            self.pool.resident[key] = entry.size
            log.info(
                "adapter loaded", adapter=entry.name, version=entry.version, bytes=entry.size, evicted=len(leaving)
            )

    def _read(self, entry: Entry) -> HostAdapter | str | None:
        """Returns the adapter or what is wrong with it, or None if its files are no longer those of the entry."""
        if not entry.is_unchanged():
            return None
        result: HostAdapter | str
        try:
            result = adapter = self._layers.read(entry.source)
            if max(adapter.size, _LEAST_BYTES) > self.pool.budget:
                result = f"it would {self._too_large(max(adapter.size, _LEAST_BYTES))}"
        except BatonError as error:
            result = str(error)
        except Exception as error:  # anything can be in a file
            result = summary(error)
        return result if entry.is_unchanged() else None

    def _too_large(self, size: int) -> str:
        return f"take {size:,} bytes, and the worker's adapter_memory is {self.pool.budget:,}"


def _key(name: str, version: str) -> str:
    return f"{name}/{version}"  # no name has a slash


def _is_unread(entry: Entry) -> bool:
    if entry.problem:
        return len(entry.sources) == 1 and time.monotonic() - entry.read_at > _RETRY_SECONDS
    return not entry.version


def _changing(name: str) -> BatonError:
    """The gateway asks again for the versions, and plans anew."""
    return BatonError(grpc.StatusCode.ABORTED, f"the file of adapter {name[:80]!r} has changed", "adapter_versions")
