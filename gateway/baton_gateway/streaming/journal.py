"""Holds the journal that a DiT worker sends, so that the next worker can go on where that one was lost."""

import io
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import ClassVar

import structlog

from baton.config.limits import MAX_JOURNAL_BYTES
from baton.errors import unavailable
from baton.v1.stage_pb2 import DitWork, JournalChunk, RunResponse, SavedJournal

log = structlog.get_logger()

_MEMORY_BYTES = 1 << 18  # a longer journal goes to a temporary file
_GATEWAY_BYTES = 16 << 30  # of all the journals together


def is_resumable(work: DitWork) -> bool:
    """What a calibration measures in each step is in no journal."""
    return not any(name.endswith("_calibrate") and work.cache_config[name] for name in work.cache_config)


class Journal:
    """One request's journal across its attempts. It also counts the steps that are computed again."""

    _held_by_all: ClassVar[int] = 0

    def __init__(self) -> None:
        self.redone = 0
        self.parts: list[tuple[JournalChunk, int]] = []  # each whole part without its data, and its end in the file
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        self._size = 0  # with the pieces of a part that is not whole yet
        self._is_full = False
        self._versions: Mapping[str, str] | None = None
        self._reached: int | None = None  # the steps that this attempt is known to have ended, once it denoises
        self._images = 1
        self.epoch = 0  # counts the times that it has started afresh
        self.context = b""  # for a job: a hash of all that its steps depend on
        self.is_restored = False

    def restore(self, saved: SavedJournal) -> None:
        """Takes over the next parts from a gateway that was lost."""
        self.context, self.is_restored = saved.context, True
        for part in saved.parts:
            self.add(part)

    def note_lost(self, step: int) -> None:
        """Takes the last step that such a gateway has reported."""
        if step or self.parts:
            self._reached = step

    def check_context(self, context: bytes) -> None:
        """Call it before the first step's event is used."""
        known, self.context = self.context, context
        if self.parts and known != context:
            self.clear()
            raise unavailable("the steps so far were for other weights or another caption, so they are run again")

    def clear(self) -> None:
        self.redone += self.steps
        self.parts, self._is_full, self.is_restored, self._reached = [], False, False, None
        self.epoch += 1

    def begin_attempt(self, work: DitWork, versions: Mapping[str, str]) -> None:
        """Puts the journal in the plan's work. `versions` are the adapters', which its steps depend on."""
        if self._versions not in (None, versions):
            self.clear()
        self._versions, self._images = versions, work.n
        self._resize(self.parts[-1][1] if self.parts else 0)
        if self._reached is not None:
            self.redone += max(0, min(max(self._reached, self.steps) + 1, work.steps) - self.steps)
        self._reached = None
        work.journal.extend(self.read())
        work.sends_journal = not self._is_full and is_resumable(work)

    @property
    def steps(self) -> int:
        """The steps that it has, as the mean of the images'."""
        return sum({part.index: part.step for part, _ in self.parts}.values()) // self._images

    def read(self, first: int = 0) -> Iterator[JournalChunk]:
        for number, (part, end) in enumerate(self.parts[first:], first):
            start = self._file.seek(self.parts[number - 1][1] if number else 0)
            yield JournalChunk(index=part.index, step=part.step, data=self._file.read(end - start), last=True)

    def note(self, event: RunResponse) -> None:
        if event.HasField("progress"):
            self._reached = max(self._reached or 0, event.progress.step)
        elif event.HasField("journal") and not self._is_full:
            self.add(event.journal)
            self._reached = max(self._reached or 0, self.steps)

    def add(self, chunk: JournalChunk) -> None:
        data = chunk.data
        try:
            if self._size + len(data) > MAX_JOURNAL_BYTES or Journal._held_by_all + len(data) > _GATEWAY_BYTES:
                raise OSError("the journal is at its limit")
            self._file.seek(self._size, io.SEEK_SET)
            self._file.write(data)
            self._file.flush()
        except OSError as error:  # the request goes on, and can resume from what is held
            log.warning("later steps cannot be resumed", step=self.steps, cause=str(error))
            self._is_full = True
            return
        self._resize(self._size + len(data))
        if chunk.last:
            self.parts.append((JournalChunk(index=chunk.index, step=chunk.step), self._size))

    def close(self) -> None:
        self._resize(0)
        with suppress(OSError):  # it flushes what a full disk has refused
            self._file.close()

    def _resize(self, size: int) -> None:
        Journal._held_by_all += size - self._size
        self._size = size
