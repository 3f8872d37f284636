"""What `baton worker prompt` or `baton worker image` runs for a model that has no such stage."""

import asyncio

import structlog
from grpc_health.v1 import health

from baton.config.settings import ServiceSettings
from baton.launch.process import Report
from baton.rpc.server import Server

log = structlog.get_logger()


class Standby:
    """Answers only health checks, so that its container is not restarted again and again."""

    def __init__(self, settings: ServiceSettings) -> None:
        self._server = Server(health.SERVICE_NAME, settings, [], None, None)

    async def serve(self, report: Report) -> None:
        log.warning("the model has no stage for this worker, so it does nothing and may be removed")
        await self._server.start()
        await self._server.set_ready(True)
        await asyncio.Event().wait()

    async def drain(self) -> None:
        await self._server.drain()
