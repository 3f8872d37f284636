"""One forward pass over the new tokens of many rows, with attention through the store."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from baton_services.backends.attention import Spans, paged_attention
from baton_services.backends.lora import use_loras
from baton_services.kv.encoder_cache import embeddings_of
from baton_services.kv.row import Row
from baton_services.kv.store import KvStore
from baton_services.models.interfaces import Batch, Insert, SequenceModel

# The most state that a group of decoding rows gathers in a layer. On a CPU, this much stays in the processor's cache.
_GROUP_BYTES = {"cpu": 2 << 20, "cuda": 1 << 30}


@dataclass(frozen=True, eq=False)
class Span:
    """The tokens that one row adds in a pass."""

    row: Row
    start: int
    stop: int


@dataclass(frozen=True)
class Outputs:
    """A pass's outputs, in float32 on the CPU, for the rows that asked for them."""

    logits: dict[Row, Tensor] = field(default_factory=dict)  # [vocabulary], once a row reaches its end
    hidden: dict[Row, Tensor] = field(default_factory=dict)  # [tokens, width], from `Row.hidden_from` on


def forward(model: SequenceModel, store: KvStore, spans: Sequence[Span]) -> Outputs:
    """Runs the spans as one batch and advances their rows. If it fails, no row has advanced."""
    if not spans:
        return Outputs()
    groups = list(_grouped(store, spans))
    spans = [span for group in groups for span in group]
    batch, rows_with_logits, hidden_parts = _flatten(model, store, spans)
    attend = model.ranks.per_rank(paged_attention, store.pages, [_describe_group(store, group) for group in groups])
    with use_loras(((span.row.scales, span.stop - span.start) for span in spans), batch.output_indices):
        logits, hidden = model.forward(batch, attend)
    outputs = Outputs(dict(zip(rows_with_logits, logits.cpu(), strict=True)))
    if hidden is not None:
        for row, part in hidden_parts.items():
            outputs.hidden[row] = hidden[part].to("cpu", torch.float32, copy=True)
    for span in spans:
        store.commit(span.row, span.stop)
        if span.row in hidden_parts:
            span.row.hidden_from = span.stop
    return outputs


def _flatten(model: SequenceModel, store: KvStore, spans: Sequence[Span]) -> tuple[Batch, list[Row], dict[Row, slice]]:
    """Returns the batch, the rows that get logits, and each row's slice of the hidden states."""
    ids: list[int] = []
    positions: list[int] = []
    position_ids: list[list[int]] = []
    output_indices: list[int] = []
    inserts: list[Insert] = []
    logits_indices: dict[Row, int] = {}
    hidden: dict[Row, slice] = {}
    for span in spans:
        row = span.row
        shift = len(ids) - span.start  # from an index in the row to one in the batch
        ids += row.ids[span.start : span.stop]
        positions += range(span.start, span.stop)
        if row.position_ids:
            position_ids += row.position_ids[span.start : span.stop]
        for placeholder in row.features_in(span.start, span.stop):
            start, stop = max(span.start, placeholder.start), min(span.stop, placeholder.stop)
            part = slice(start - placeholder.start, stop - placeholder.start)
            embeddings = embeddings_of(row, placeholder, model, store.cache)
            inserts.append(Insert(start + shift, part, embeddings, placeholder.feature.views))
        if row.hidden_from is not None and row.hidden_from < span.stop:
            first = len(output_indices)
            output_indices += range(max(span.start, row.hidden_from) + shift, len(ids))
            hidden[row] = slice(first, len(output_indices))
        if row.needs_logits and span.stop == len(row.ids):
            if row not in hidden:
                output_indices.append(len(ids) - 1)
            logits_indices[row] = len(output_indices) - 1
    numbers = torch.tensor([*ids, *positions, *output_indices, *logits_indices.values()], device=model.device)
    ids_in, positions_in, output_indices_in, logits_indices_in = numbers.split(
        [len(ids), len(ids), len(output_indices), len(logits_indices)]
    )
    if inserts:
        ids_in = ids_in.clamp(min=0)  # for `NO_ID`
    position_ids_in = numbers.new_tensor(position_ids) if position_ids else None
    batch = Batch(ids_in, positions_in, inserts, output_indices_in, logits_indices_in, bool(hidden), position_ids_in)
    return batch, list(logits_indices), hidden


def _grouped(store: KvStore, spans: Sequence[Span]) -> Iterator[list[Span]]:
    """Groups the spans by attention call. A prefill is alone; decodes are grouped with rows of a similar length."""
    max_tokens = _GROUP_BYTES[store.state.device.type] // store.state[0, :, 0].nbytes
    group: list[Span] = []
    for span in sorted(spans, key=lambda span: span.stop):
        if span.stop - span.start > 1:
            yield [span]
            continue
        if group and (span.stop * (len(group) + 1) > max_tokens or span.stop > 2 * group[0].stop + 64):
            yield group
            group = []
        group.append(span)
    if group:
        yield group


def _describe_group(store: KvStore, spans: list[Span]) -> Spans:
    """Describes one attention call. The spans have equal lengths, and are sorted by their ends."""
    first = spans[0]
    ends = torch.tensor([[span.stop - 1] for span in spans])
    # A short row is padded with its own last token: unwritten memory may hold NaN, which no mask hides.
    slots = store.slots([span.row for span in spans], torch.arange(spans[-1].stop).minimum(ends))
    count = first.stop - first.start
    runs = [placeholder.bidirectional for placeholder in first.row.features_in(first.start, first.stop) if count > 1]
    return slots, [span.start for span in spans], count, [(run.start, run.stop) for run in runs if run]
