"""One forward pass over the new tokens of many rows, with attention through the store."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from baton_services.backends.attention import Spans, attention_through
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
    """In float32 on the CPU, for the rows that asked."""

    logits: dict[Row, Tensor] = field(default_factory=dict)  # [vocabulary], once a row reaches its end
    hidden: dict[Row, Tensor] = field(default_factory=dict)  # [tokens, width], from `Row.hidden_from` on


def forward(model: SequenceModel, store: KvStore, spans: Sequence[Span]) -> Outputs:
    """If it fails, no row has moved."""
    if not spans:
        return Outputs()
    groups = list(_grouped(store, spans))
    spans = [span for group in groups for span in group]
    batch, scored, hidden_parts = _flatten(model, store, spans)
    attend = model.ranks.each(attention_through, store.pages, [_described(store, group) for group in groups])
    with use_loras(((span.row.scales, span.stop - span.start) for span in spans), batch.wanted):
        logits, hidden = model.forward(batch, attend)
    outputs = Outputs(dict(zip(scored, logits.cpu(), strict=True)))
    if hidden is not None:
        for row, part in hidden_parts.items():
            outputs.hidden[row] = hidden[part].to("cpu", torch.float32, copy=True)
    for span in spans:
        store.commit(span.row, span.stop)
        if span.row in hidden_parts:
            span.row.hidden_from = span.stop
    return outputs


def _flatten(model: SequenceModel, store: KvStore, spans: Sequence[Span]) -> tuple[Batch, list[Row], dict[Row, slice]]:
    """The batch, the rows that get logits, and where each row's hidden states lie among the wanted tokens."""
    ids: list[int] = []
    positions: list[int] = []
    wanted: list[int] = []
    inserts: list[Insert] = []
    scored: dict[Row, int] = {}
    hidden: dict[Row, slice] = {}
    for span in spans:
        row = span.row
        shift = len(ids) - span.start  # from an index in the row to one in the batch
        ids += row.ids[span.start : span.stop]
        positions += range(span.start, span.stop)
        for placed in row.features_in(span.start, span.stop):
            start, stop = max(span.start, placed.start), min(span.stop, placed.stop)
            part = slice(start - placed.start, stop - placed.start)
            embeddings = embeddings_of(row, placed, model, store.cache)
            inserts.append(Insert(start + shift, part, embeddings, placed.feature.views))
        if row.hidden_from is not None and row.hidden_from < span.stop:
            first = len(wanted)
            wanted += range(max(span.start, row.hidden_from) + shift, len(ids))
            hidden[row] = slice(first, len(wanted))
        if row.needs_logits and span.stop == len(row.ids):
            if row not in hidden:
                wanted.append(len(ids) - 1)
            scored[row] = len(wanted) - 1
    numbers = torch.tensor([*ids, *positions, *wanted, *scored.values()], device=model.device)
    ids_in, positions_in, wanted_in, scored_in = numbers.split([len(ids), len(ids), len(wanted), len(scored)])
    if inserts:
        ids_in = ids_in.clamp(min=0)  # for `NO_ID`
    places = [place for span in spans if span.row.places for place in span.row.places[span.start : span.stop]]
    places_in = numbers.new_tensor(places) if places else None
    return Batch(ids_in, positions_in, inserts, wanted_in, scored_in, bool(hidden), places_in), list(scored), hidden


def _grouped(store: KvStore, spans: Sequence[Span]) -> Iterator[list[Span]]:
    """A longer span attends alone. Single tokens attend together, with rows of a similar length."""
    most_tokens = _GROUP_BYTES[store.state.device.type] // store.state[0, :, 0].nbytes
    group: list[Span] = []
    for span in sorted(spans, key=lambda span: span.stop):
        if span.stop - span.start > 1:
            yield [span]
            continue
        if group and (span.stop * (len(group) + 1) > most_tokens or span.stop > 2 * group[0].stop + 64):
            yield group
            group = []
        group.append(span)
    if group:
        yield group


def _described(store: KvStore, spans: list[Span]) -> Spans:
    """The spans have one length, and are in order of their ends."""
    first = spans[0]
    ends = torch.tensor([[span.stop - 1] for span in spans])
    # A short row is padded with its own last token: unwritten memory may hold NaN, which no mask hides.
    slots = store.slots([span.row for span in spans], torch.arange(spans[-1].stop).minimum(ends))
    count = first.stop - first.start
    runs = [placed.joint for placed in first.row.features_in(first.start, first.stop) if count > 1]
    return slots, [span.start for span in spans], count, [(run.start, run.stop) for run in runs if run]
