"""CUDA graphs of decode steps, one for each bucket of rows.

A graph repeats the same kernels on the same memory. So each reads its `ForwardBatch` from one buffer, which a step
fills first, and a step with fewer rows than its bucket is padded with rows that use the store's scratch block.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from baton_services.kv.forward_batch import ForwardBatch, Span, pack
from baton_services.kv.pages import PagedState
from baton_services.kv.row import BLOCK_SIZE, Row, blocks_for
from baton_services.models.interfaces import SequenceModel, ShardedModel
from baton_services.parallel.ranks import on_all_ranks
from baton_services.transfer.copies import pinned, upload_small

_MAX_ROWS = 256  # a larger step keeps the device busy for longer than its launches take


def buckets_for(max_batch: int) -> list[int]:
    """A guided request's second row catches up a block at a time, so a step averages two tokens for each request."""
    most = min(max_batch + max(max_batch, BLOCK_SIZE), _MAX_ROWS)
    return [1, 2, 4, *range(8, most + 8, 8)]


class DecodeGraphs:
    """The leader's side: it decides which steps are replayed, and pads them."""

    def __init__(self, model: SequenceModel, pages: PagedState, buckets: Sequence[int]) -> None:
        """Captures a graph for each bucket on every rank. It raises if the model's pass makes the host wait."""
        self._model, self._buckets = model, buckets
        self._axes: int = getattr(model, "position_axes", 0)
        self._sharded = cast(ShardedModel, model) if model.ranks.size > 1 else None
        self._all_reduces = self._sharded.all_reduces if self._sharded else 0
        padding = Row([0])
        padding.block_table = [pages.scratch_block]
        self._padding = Span(padding, 0, 1)
        blocks = min(blocks_for(model.context_length), pages.scratch_block)
        size = len(self._pack([], buckets[-1]).numbers) + buckets[-1] * blocks
        self._own = model.ranks.call_and_keep(_RankGraphs, model, pages, buckets[-1], size)
        for bucket in reversed(buckets):  # the largest first, so that the others fit the memory that it has used
            plans = [[("all_reduce", bucket * model.width)] * self._all_reduces]
            for function in (_warm_up, _refuse_waits, _capture):
                model.ranks.call_planned(plans, function, *self._arguments([], bucket))

    def take(self, spans: Sequence[Span]) -> bool:
        """Whether a graph can run these spans. It runs one of up to a block as so many decoding rows."""
        return sum(span.count for span in spans) <= self._buckets[-1] and all(map(self._is_plain, spans))

    def run(self, spans: Sequence[Span]) -> tuple[list[Row], Tensor]:
        """Returns the rows that get logits, and those logits."""
        tokens = [Span(span.row, start, start + 1) for span in spans for start in range(span.start, span.stop)]
        tokens.sort(key=lambda token: not token.needs_logits)  # a layer writes all its keys before it reads any
        rows = [token.row for token in tokens if token.needs_logits]
        bucket = next(bucket for bucket in self._buckets if bucket >= len(tokens))
        arguments = self._arguments(tokens, bucket)
        logits = self._model.ranks.call(_replay, *arguments, all_reduces=self._all_reduces, replays=True)
        return rows, logits[: len(rows)].clone()  # the next replay overwrites them

    def _is_plain(self, span: Span) -> bool:
        row = span.row
        has_inserts = any(row.features_in(span.start, span.stop))
        has_other_axes = bool(row.position_ids and len(row.position_ids[0]) != self._axes)
        return span.count <= BLOCK_SIZE and not (row.scales or has_inserts or has_other_axes or span.needs_hidden)

    def _pack(self, tokens: list[Span], bucket: int) -> ForwardBatch:
        padded = tokens + [self._padding] * (bucket - len(tokens))
        return pack(padded, range(bucket), range(bucket), self._axes)

    def _arguments(self, tokens: list[Span], bucket: int) -> tuple[Tensor | None, "_RankGraphs", Tensor, Sequence[int]]:
        batch, embedded = self._pack(tokens, bucket), None
        if self._sharded:  # only the leader has the embeddings
            embedded = self._sharded.embed_ids(upload_small(batch.ids, self._model.device))
        return embedded, self._own, batch.numbers, batch.sizes


@on_all_ranks
class _RankGraphs:
    """One rank's graphs, and the memory that they read and write."""

    def __init__(self, model: SequenceModel, pages: PagedState, rows: int, size: int) -> None:
        self.model, self._pages = model, pages
        self.graphs: dict[int, torch.cuda.CUDAGraph] = {}  # by bucket
        self.pool: Any = torch.cuda.graph_pool_handle()  # they share it, since only one runs at a time
        self.logits = torch.empty(0)  # [rows, vocabulary] on the leader, after the first pass
        self._numbers = torch.zeros(size, dtype=torch.long, device=model.device)
        self._embedded = torch.zeros(rows, model.width, dtype=model.dtype, device=model.device)

    def load(self, embedded: Tensor | None, numbers: Tensor) -> None:
        self._numbers[: len(numbers)].copy_(pinned(numbers), non_blocking=True)
        if embedded is not None:
            self._embedded[: len(embedded)].copy_(embedded)

    def run(self, sizes: Sequence[int]) -> None:
        """The pass that a graph holds. The kernel's attention reads the lengths on the device, and not the extents."""
        rows = sizes[0]
        batch = ForwardBatch(self._numbers, sizes, [(0, 1, [])] * rows)
        attend = self._pages.attend(batch.numbers, sizes, batch.extents)
        if self.model.ranks.size == 1:
            logits, _ = self.model.forward(batch.for_model(), attend)
        else:
            logits = cast(ShardedModel, self.model).forward_shard(self._embedded[:rows], batch.positions, attend)
        if len(self.logits) < rows:
            self.logits = torch.empty_like(logits)
        self.logits[:rows].copy_(logits)


@on_all_ranks
def _warm_up(embedded: Tensor | None, own: _RankGraphs, numbers: Tensor, sizes: Sequence[int]) -> None:
    """Lets the libraries compile and load their kernels, which they cannot do in a capture."""
    own.load(embedded, numbers)
    own.run(sizes)


@on_all_ranks
def _refuse_waits(embedded: Tensor | None, own: _RankGraphs, numbers: Tensor, sizes: Sequence[int]) -> None:
    """Finds a host wait before a capture does: a failed capture leaves torch 2.11's allocator unable to free memory."""
    with _waits_as_errors():
        own.run(sizes)


@on_all_ranks
def _capture(embedded: Tensor | None, own: _RankGraphs, numbers: Tensor, sizes: Sequence[int]) -> None:
    try:
        graph = torch.cuda.CUDAGraph()
        # The outer block restores the stream after a failure. NCCL's watchdog calls CUDA from a thread of its own.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, own.pool, capture_error_mode="thread_local"),
        ):
            own.run(sizes)
        own.graphs[sizes[0]] = graph
    finally:
        own.model.ranks.replayed()  # a capture runs no collective, so no rank waits for one that has failed


@on_all_ranks
def _replay(embedded: Tensor | None, own: _RankGraphs, numbers: Tensor, sizes: Sequence[int]) -> Tensor:
    own.load(embedded, numbers)
    own.graphs[sizes[0]].replay()
    own.model.ranks.replayed()
    return own.logits


@contextmanager
def _waits_as_errors() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
