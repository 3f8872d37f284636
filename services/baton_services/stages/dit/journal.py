"""An image's journal: the denoiser's outputs so far. The gateway holds it, and the next worker replays it.

The engine thread only puts the tensors in the job's outbox. They are copied to the host and sent on other threads, and
a job whose outbox is full sits steps out, which bounds their memory.
"""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import structlog
from torch import Tensor
from torch.utils import _pytree as pytree

from baton.config.limits import MAX_JOURNAL_BYTES
from baton.rpc.server import Caller
from baton.rpc.tensors import CHUNK_BYTES
from baton.v1.stage_pb2 import DitWork, JournalChunk, RunResponse
from baton_services.backends.threads import use_one_thread
from baton_services.models.interfaces import Reader
from baton_services.runtime.engine import OUTBOX_EVENTS
from baton_services.stages.dit.runner import ImageState
from baton_services.stock import record

log = structlog.get_logger()

UNSENT_PASSES = OUTBOX_EVENTS  # of one image, for the memory estimate
_PARTS = 16  # a journal leaves in this many parts or more, so a lost worker takes less than a tenth of it along
_PART_BYTES = 1 << 18  # entries of this size leave at once. Smaller ones wait, since an event wakes two processes
_ENCODER = ThreadPoolExecutor(1, "journal", use_one_thread)


@dataclass(frozen=True)
class JournalPart:
    index: int  # of the image
    step: int
    entries: list[Any]


def take_journals(states: Sequence[ImageState], everything: bool) -> list[JournalPart]:
    """Takes the entries that are due out of the images' journals."""
    parts = []
    for index, state in enumerate(states):
        entries = state.journal
        if entries and (everything or len(entries) >= state.total // _PARTS or _size(entries) >= _PART_BYTES):
            parts.append(JournalPart(index, len(state.computed), entries))
            state.journal = []
    return parts


def _size(entries: list[Any]) -> int:
    return sum(leaf.nbytes for leaf in pytree.tree_leaves(entries) if isinstance(leaf, Tensor) and not leaf.is_meta)


def journal_bytes(work: DitWork) -> int:
    return sum(part.ByteSize() for part in work.journal)


def read_journal(work: DitWork, index: int, model: Reader) -> list[Any]:
    parts = (part.data for part in work.journal if part.index == index)
    return [entry for data in parts for entry in record.from_bytes(data, model.device, model.dtype)]


class JournalSender:
    """Sends one request's parts. After one that it cannot send, it sends no more, since a journal has no gaps."""

    def __init__(self, caller: Caller, model: Reader) -> None:
        self._caller, self._model = caller, model
        self._room = MAX_JOURNAL_BYTES

    async def send(self, parts: list[JournalPart]) -> None:
        for part in parts:
            data = await self._encoded(part) if self._room > 0 else b""
            self._room -= len(data)
            for start in range(0, len(data), CHUNK_BYTES):
                end = start + CHUNK_BYTES
                chunk = JournalChunk(index=part.index, step=part.step, data=data[start:end], last=end >= len(data))
                await self._caller.write(RunResponse(journal=chunk))

    async def _encoded(self, part: JournalPart) -> bytes:
        arguments = part.entries, self._model.device, self._model.dtype
        try:
            return await asyncio.wrap_future(_ENCODER.submit(record.to_bytes, *arguments))
        except record.Unrecordable as error:
            log.warning("the request cannot be resumed past this step", step=part.step, cause=str(error))
            self._room = 0
            return b""
