"""All that a device must know about a pass, packed into one tensor so that one copy uploads it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton_services.backends.lora import Scales
from baton_services.kv.row import Row, blocks_for
from baton_services.models.interfaces import Batch, Insert
from baton_services.transfer.copies import upload_small

# A span's start and stop in its row, and the ranges of the row whose attention is bidirectional.
Extent = tuple[int, int, Sequence[tuple[int, int]]]


@dataclass(frozen=True, eq=False)
class Span:
    """The tokens that one row adds in a pass."""

    row: Row
    start: int
    stop: int

    @property
    def count(self) -> int:
        return self.stop - self.start

    @property
    def needs_logits(self) -> bool:
        return self.row.needs_logits and self.stop >= len(self.row.ids)

    @property
    def drafted(self) -> list[int]:
        """Its tokens that are the row's draft. Each of them gets logits too."""
        known = len(self.row.ids)
        return self.row.draft[max(0, self.start - known) : max(0, self.stop - known)]

    @property
    def needs_hidden(self) -> bool:
        return self.row.hidden_from is not None and self.row.hidden_from < self.stop


class ForwardBatch:
    """The spans of a pass. Its tensors are views of `numbers`, and its other attributes stay on the host."""

    def __init__(
        self, numbers: Tensor, sizes: Sequence[int], extents: Sequence[Extent], loras: Sequence[tuple[Scales, int]] = ()
    ) -> None:
        self.numbers, self.sizes, self.extents = numbers, sizes, extents
        self.loras = loras  # each span's adapters, and its number of tokens
        (
            self.ids,  # [tokens]
            self.positions,  # [tokens]
            self.position_ids,  # [tokens * axes]
            self.slots,  # [tokens]: where each one's key and value go
            self.output_indices,  # see `Batch`
            self.logits_indices,
            self.lengths,  # [spans]: the row's tokens, up to the span's end
            self.table_starts,  # [spans]: where the row's blocks begin in `block_tables`
            self.block_tables,  # one after another
        ) = numbers.split([*sizes, len(numbers) - sum(sizes)])

    def to(self, device: torch.device) -> "ForwardBatch":
        """The host does not wait for the copy."""
        if self.numbers.device == device:
            return self
        return ForwardBatch(upload_small(self.numbers, device), self.sizes, self.extents, self.loras)

    def for_model(self, inserts: Sequence[Insert] = (), needs_hidden: bool = False) -> Batch:
        position_ids = self.position_ids.view(len(self.ids), -1) if len(self.position_ids) else None
        outputs = self.output_indices, self.logits_indices
        return Batch(self.ids, self.positions, inserts, *outputs, needs_hidden, position_ids)


def pack(
    spans: Sequence[Span], output_indices: Sequence[int] = (), logits_indices: Sequence[int] = (), axes: int = 0
) -> ForwardBatch:
    """Builds the batch on the host. A row with no position ids gets its positions on each of `axes` axes."""
    ids: list[int] = []
    positions: list[int] = []
    position_ids: list[int] = []
    slots: list[int] = []
    table_starts: list[int] = []
    block_tables: list[int] = []
    for span in spans:
        row, own = span.row, range(span.start, span.stop)
        ids += [max(id_, 0) for id_ in row.ids[span.start : span.stop]]  # an insert replaces `NO_ID`
        ids += span.drafted
        positions += own
        if row.position_ids:
            position_ids += [place for position in own for place in row.position_ids[position]]
        elif axes:
            position_ids += [position for position in own for _ in range(axes)]
        slots += map(row.slot, own)
        table_starts.append(len(block_tables))
        block_tables += row.block_table[: blocks_for(span.stop)]
    lengths = [span.stop for span in spans]
    parts = [ids, positions, position_ids, slots, output_indices, logits_indices, lengths, table_starts]
    numbers = np.concatenate([np.array(part, np.int64) for part in (*parts, block_tables)])
    loras = [(span.row.scales, span.count) for span in spans]
    return ForwardBatch(torch.from_numpy(numbers), [len(part) for part in parts], list(map(_extent, spans)), loras)


def _extent(span: Span) -> Extent:
    runs = [placeholder.bidirectional for placeholder in span.row.features_in(span.start, span.stop)]
    return span.start, span.stop, [(run.start, run.stop) for run in runs if run and span.count > 1]
