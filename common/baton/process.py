"""The life of a gateway or worker process: start, signals, and the link to a launcher."""

import asyncio
import importlib
import json
import os
import signal
import socket
import sys
import threading
from typing import NoReturn

import grpc
import structlog

from baton import logs
from baton.errors import BatonError, summary
from baton.server import Server
from baton.settings import Stack, WorkerSettings

log = structlog.get_logger()


class Lifeline:
    """The socket that a launcher gives as standard input. Settings come in, and one-line reports go out.

    It closes when the launcher dies, even by SIGKILL, and that ends this process.
    """

    def __init__(self) -> None:
        self._socket = socket.socket(fileno=0)
        self.settings = self._socket.makefile("rb").readline()
        if not self.settings:
            os._exit(1)
        threading.Thread(target=self._exit_with_launcher, daemon=True).start()

    def report(self, **fields: str) -> None:
        self._socket.sendall(json.dumps(fields).encode() + b"\n")

    def _exit_with_launcher(self) -> None:
        try:
            self._socket.recv(1)
        finally:
            os._exit(1)


def run_service(settings: Stack | WorkerSettings, lifeline: Lifeline | None = None) -> NoReturn:
    if isinstance(settings, Stack):
        name, module = "gateway", "baton_gateway.service"
    else:
        name, module = settings.kind, "baton_services.worker"
    logs.configure(name, settings.log_level)
    service = importlib.import_module(module)  # only in the process that becomes that service

    def listening(address: str) -> None:
        if lifeline:
            lifeline.report(address=address)

    def failed(error: BatonError) -> None:
        if lifeline:
            lifeline.report(error=str(error), code=error.code.name)
        else:
            logs.print_failure(error)

    async def main() -> NoReturn:
        server = Server(service.SERVICE)
        serving = asyncio.create_task(service.serve(settings, server, listening))
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, serving.cancel)
        status = 1
        try:
            await serving
        except asyncio.CancelledError:
            await server.stop()
            log.info("stopped")
            status = 0
        except BatonError as error:
            failed(error)
        except Exception as error:
            log.exception("crashed")
            failed(BatonError(grpc.StatusCode.INTERNAL, f"the {name} process crashed: {summary(error)}"))
        sys.stderr.flush()
        os._exit(status)  # a normal exit would wait for the engine thread to end its step or its load

    asyncio.run(main())
