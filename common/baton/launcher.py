"""Starts a stack's workers and its gateway as child processes, and ends them with itself."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NoReturn

import grpc
import structlog
from pydantic import ByteSize

from baton.client import Client
from baton.errors import BatonError, unusable
from baton.settings import CacheSettings, EngineSettings, Stack, StageSettings, WorkerSettings

log = structlog.get_logger()

_STOP_TIMEOUT_S = 5


class Child:
    """One service process. `baton.process.Lifeline` is the other end of its socket."""

    def __init__(self, command: list[str], settings: Stack | WorkerSettings, share: tuple[int, ...] = ()) -> None:
        self.name = " ".join(command)
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "baton", *command, "--supervised"],
                stdin=theirs.fileno(),
                stdout=2,  # our own stdout is for results
                pass_fds=share,
                start_new_session=True,  # Ctrl-C reaches only the launcher, which stops the rest
            )
        self._socket.sendall(settings.model_dump_json(exclude_unset=True).encode() + b"\n")
        self._reports = self._socket.makefile("rb")

    def next_report(self) -> str:
        """The address that it listens on. Raises its error when it has failed."""
        report = json.loads(self._reports.readline() or "{}")
        if "error" in report:
            raise BatonError(grpc.StatusCode[report["code"]], report["error"])
        if not report:
            raise unusable(f"{self.name} exited with status {self.process.wait()}")
        return report["address"]

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        finally:
            self._reports.close()
            self._socket.close()


@dataclass(frozen=True)
class LocalStack:
    address: str
    gateway: Child
    workers: list[Child]
    busy_table: int  # a file descriptor; see `baton_services.device.Cores`

    def watch(self) -> NoReturn:
        """Runs until the gateway dies. A dead worker fails only the requests that need it."""
        alive = dict(enumerate(self.workers))
        while self.gateway.process.poll() is None:
            for slot, worker in list(alive.items()):
                if worker.process.poll() is not None:
                    log.error("worker died", worker=worker.name, status=worker.process.returncode)
                    os.pwrite(self.busy_table, b"\0", slot)
                    del alive[slot]
            time.sleep(0.2)
        raise unusable(f"the gateway exited with status {self.gateway.process.returncode}")


@contextmanager
def launch(stack: Stack) -> Iterator[LocalStack]:
    """Gives the stack once every model is ready."""
    wanted = _local_workers(stack)
    with ExitStack() as cleanup:
        table = cleanup.enter_context(tempfile.TemporaryFile()).fileno()
        os.ftruncate(table, len(wanted))
        workers = []
        for slot, (_, _, worker) in enumerate(wanted):
            workers.append(Child(["worker", worker.kind], worker.model_copy(update={"cores": (table, slot)}), (table,)))
            cleanup.callback(workers[-1].stop)

        addresses: dict[tuple[str, str], list[str]] = {}
        for (alias, stage_id, _), child in zip(wanted, workers, strict=True):
            addresses.setdefault((alias, stage_id), []).append(child.next_report())
        wired = stack.model_copy(deep=True)
        for (alias, stage_id), found in addresses.items():
            wired.models[alias].stages[stage_id] = StageSettings(addresses=tuple(found))
            wired.models[alias].model_fields_set.add("stages")
        gateway = Child(["gateway"], wired)
        cleanup.callback(gateway.stop)

        address = gateway.next_report()
        _wait_until_ready(address, [*workers, gateway], local=addresses)
        yield LocalStack(address, gateway, workers, table)


def _local_workers(stack: Stack) -> list[tuple[str, str, WorkerSettings]]:
    """The alias, the stage's id and the settings of each worker to start."""
    stack.check_cache()
    wanted = []
    for alias, model in stack.models.items():
        if model.adapters and all(
            model.stages.get(stage.id, StageSettings()).addresses for stage in model.open()[1].chain
        ):
            raise unusable(f"adapters: would do nothing, since no worker of model {alias!r} is started here")
        for stage in model.open()[1].chain:
            settings = model.stages.get(stage.id, StageSettings())
            own = {"kind": stage.kind, "own_prefix": stage.kind == "dit" and not stage.inputs}
            own |= model.model_dump(include={"model", "adapters"})
            own |= settings.model_dump(include=set(EngineSettings.model_fields))
            own |= stack.model_dump(include={"log_level", *CacheSettings.model_fields})
            wanted += [(alias, stage.id, WorkerSettings.model_validate(own))] * (
                0 if settings.addresses else settings.replicas
            )
    caching = sum(worker.reads_tokens for _, _, worker in wanted)
    if not caching and (idle := sorted(stack.model_fields_set & set(CacheSettings.model_fields))):
        raise unusable(f"{idle[0]}: would do nothing, since no worker that reads prompts is started here")
    if caching and stack.cache_type == "ram":  # the size is the server's. On disk, the shared folder keeps to it
        share = {"cache_size": ByteSize(max(1, stack.cache_size // caching))}
        return [(alias, stage_id, worker.model_copy(update=share)) for alias, stage_id, worker in wanted]
    return wanted


def _wait_until_ready(address: str, children: list[Child], local: Container[tuple[str, str]]) -> None:
    """Waits for every model, and for all the replicas of the `local` (alias, stage) pairs.

    There is no time limit: a large model takes long to fetch and load, and a remote worker may start later.
    """
    logged: set[str] = set()
    with Client(address) as client:
        while True:
            for child in children:
                if child.process.poll() is not None:
                    child.next_report()
            awaited = {
                replica.problem
                for model in client.models()
                for replica in model.replicas
                if not replica.ready and (not model.ready or (model.alias, replica.stage) in local)
            }
            if not awaited:
                return
            for problem in sorted(awaited - logged):
                log.info("waiting", reason=problem)
            logged = awaited
            time.sleep(0.05)
