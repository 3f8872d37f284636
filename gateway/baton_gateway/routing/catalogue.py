"""The gateway's models, which come, change and go while it serves.

A changed model is built and tried beside the old one. New requests then go to it, and those in flight keep the old.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import count

import grpc
import structlog

from baton.config.settings import GatewaySettings, ModelSettings
from baton.errors import BatonError, not_found, summary, unusable
from baton.fairness.places import Places
from baton.launch.messages import ModelUse, Update, Use, Version
from baton.telemetry import metrics
from baton_gateway.planning.rewriting import check_writer
from baton_gateway.planning.served_model import ServedModel
from baton_gateway.routing.editions import Edition

log = structlog.get_logger()


@dataclass(eq=False)
class Entry:
    """What an alias stands for."""

    current: Edition
    next: Edition | None = None
    places: Places = field(default_factory=Places)
    arrivals: int = 0
    waiters: set[asyncio.Future[None]] = field(default_factory=set)  # the requests that wait for it to load

    def release_waiters(self, error: BatonError | None = None) -> None:
        for waiter in self.waiters:
            if waiter.done():  # its caller has gone
                continue
            if error:
                waiter.set_exception(BatonError(error.code, str(error), error.field))
            else:
                waiter.set_result(None)
        self.waiters.clear()


class Catalogue:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._numbers = count(1)  # of versions, where no launcher gives them
        versions = {
            alias: Version(number=settings.versions.get(alias) or next(self._numbers), settings=entry)
            for alias, entry in settings.models.items()
        }
        self.entries = {alias: Entry(self._build(alias, version)) for alias, version in versions.items()}
        for entry in self.entries.values():
            entry.current.export_metrics()
        self._update = Update(models={alias: (version,) for alias, version in versions.items()})
        self._building: dict[int, asyncio.Task[Edition]] = {}  # by the version's number
        self._refused: dict[int, str] = {}  # the causes, by the version's number
        self._leaving: list[Edition] = []

    def named(self, name: str) -> Entry | None:
        """Clients of other servers name a model as it was loaded. Of several aliases for it, the first wins."""
        by_source = (entry for entry in self.entries.values() if entry.current.version.settings.model == name)
        return self.entries.get(name or next(iter(self.entries), "")) or next(by_source, None)

    def find(self, name: str) -> Entry:
        if entry := self.named(name):
            return entry
        message = f"model: unknown model {name[:80]!r}; this gateway serves {', '.join(self.entries)}"
        raise BatonError(grpc.StatusCode.NOT_FOUND, message, "model")

    @asynccontextmanager
    async def using(self, entry: Entry, on_wait: Callable[[], Awaitable[None]] | None = None) -> AsyncIterator[Edition]:
        """Waits until the model is loaded, and keeps that version's workers for as long as the block runs."""
        entry.arrivals += 1
        if entry.current.must_wait and on_wait:
            await on_wait()
        while entry.current.must_wait:
            if entry not in self.entries.values():
                raise _removed(entry)
            entry.waiters.add(waiter := asyncio.get_running_loop().create_future())
            try:
                await waiter
            finally:
                entry.waiters.discard(waiter)
        edition = entry.current
        if edition.refusal:
            raise unusable(str(edition.refusal))
        edition.running += 1
        try:
            yield edition
        finally:
            edition.running -= 1

    def follow_file(self, models: dict[str, ModelSettings]) -> None:
        """With no launcher, a change of addresses alone keeps the version, so requests in flight can fail over."""
        versions = {}
        for alias, settings in models.items():
            served = self.entries[alias].current.version if alias in self.entries else None
            is_same = served and _without_addresses(served.settings) == _without_addresses(settings)
            number = served.number if served and is_same and not self._settings.mesh else next(self._numbers)
            versions[alias] = (Version(number=number, settings=settings),)
        self.follow(Update(models=versions))

    def follow(self, update: Update) -> None:
        self._update = update
        versions = {version.number: version for own in update.models.values() for version in own}
        self._refused = {number: problem for number, problem in self._refused.items() if number in versions}
        for alias, entry in self.entries.items():
            for edition in filter(None, (entry.current, entry.next)):
                if not (version := versions.get(edition.version.number)):
                    continue
                if version.failures > edition.version.failures:
                    entry.release_waiters(unusable(f"model {alias!r} failed to load: {version.problem}"))
                edition.follow(version)

    def tick(self) -> None:
        for alias, (*_, newest) in self._update.models.items():
            self._advance(alias, newest)
        self._drop_unlisted()
        for edition in self._editions:
            edition.tick()
        for alias, entry in self.entries.items():
            self._swap_if_ready(alias, entry)
            if not entry.current.must_wait:
                entry.release_waiters()
        for edition in [edition for edition in self._leaving if not edition.running]:
            self._leaving.remove(edition)
            edition.close()

    def use(self) -> Use:
        models, refused = {}, dict(self._refused)
        for alias, entry in self.entries.items():
            own = entry.current
            models[alias] = ModelUse(
                version=own.version.number,
                is_loaded=own.is_loaded,
                running=own.running,
                waiting=len(entry.waiters),
                arrivals=entry.arrivals,
            )
            if own.refusal:
                refused[own.version.number] = str(own.refusal)
        addresses = {address for edition in self._editions for pool in edition.pools for address in pool.addresses}
        return Use(serial=self._update.serial, models=models, refused=refused, addresses=frozenset(addresses))

    @property
    def _editions(self) -> list[Edition]:
        listed = [edition for entry in self.entries.values() for edition in (entry.current, entry.next) if edition]
        return listed + self._leaving

    def _build(self, alias: str, version: Version) -> Edition:
        settings = self._settings.model_copy(update={"models": {alias: version.settings}})
        model = ServedModel(alias, settings, *version.settings.open())
        if model.writer:
            check_writer(model.writer)
        return Edition(model, version)

    def _advance(self, alias: str, version: Version) -> None:
        """Builds the version on a thread, since that reads its tokenizer, and then lists it."""
        entry, number = self.entries.get(alias), version.number
        if entry and entry.next and entry.next.version.number != number:
            self._leaving.append(entry.next)
            entry.next = None
        if number in self._refused or (entry and (entry.next or entry.current.version.number == number)):
            return
        if number not in self._building:
            self._building[number] = asyncio.create_task(asyncio.to_thread(self._build, alias, version))
        if not self._building[number].done():
            return
        try:
            edition = self._building.pop(number).result()
            edition.follow(version)
        except Exception as error:  # a bad model stops no other
            return self._refuse(alias, number, str(error) if isinstance(error, BatonError) else summary(error))
        if entry:
            entry.next = edition
        else:
            log.info("model added", model=alias)
            self.entries[alias] = Entry(edition)
            edition.export_metrics()

    def _refuse(self, alias: str, number: int, problem: str) -> None:
        self._refused[number] = problem
        if not (self._update.serial and alias in self.entries):  # otherwise the launcher says so
            log.error("change refused", model=alias, problem=problem)

    def _swap_if_ready(self, alias: str, entry: Entry) -> None:
        if not (new := entry.next):
            return
        if new.refusal:
            self._refuse(alias, new.version.number, str(new.refusal))
            self._leaving.append(new)
        elif new.is_loaded or new.version.is_unloaded:
            log.info("model changed", model=alias)
            self._leaving.append(entry.current)
            entry.current = new
            new.export_metrics()
        else:
            return
        entry.next = None

    def _drop_unlisted(self) -> None:
        """Also puts the models in the file's order, since the first is the default."""
        numbers = {version.number for own in self._update.models.values() for version in own}
        self._building = {number: task for number, task in self._building.items() if number in numbers}
        listed = {alias: self.entries[alias] for alias in self._update.models if alias in self.entries}
        if not listed:  # the old ones serve until a new one can
            return
        for alias in self.entries.keys() - listed.keys():
            log.info("model removed", model=alias)
            entry = self.entries[alias]
            entry.release_waiters(_removed(entry))
            self._leaving.extend(filter(None, (entry.current, entry.next)))
            for pool in entry.current.pools:
                with suppress(KeyError):
                    metrics.REPLICAS_READY.remove(alias, pool.stage.id)
        self.entries = listed


def _removed(entry: Entry) -> BatonError:
    return not_found(f"model {entry.current.model.alias!r} was removed while the request waited for it")


def _without_addresses(settings: ModelSettings) -> ModelSettings:
    return settings.model_copy(update={"stages": dict.fromkeys(settings.stages)})
