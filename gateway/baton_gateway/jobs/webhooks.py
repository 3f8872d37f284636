"""Calls a job's webhook when it has ended, signed as Standard Webhooks and OpenAI do it."""

import asyncio
import base64
import hmac
import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from urllib.parse import urlsplit

import structlog

from baton.config.settings import GatewaySettings
from baton.config.webhooks import is_allowed, signing_key
from baton.errors import invalid, summary
from baton_gateway.database import Database, DatabaseAway
from baton_gateway.jobs import rows

log = structlog.get_logger()

_WAITS_S = (10, 30, 120, 600, 3600, 6 * 3600)  # between the tries
_TIMEOUT_S = 5
_AT_ONCE = 16


class Webhooks:
    def __init__(self, settings: GatewaySettings, database: Database) -> None:
        self._allowed, self._database = settings.webhook_urls, database
        self._secret = signing_key(settings.webhook_secret or "")
        self._pool = ThreadPoolExecutor(_AT_ONCE, "webhooks")
        self._calls: set[asyncio.Task[None]] = set()

    def check(self, url: str) -> None:
        if url and not is_allowed(url, self._allowed):
            raise invalid("webhook_url", "is not at an address that the server's setting webhook_urls allows")

    async def call_due(self) -> None:
        if self._allowed and (room := _AT_ONCE - len(self._calls)):
            for row in await self._database.run(rows.claim_webhooks, _WAITS_S, room):
                self._calls.add(call := asyncio.create_task(self._call(row)))
                call.add_done_callback(self._calls.discard)

    async def _call(self, row: rows.Row) -> None:
        try:
            if not is_allowed(row.webhook_url, self._allowed):
                raise OSError("its address is no longer allowed")
            await asyncio.wrap_future(self._pool.submit(self._post, row))
        except (OSError, ValueError, http.client.HTTPException) as error:
            log.warning("a webhook failed", job=row.id, tries=row.notify_tries + 1, cause=summary(error))
            return
        with suppress(DatabaseAway):  # it is then called again, with the same id
            await self._database.run(rows.webhook_done, row.id)
            await self.call_due()

    def _post(self, row: rows.Row) -> None:
        """`http.client` follows no redirect and reads no proxy's variable, so the call goes only where it may."""
        event_id, now = f"evt_{row.id}_{int(row.ended_at)}", str(int(time.time()))
        event = {"id": event_id, "object": "event", "type": f"job.{row.state}", "created_at": int(row.ended_at)}
        body = json.dumps(event | {"data": {"id": row.id}})
        signature = base64.b64encode(hmac.digest(self._secret, f"{event_id}.{now}.{body}".encode(), "sha256"))
        headers = {"content-type": "application/json", "webhook-id": event_id, "webhook-timestamp": now}
        url = urlsplit(row.webhook_url)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        with closing(kind(url.netloc, timeout=_TIMEOUT_S)) as connection:
            path = url._replace(scheme="", netloc="").geturl()
            connection.request("POST", path, body, headers | {"webhook-signature": f"v1,{signature.decode()}"})
            if not 200 <= (status := connection.getresponse().status) < 300:
                raise OSError(f"it answered {status}")
