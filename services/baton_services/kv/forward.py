"""One forward pass over the new tokens of many rows, with attention through the store."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from baton_services.backends.lora import use_loras
from baton_services.kv.encoder_cache import embeddings_of
from baton_services.kv.forward_batch import Span as Span
from baton_services.kv.forward_batch import pack
from baton_services.kv.pages import PagedState
from baton_services.kv.row import Row
from baton_services.kv.store import KvStore
from baton_services.models.interfaces import Insert, SequenceModel


@dataclass(frozen=True)
class Outputs:
    """A pass's outputs, in float32, for the rows that asked for them."""

    rows: Sequence[Row]  # those that need logits and have reached their ends; again for each token of a draft
    device_logits: Tensor  # [rows, vocabulary]
    hidden: dict[Row, Tensor] = field(default_factory=dict)  # [tokens, width] on the CPU, from `Row.hidden_from` on

    @cached_property
    def logits(self) -> dict[Row, Tensor]:
        """[vocabulary] on the CPU."""
        return dict(zip(self.rows, self.device_logits.cpu(), strict=True))


def forward(model: SequenceModel, store: KvStore, spans: Sequence[Span]) -> Outputs:
    """Runs the spans as one batch and advances their rows. If it fails, no row has advanced."""
    outputs = compute(model, store, spans)
    commit(model, store, spans)
    return outputs


def compute(model: SequenceModel, store: KvStore, spans: Sequence[Span]) -> Outputs:
    """Runs the spans as one batch. It advances no row, so it may be repeated."""
    if not spans:
        return Outputs([], torch.empty(0, 0))
    if store.graphs and store.graphs.take(spans):
        return Outputs(*store.graphs.run(spans))
    spans = sorted(spans, key=lambda span: (span.count > 1, span.stop))  # the order that attention needs
    output_indices, logits_indices, rows, hidden_parts = _wanted_outputs(spans)
    packed = pack(spans, output_indices, logits_indices)
    batch = packed.to(model.device)
    numbers = batch.numbers if model.ranks.size == 1 else packed.numbers  # each rank uploads its own
    attend = model.ranks.per_rank(PagedState.attend, store.pages, numbers, batch.sizes, batch.extents)
    tokens = batch.for_model(_inserts(model, store, spans), needs_hidden=bool(hidden_parts))
    with use_loras(batch.loras, batch.output_indices):
        logits, hidden = model.forward(tokens, attend)
    outputs = Outputs(rows, logits)
    if hidden is not None and hidden_parts:
        hidden = hidden.cpu()
        for row, part in hidden_parts.items():
            outputs.hidden[row] = hidden[part].to(torch.float32, copy=True)
    return outputs


def commit(model: SequenceModel, store: KvStore, spans: Sequence[Span]) -> None:
    """Advances the rows over the spans of the last pass, unless a rank has failed in it."""
    model.ranks.check_pass()
    store.just_saved.clear()
    for span in spans:
        store.commit(span.row, span.stop - len(span.drafted))
        if span.needs_hidden:
            span.row.hidden_from = span.stop


def _wanted_outputs(spans: Sequence[Span]) -> tuple[list[int], list[int], list[Row], dict[Row, slice]]:
    """Returns the batch's `output_indices`, its `logits_indices` with their rows, and each row's hidden states."""
    output_indices: list[int] = []
    logits_indices: list[int] = []
    rows: list[Row] = []
    hidden_parts: dict[Row, slice] = {}
    end = 0
    for span in spans:
        end += span.count
        with_logits = 1 + len(span.drafted) if span.needs_logits else 0
        if span.needs_hidden:
            count = span.stop - max(span.start, span.row.hidden_from or 0)
            hidden_parts[span.row] = slice(len(output_indices), len(output_indices) + count)
            output_indices += range(end - count, end)
        else:
            output_indices += range(end - with_logits, end)
        logits_indices += range(len(output_indices) - with_logits, len(output_indices))
        rows += [span.row] * with_logits
    return output_indices, logits_indices, rows, hidden_parts


def _inserts(model: SequenceModel, store: KvStore, spans: Sequence[Span]) -> list[Insert]:
    inserts = []
    first = 0  # the span's, in the batch
    for span in spans:
        for placeholder in span.row.features_in(span.start, span.stop):
            start, stop = max(span.start, placeholder.start), min(span.stop, placeholder.stop)
            part = slice(start - placeholder.start, stop - placeholder.start)
            embeddings = embeddings_of(span.row, placeholder, model, store.cache)
            inserts.append(Insert(first + start - span.start, part, embeddings, placeholder.feature.views))
        first += span.count
    return inserts
