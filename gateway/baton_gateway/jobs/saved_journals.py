"""Keeps a running job's journal among the outputs, so that its steps also outlive the gateway."""

import re
from contextlib import suppress

from google.protobuf.message import DecodeError

from baton.errors import BatonError
from baton.v1.stage_pb2 import SavedJournal
from baton_gateway.jobs import rows
from baton_gateway.jobs.outputs import Outputs
from baton_gateway.streaming.journal import Journal

_VERSION = 1


class JournalFiles:
    """Each attempt writes files of its own, in order. Its first has all that it took over from an earlier one."""

    def __init__(self, outputs: Outputs, row: rows.Row) -> None:
        self.journal = Journal()
        self._outputs, self._row, self._folder = outputs, row, rows.journal_folder_of(row)
        self._files = self._saved_parts = 0
        self._epoch = 0  # the journal's, as of those files

    async def restore(self) -> None:
        """A journal that cannot be read only costs its steps."""
        if not self._row.attempt:
            return
        with suppress(BatonError, DecodeError):
            found = (re.fullmatch(r"(\d+)-(\d+)-(\d+)", name) for name in await self._outputs.names_in(self._folder))
            numbers = sorted(tuple(map(int, match.groups())) for match in found if match)
            for place, (attempt, epoch, file) in enumerate(own for own in numbers if own[:2] == numbers[-1][:2]):
                saved = SavedJournal.FromString(await self._outputs.read(f"{self._folder}/{attempt}-{epoch}-{file}"))
                if file != place or saved.version != _VERSION:
                    break
                self.journal.restore(saved)
        self.journal.note_lost(self._row.step)

    async def save(self) -> None:
        journal = self.journal
        if self._epoch != journal.epoch:
            self._epoch, self._files, self._saved_parts = journal.epoch, 0, 0
        if (parts := len(journal.parts)) > self._saved_parts:
            saved = SavedJournal(version=_VERSION, context=journal.context, parts=journal.read(self._saved_parts))
            name = f"{self._folder}/{self._row.attempt}-{self._epoch}-{self._files}"
            with suppress(BatonError):
                await self._outputs.write(name, saved.SerializeToString())
                self._files, self._saved_parts = self._files + 1, parts

    async def delete(self) -> None:
        """What stays goes with the job's folder."""
        if self._files or self._epoch or self._row.attempt:
            with suppress(BatonError):
                await self._outputs.delete(self._folder)
