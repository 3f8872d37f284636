"""One forward pass over the new tokens of many rows, with attention through the store."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_services.kv.encoder_cache import embeddings_of
from baton_services.kv.row import Row
from baton_services.kv.store import KvStore
from baton_services.models.adapters import using
from baton_services.models.interfaces import Batch, Insert, Scoring, SequenceModel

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
    groups = [_Group(store, members) for members in _grouped(store, spans)]
    spans = [span for group in groups for span in group.spans]
    batch, scored, hidden_parts = _flatten(model, store, spans)
    new_slots = torch.cat([group.new_slots for group in groups])
    sizes = [len(group.new_slots) for group in groups]

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        state, scoring = store.state[layer], model.scorings[layer]
        state.index_copy_(1, new_slots, torch.stack([keys, values]))
        if len(groups) == 1:
            return groups[0].attend(queries, state, scoring)
        parts = zip(groups, queries.split(sizes), strict=True)
        return torch.cat([group.attend(own, state, scoring) for group, own in parts])

    with using(((span.row.scales, span.stop - span.start) for span in spans), batch.wanted):
        logits, hidden = model.read(batch, attend)
    outputs = Outputs(dict(zip(scored, logits.cpu(), strict=True)))
    if hidden is not None:
        outputs.hidden.update(
            {row: hidden[part].to("cpu", torch.float32, copy=True) for row, part in hidden_parts.items()}
        )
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
        row, shift = span.row, len(ids) - span.start  # from a place in the row to one in the batch
        ids += row.ids[span.start : span.stop]
        positions += range(span.start, span.stop)
        for placed in row.features_in(span.start, span.stop):
            start, stop = max(span.start, placed.start), min(span.stop, placed.stop)
            part, embeddings = (
                slice(start - placed.start, stop - placed.start),
                embeddings_of(row, placed, model, store.cache),
            )
            inserts.append(Insert(start + shift, part, embeddings, placed.feature.views))
        if row.hidden_from is not None and row.hidden_from < span.stop:
            first = len(wanted)
            wanted += range(max(span.start, row.hidden_from) + shift, len(ids))
            hidden[row] = slice(first, len(wanted))
        if row.needs_logits and span.stop == len(row.ids):
            wanted += [len(ids) - 1] * (row not in hidden)
            scored[row] = len(wanted) - 1
    numbers = torch.tensor([*ids, *positions, *wanted, *scored.values()], device=model.device)
    ids_in, positions_in, wanted_in, scored_in = numbers.split([len(ids), len(ids), len(wanted), len(scored)])
    if inserts:
        ids_in = ids_in.clamp(min=0)  # for `NO_ID`
    return Batch(ids_in, positions_in, inserts, wanted_in, scored_in, bool(hidden)), list(scored), hidden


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


class _Group:
    """Spans of one length, in order of their ends, that share an attention call."""

    def __init__(self, store: KvStore, spans: list[Span]) -> None:
        self.spans = spans
        self._count = spans[0].stop - spans[0].start
        self._keys = torch.arange(spans[-1].stop)
        self._queries = torch.tensor([[span.start] for span in spans]) + torch.arange(self._count)  # [rows, count]
        # A short row is padded with its own last token: unwritten memory may hold NaN, which no mask hides.
        slots = store.slots([span.row for span in spans], self._keys.minimum(self._queries[:, -1:]))
        self.new_slots = slots[:, -self._count :].flatten()
        self._gathered = torch.stack([slots, slots + store.state.shape[2]]).flatten()  # keys, then values
        first = spans[0]
        self._joint = [
            placed.joint
            for placed in first.row.features_in(first.start, first.stop)
            if self._count > 1 and placed.joint
        ]
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, queries: Tensor, state: Tensor, scoring: Scoring) -> Tensor:
        """queries: [tokens, heads, d]; state: one layer's [2, slots, kv heads, d]."""
        rows, (_, _, kv_heads, d) = len(self.spans), state.shape
        gathered = state.flatten(0, 1).index_select(0, self._gathered)
        keys, values = gathered.view(2, rows, -1, kv_heads, d).transpose(2, 3)  # [rows, kv heads, length, d]
        window = scoring.window if scoring.window and scoring.window < len(self._keys) else None
        if scoring.softcap or scoring.sinks is not None:
            return _attend_in_steps(queries, keys, values, self._mask(window, state), scoring)
        if self._count == 1:  # a KV head's queries stand in for tokens, so that its keys are read once
            mask = self._mask(window, state) if window or rows > 1 else None
            grouped = queries.reshape(rows, kv_heads, -1, d)
            return F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scoring.scale).reshape_as(queries)
        mask = self._mask(window, state) if window or self.spans[0].start or self._joint else None
        seen = F.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, mask, 0, mask is None, scale=scoring.scale, enable_gqa=True
        )
        return seen[0].transpose(0, 1)

    def _mask(self, window: int | None, like: Tensor) -> Tensor:
        """[rows, 1, count, length], to add to the scores."""
        if window not in self._masks:
            age = self._queries[:, None, :, None] - self._keys
            hidden = (age < 0) | (age >= (window or len(self._keys)))
            for run in self._joint:
                first, stop = (max(0, edge - self.spans[0].start) for edge in (run.start, run.stop))
                hidden[:, :, first:stop, run.start : run.stop] = False
            self._masks[window] = torch.where(hidden, -math.inf, 0).to(like)
        return self._masks[window]


def _attend_in_steps(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    """For what torch's fused attention cannot do."""
    rows, kv_heads, length, d = keys.shape
    grouped = queries.reshape(rows, mask.shape[2], kv_heads, -1, d)
    scores = torch.einsum("rqhgd,rhkd->rhgqk", grouped, keys).float() * (scoring.scale or d**-0.5)
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    scores += mask[:, None]
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.view(kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
    weights = scores.softmax(-1)[..., :length].to(values.dtype)
    return torch.einsum("rhgqk,rhkd->rqhgd", weights, values).reshape_as(queries)
