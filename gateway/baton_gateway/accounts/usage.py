"""One usage record for each request, with no prompt in it. They are written in batches, so no request waits for one."""

import asyncio
import time
import uuid
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import sqlalchemy as sa
import structlog

from baton.database.engines import insert_new
from baton.database.schema import usage
from baton.telemetry import metrics
from baton.v1 import gateway_pb2 as pb
from baton_gateway.database import Database, DatabaseAway

log = structlog.get_logger()

_GATHER_S = 0.2
_BATCH = 5000
_MAX_WAITING = 200_000  # while the database is away. Later records are lost, and the log says so


@dataclass
class UsageRecord:
    """A row of the table `usage`."""

    key_name: str
    model: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    time: float = field(default_factory=time.time)
    code: str = "CANCELLED"
    images: int = 0
    pixels: int = 0
    frames: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    passes: float = 0
    seconds: float = 0
    ar_seconds: float = 0
    encoder_seconds: float = 0
    dit_seconds: float = 0
    vae_seconds: float = 0

    def note(self, response: pb.GenerateResponse) -> None:
        """Counts what has been made so far, so that a request which is cancelled at its end is not free."""
        match response.WhichOneof("event"):
            case "text":
                self.completion_tokens += len(response.text.token_ids)
            case "image" if (image := response.image).last:
                self.images += 1
                self.frames += image.frames
                self.pixels += image.width * image.height * max(1, image.frames)

    def note_done(self, done: pb.Done, kinds: Mapping[str, str]) -> None:
        """`kinds` has "ar", "encoder", "dit" or "vae" for each stage's id."""
        self.prompt_tokens, self.completion_tokens = done.usage.prompt_tokens, done.usage.completion_tokens
        self.passes = done.steps.computed * self.images
        for timing in done.timings.stages:
            name = f"{kinds[timing.stage]}_seconds"
            setattr(self, name, getattr(self, name) + timing.run_s)

    @property
    def amounts(self) -> dict[str, int]:
        """In the units of a budget."""
        return {"images": self.images, "pixels": self.pixels, "tokens": self.prompt_tokens + self.completion_tokens}

    def count_in_metrics(self) -> None:
        for name, counter in metrics.USAGE.items():
            if amount := getattr(self, name):
                counter.labels(self.model, self.key_name).inc(amount)


def write_records(connection: sa.Connection, records: list[UsageRecord]) -> None:
    rows: list[dict[str, Any]] = list(map(vars, records))
    connection.execute(insert_new(connection, usage), rows)


class Recorder:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting = deque[UsageRecord]()
        self._has_some = asyncio.Event()
        self._writing = asyncio.Lock()
        self._lost = 0

    def add(self, record: UsageRecord) -> None:
        record.count_in_metrics()
        if len(self._waiting) >= _MAX_WAITING:
            self._lost += 1
        elif self._database.url:
            self._waiting.append(record)
            self._has_some.set()

    async def run(self) -> None:
        while True:
            await self._has_some.wait()
            await asyncio.sleep(_GATHER_S)
            await self.flush()

    async def flush(self) -> None:
        async with self._writing:
            with suppress(DatabaseAway):
                while batch := list(islice(self._waiting, _BATCH)):
                    await self._database.run(write_records, batch)
                    for _ in batch:
                        self._waiting.popleft()
                    if len(batch) < _BATCH:
                        break
        if not self._waiting:
            self._has_some.clear()
        if self._lost:
            log.error("usage records were lost while the database was away", records=self._lost)
            self._lost = 0
