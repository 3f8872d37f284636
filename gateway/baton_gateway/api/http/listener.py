"""The HTTP port, on the gateway's own event loop.

uvicorn speaks HTTP. The listener accepts the connections itself, so that it counts each from its first moment, before
any TLS handshake. Each has a task, and cancelling the task closes it.
"""

import asyncio
import logging
import math
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter

import structlog
import uvicorn
from cachetools import TTLCache
from starlette.types import ASGIApp

from baton.config.settings import GatewaySettings
from baton.config.watching import Watched
from baton.errors import unusable
from baton.rpc.credentials import server_context
from baton_gateway.api.http.connections import IDLE_S, Connection, connection_cap

log = structlog.get_logger()

_LAST_WRITES_S = 2
_BACKLOG = 4096
_SWEEP_S = 1
_PAUSE_S = 0.05  # before another try, when no connection can be taken
_QUIET_S = 60  # between two warnings with the same text


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `run_service` handles the signals


class _Repeats(logging.Filter):
    """Drops repeated warnings, since anyone who reaches the port can cause them."""

    def __init__(self) -> None:
        super().__init__()
        self._recent: TTLCache[str, None] = TTLCache(64, _QUIET_S)

    def is_new(self, text: str) -> bool:
        if text in self._recent:
            return False
        self._recent[text] = None
        return True

    def filter(self, record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING or self.is_new(str(record.msg))


class Listener:
    def __init__(self, app: ASGIApp, settings: GatewaySettings) -> None:
        self._settings = settings
        self._config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_S,
            timeout_graceful_shutdown=_LAST_WRITES_S,
            limit_connection_max_age=math.ceil(settings.max_connection_age or 0) or None,
        )
        cert, key = settings.tls_cert, settings.tls_key
        self._tls = Watched([cert, key], lambda: server_context(cert, key)) if cert and key else None
        self._server = _Server(self._config)
        self._open: dict[Connection, asyncio.Task[None]] = {}
        self._repeats = _Repeats()
        logging.getLogger("uvicorn.error").addFilter(self._repeats)

    def start(self) -> asyncio.Task[None]:
        host, port = self._settings.host.strip("[]"), self._settings.http_port
        family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
        try:
            listening = socket.create_server((host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::")
        except OSError as error:
            problem = "the port is in use, or the host is not this machine"
            raise unusable(f"http_port: cannot listen on {shown}:{port}: {problem}") from error
        # Connections inherit both. Without the first, a body would wait some 40 ms behind its headers.
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        listening.setblocking(False)
        self._config.load()
        self._serving = asyncio.create_task(self._serve(listening))
        scheme = "https" if self._settings.tls_cert else "http"
        log.info("serving http", url=f"{scheme}://{shown}:{listening.getsockname()[1]}/")
        return self._serving

    async def stop(self) -> None:
        """Stops the server, once the last answers have been sent."""
        self._accepting.cancel()
        self._server.should_exit = True
        await self._serving

    async def _serve(self, listening: socket.socket) -> None:
        async with asyncio.TaskGroup() as tasks:
            self._accepting = tasks.create_task(self._accept(listening))
            sweeping = tasks.create_task(self._close_overdue())
            await self._server.serve(sockets=[])
            sweeping.cancel()

    async def _accept(self, listening: socket.socket) -> None:
        with listening:
            while True:
                try:
                    accepted, _ = await asyncio.get_running_loop().sock_accept(listening)
                except OSError as error:
                    self._warn("cannot accept an HTTP connection", cause=error.strerror)
                    await asyncio.sleep(_PAUSE_S)
                    continue
                while not self._make_room():  # noqa: ASYNC110
                    await asyncio.sleep(_PAUSE_S)
                connection = Connection(self._config, self._server.server_state, {})
                self._open[connection] = asyncio.create_task(self._hold(connection, accepted))
                await asyncio.sleep(0)  # so that a flood of connections takes turns with the requests

    def _make_room(self) -> bool:
        """At the cap, closes the connection whose client has been silent longest. Returns False if all are busy."""
        cap = connection_cap(self._settings.max_requests)
        if len(self._open) < cap:
            return True
        self._warn("HTTP connections are at their cap", cap=cap)
        for connection in sorted(self._open, key=attrgetter("heard_at")):
            if connection.awaits_client:
                self._open.pop(connection).cancel()
                return True
        return False

    async def _hold(self, connection: Connection, accepted: socket.socket) -> None:
        loop, tls = asyncio.get_running_loop(), self._tls.value if self._tls else None
        try:
            with suppress(OSError):  # a failed TLS handshake
                await loop.connect_accepted_socket(lambda: connection, accepted, ssl=tls)
                await connection.closed.wait()
        finally:
            self._open.pop(connection, None)
            if connection.transport:
                connection.transport.abort()

    async def _close_overdue(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            now = time.monotonic()
            for connection, task in self._open.items():
                if connection.is_overdue(now):
                    task.cancel()

    def _warn(self, text: str, **facts: object) -> None:
        if self._repeats.is_new(text):
            log.warning(text, **facts)
