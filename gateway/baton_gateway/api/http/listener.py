"""The HTTP port, served by uvicorn on the gateway's own event loop."""

import asyncio
import math
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import structlog
import uvicorn
from starlette.types import ASGIApp

from baton.config.settings import GatewaySettings
from baton.errors import unusable

log = structlog.get_logger()

_IDLE_S = 75  # longer than common proxies keep a connection, so they never send on one that is closing
_LAST_WRITES_S = 2


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `run_service` handles the signals


class Listener:
    def __init__(self, app: ASGIApp, settings: GatewaySettings) -> None:
        self._settings = settings
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_S,
            timeout_graceful_shutdown=_LAST_WRITES_S,
            limit_connection_max_age=math.ceil(settings.max_connection_age or 0) or None,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        self._server = _Server(config)

    def start(self) -> asyncio.Task[None]:
        host, port = self._settings.host.strip("[]"), self._settings.http_port
        family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
        try:
            listening = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
        except OSError as error:
            problem = "the port is in use, or the host is not this machine"
            raise unusable(f"http_port: cannot listen on {shown}:{port}: {problem}") from error
        # Connections inherit both. Without the first, a body would wait some 40 ms behind its headers.
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._serving = asyncio.create_task(self._server.serve([listening]))
        scheme = "https" if self._settings.tls_cert else "http"
        log.info("serving http", url=f"{scheme}://{shown}:{listening.getsockname()[1]}/")
        return self._serving

    async def stop(self) -> None:
        """Stops the server, once the last answers have been sent."""
        self._server.should_exit = True
        await self._serving
