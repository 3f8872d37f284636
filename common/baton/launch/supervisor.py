"""Keeps a launcher's workers in step with its stack file and with the requests.

It starts the workers of a changed model beside the old ones, loads and unloads the models that have `idle_seconds`, and
restarts workers that die. A worker stops only when no version has it and the gateway has finished with it.
"""

import time
from collections.abc import Sequence

import structlog

from baton.config.settings import Stack
from baton.errors import BatonError
from baton.launch.children import Child
from baton.launch.messages import ModelUse, Update, Use
from baton.launch.models import LocalModel, LocalVersion
from baton.launch.placement import Wanted
from baton.launch.workers import LocalWorker, LocalWorkers, needs_of

log = structlog.get_logger()


class Supervisor:
    def __init__(self, models: dict[str, LocalModel], workers: LocalWorkers, gateway: Child) -> None:
        self._models, self._workers, self._gateway = models, workers, gateway
        self._sent = Update(models={})
        self._use = Use()

    def tick(self) -> None:
        for report in self._gateway.new_reports():
            self._use = Use.model_validate(report["use"])
        for worker in list(self._workers.all):
            self._tend(worker)
        self._tell_gateway()
        if self._gateway_is_in_step:
            for model in self._models.values():
                self._follow_gateway(model, self._use.models.get(model.alias))
        self._start_next_due()
        self._make_room()
        self._tell_gateway()
        if self._gateway_is_in_step:
            self._stop_unused()

    def apply(self, stack: Stack, wanted: Sequence[Wanted]) -> None:
        """Takes in an edited stack file. A model whose settings are the same is left alone."""
        models = {}
        for alias, settings in stack.models.items():
            version = LocalVersion(settings, [own for own in wanted if own.alias == alias])
            model = models[alias] = self._models.get(alias) or LocalModel(alias, version)
            if settings == model.current.settings:
                model.next = None
            elif not (model.next and settings == model.next.settings):
                model.next = version
                if version.wanted and (model.current.workers or not version.on_demand):
                    version.due_at = time.monotonic()
        self._models = models

    @property
    def _gateway_is_in_step(self) -> bool:
        return self._use.serial == self._sent.serial

    @property
    def _versions(self) -> list[tuple[LocalModel, LocalVersion]]:
        return [(model, version) for model in self._models.values() for version in model.versions]

    @property
    def _kept(self) -> set[LocalWorker]:
        return {worker for _, version in self._versions for worker in version.workers}

    def _tell_gateway(self) -> None:
        models = {alias: model.for_gateway() for alias, model in self._models.items()}
        if list(models.items()) != list(self._sent.models.items()):  # the order counts: the first is the default
            self._sent = Update(serial=self._sent.serial + 1, models=models)
            self._gateway.send(self._sent.model_dump(mode="json", exclude_unset=True))

    def _tend(self, worker: LocalWorker) -> None:
        for report in worker.child.new_reports():
            self._workers.record_report(worker, report)
        if worker.child.process.poll() is None:
            return
        self._workers.mark_idle(worker)
        if worker.has_served and worker.kill_at is None:
            worker.child.restart_when_due()
            return
        for model, version in self._versions:
            if worker in version.workers:
                self._fail(model, version, worker.child.cause_of_death())
        self._workers.remove(worker)

    def _fail(self, model: LocalModel, version: LocalVersion, problem: str) -> None:
        if version is model.next:
            log.error("change refused", model=model.alias, problem=problem)
            model.next = None
            return
        log.error("model failed to load", model=model.alias, problem=problem)
        version.unload()
        version.failures += 1
        version.problem = problem

    def _follow_gateway(self, model: LocalModel, use: ModelUse | None) -> None:
        for version in model.versions:
            problem = self._use.refused.get(version.number)
            if problem and (version.workers or version is model.next):
                return self._fail(model, version, problem)
        if use is None:  # the gateway is still reading its tokenizer
            return
        model.note(use)
        if model.next and use.version == model.next.number:
            model.current, model.next = model.next, None
        own, now = model.current, time.monotonic()
        if use.version != own.number or not own.wanted:
            return
        if not own.workers:
            is_wanted = use.waiting or not (own.on_demand or own.problem)
            if is_wanted and not model.next:
                own.due_at = own.due_at or now
        elif own.loaded_at is None and use.is_loaded:
            own.loaded_at = model.used_at = now
            for worker in own.workers:
                worker.has_served = True
            log.info("model ready", model=model.alias, seconds=round(now - own.started_at, 1))
        elif own.loaded_at and model.has_idled_too_long:
            self._unload(model, "idle")

    def _unload(self, model: LocalModel, cause: str) -> None:
        log.info("unloading model", model=model.alias, cause=cause)
        model.current.unload()

    def _start_next_due(self) -> None:
        """One version plans at a time, so that each plan counts the ones before it."""
        due = [(model, version) for model, version in self._versions if version.due_at]
        if not due or not all(worker.has_room for worker in self._workers.all):
            return
        model, version = min(due, key=lambda pair: pair[1].due_at or 0)
        version.due_at, version.started_at, version.problem = None, time.monotonic(), ""
        missing = version.take_over(model.current.workers if version is model.next else [])
        others = [own for other, own in self._versions if other is not model and not own.on_demand]
        staying = dict.fromkeys(worker for own in (version, *others) for worker in own.workers)
        log.info("loading model", model=model.alias, workers=len(missing))
        try:
            version.workers += self._workers.start(missing, list(staying))
        except (BatonError, OSError) as error:
            self._fail(model, version, str(error))

    def _make_room(self) -> None:
        """Lets the workers that have planned read their weights, once other models have left them the memory."""
        kept = self._kept
        new = [worker for worker in self._workers.all if worker in kept and not worker.has_room]
        if not new or any(worker.needs is None for worker in new):
            return
        holders = [worker for worker in self._workers.all if worker.has_room]
        needy = self._models[new[0].alias]
        if victim := self._victim(needy, self._workers.short_devices(new, kept.intersection(holders))):
            if victim is needy or victim.has_had_its_turn:
                self._unload(victim, f"{needy.alias} needs the room")
            return
        if self._workers.short_devices(new, holders) and not kept.issuperset(holders):
            return  # some are still finishing their requests
        for worker in new:  # if they still seem not to fit, their own plan has found that they fit tightly
            worker.grant_room()

    def _victim(self, needy: LocalModel, devices: set[str]) -> LocalModel | None:
        """An idle model before a busy one, and the least recently used first. Last is the version being replaced."""
        others = [model for model in self._models.values() if model is not needy and model.current.on_demand]
        for model in sorted(others, key=lambda model: (model.is_busy, model.used_at)):
            if devices & set(needs_of(model.current.workers)):
                return model
        if needy.next and devices & set(needs_of(set(needy.current.workers) - set(needy.next.workers))):
            return needy
        return None

    def _stop_unused(self) -> None:
        kept = self._kept
        for worker in self._workers.all:
            if not (worker in kept or worker.address in self._use.addresses):
                worker.stop_soon()
