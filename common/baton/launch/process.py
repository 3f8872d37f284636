"""The life of a gateway or worker process: start, signals, and the link to a launcher."""

import asyncio
import gc
import importlib
import json
import os
import queue
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, Protocol

import grpc
import structlog

from baton.config.settings import GatewaySettings, ServiceSettings, WorkerSettings
from baton.errors import BatonError, summary
from baton.telemetry import logs
from baton.telemetry.progress import LoadingBars

log = structlog.get_logger()


class LauncherLink:
    """The socket that a launcher gives as standard input. Settings and messages come in, and reports go out.

    It closes when the launcher dies, even by SIGKILL, and that ends this process.
    """

    def __init__(self) -> None:
        self._socket = socket.socket(fileno=0)
        self._lines = self._socket.makefile("rb")
        self.settings = self._lines.readline()
        if not self.settings:
            os._exit(1)
        self.messages = queue.SimpleQueue[bytes]()
        threading.Thread(target=self._listen, daemon=True).start()

    def report(self, **fields: object) -> None:
        """With `wait`, it returns only once the launcher has answered."""
        self._socket.sendall(json.dumps(fields).encode() + b"\n")
        if fields.get("wait"):
            self.messages.get()

    def _listen(self) -> None:
        try:
            for line in self._lines:
                self.messages.put(line)
        finally:
            os._exit(1)


Report = Callable[..., None]  # tells the launcher, if there is one


class Service(Protocol):
    async def serve(self, report: Report) -> None:
        """Reports its `address` when it listens, and runs until it is cancelled."""

    async def drain(self) -> None:
        """Lets the requests in flight end, and returns when the process may stop."""


def run_service(settings: ServiceSettings, launcher: LauncherLink | None = None, **extra: object) -> NoReturn:
    """SIGTERM drains the service first. SIGINT, or a second signal, stops it at once. `extra` goes to its class."""
    role, module, name = "standby", "baton.launch.standby", "Standby"
    metrics_host = settings.host
    if isinstance(settings, WorkerSettings):
        role = settings.kind
        module, name = "baton_services.runtime.worker", "Worker"
        metrics_host = settings.metrics_host or settings.host
        if settings.place.rank:
            module, name = "baton_services.parallel.follower", "Follower"
            settings = settings.model_copy(update={"metrics_port": None})
    elif isinstance(settings, GatewaySettings):
        role, module, name = "gateway", "baton_gateway.service", "Gateway"
    logs.configure(role, settings.log_level)
    gc.disable()  # a quarter of the imports' time would go to scanning the objects that they create
    # Imported here, so that only a service's own process pays for them.
    from baton.telemetry import metrics, tracing

    kind = getattr(importlib.import_module(module), name)
    gc.freeze()
    gc.enable()

    def failed(error: BatonError) -> None:
        if launcher:
            launcher.report(error=str(error), code=error.code.name)
        else:
            logs.print_failure(error)

    bars = LoadingBars()

    def show(**fields: Any) -> None:
        if "loaded" in fields:
            bars.show(role, role, fields["loaded"])

    async def main() -> NoReturn:
        status = 1
        try:
            settings.check_credentials()
            tracing.configure(role)
            if settings.metrics_port is not None:
                metrics.serve(role, metrics_host, settings.metrics_port)
            await _serve_until_signalled(kind(settings, **extra), launcher.report if launcher else show)
            log.info("stopped")
            status = 0
        except BatonError as error:
            failed(error)
        except Exception as error:
            log.exception("crashed")
            failed(BatonError(grpc.StatusCode.INTERNAL, f"the {role} process crashed: {summary(error)}"))
        bars.close()
        tracing.flush()
        sys.stderr.flush()
        os._exit(status)  # a normal exit would wait for the engine thread to end its step or its load

    asyncio.run(main())


async def _serve_until_signalled(service: Service, report: Report) -> None:
    serving = asyncio.create_task(service.serve(report))
    draining: list[asyncio.Task[None]] = []

    def on_sigterm() -> None:
        if draining:
            serving.cancel()
        else:
            draining.append(asyncio.create_task(service.drain()))
            draining[0].add_done_callback(lambda _: serving.cancel())

    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, serving.cancel)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, on_sigterm)
    with suppress(asyncio.CancelledError):
        await serving
