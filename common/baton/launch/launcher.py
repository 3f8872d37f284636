"""Starts a stack's workers and its gateway as child processes, keeps them running, and ends them with itself."""

import secrets
import select
import signal
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import structlog

from baton.config.settings import GatewaySettings, Stack
from baton.config.stack_changes import StackChanges
from baton.errors import BatonError, unusable
from baton.launch.children import Child
from baton.launch.models import LocalModel, LocalVersion
from baton.launch.placement import local_workers
from baton.launch.supervisor import Supervisor
from baton.launch.workers import LocalWorkers
from baton.telemetry.progress import LoadingBars

log = structlog.get_logger()

_TICK_S = 0.1


@dataclass(frozen=True)
class LocalStack:
    address: str
    stack: Stack
    gateway: Child
    supervisor: Supervisor

    def watch(self, changes: StackChanges) -> None:
        """Supervises the workers until the gateway exits. SIGTERM drains the gateway, which still needs them."""
        signal.signal(signal.SIGTERM, lambda *_: self.gateway.process.terminate())
        log.info("ready", address=self.address, models=list(self.stack.models))
        while self.gateway.process.poll() is None:
            if models := changes.new_models():
                self._apply(self.stack.model_copy(update={"models": models}))
            self.supervisor.tick()
            time.sleep(_TICK_S)
        if status := self.gateway.process.returncode:
            raise unusable(f"the gateway exited with status {status}")

    def _apply(self, stack: Stack) -> None:
        try:
            self.supervisor.apply(stack, local_workers(stack))
        except (BatonError, ValueError) as error:
            log.error("change refused", problem=str(error))


@contextmanager
def launch(stack: Stack) -> Iterator[LocalStack]:
    """Starts the stack, and yields it once every model that does not load on demand is ready, with all its workers."""
    stack.check_credentials()
    stack = _with_token(stack)
    wanted = local_workers(stack)
    versions = {
        alias: LocalVersion(settings, [own for own in wanted if own.alias == alias])
        for alias, settings in stack.models.items()
    }
    at_start = [own for own in wanted if not versions[own.alias].on_demand]
    with closing(LocalWorkers(stack, len(wanted))) as workers:
        for worker in workers.start(at_start):
            worker.address = worker.child.next_report()["address"]
            worker.has_served = True  # by the time that anything is restarted
            versions[worker.alias].workers.append(worker)
        first = {alias: version.for_gateway() for alias, version in versions.items()}
        content = stack.model_dump(exclude_unset=True)
        content["models"] = {alias: own.settings.model_dump(exclude_unset=True) for alias, own in first.items()}
        content["launched"] = [worker.address for worker in workers.all]
        content["versions"] = {alias: own.number for alias, own in first.items()}
        gateway = Child(["gateway"], GatewaySettings.model_validate(content))
        try:
            address = gateway.next_report()["address"]
            _wait_until_ready(gateway, workers)
            for version in filter(lambda version: version.workers, versions.values()):
                version.loaded_at = time.monotonic()
            models = {alias: LocalModel(alias, version) for alias, version in versions.items()}
            yield LocalStack(address, stack, gateway, Supervisor(models, workers, gateway))
        finally:
            gateway.stop()


def _wait_until_ready(gateway: Child, workers: LocalWorkers) -> None:
    """Shows the workers' loading progress until the gateway reports that it is ready.

    There is no time limit: a large model takes long to fetch and load, and a remote worker may start later.
    """
    by_child = {worker.child: worker for worker in workers.all}
    with closing(LoadingBars()) as bars:
        while (child := select.select([*by_child, gateway], [], [])[0][0]) is not gateway:
            worker, report = by_child[child], child.next_report()
            workers.record_report(worker, report)
            if "loaded" in report:
                bars.show(child, f"{worker.alias}: {worker.stage}", report["loaded"])
        gateway.next_report()


def _with_token(stack: Stack) -> Stack:
    """Gives a local stack that has API keys a random cluster token.

    Without one, any program on this machine could bypass the keys by calling the workers.
    """
    remote = any(stage.addresses for model in stack.models.values() for stage in model.stages.values())
    if (stack.api_key or stack.api_keys) and not (remote or stack.cluster_token):
        return stack.model_copy(update={"cluster_token": secrets.token_hex(16)})
    return stack
