"""Low-rank updates of a model's linear layers, which each token of a batch applies with its own scales."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baton_services.backends.lora_variants import Delta, Variant
from baton_services.transfer.copies import upload_small

Scales = Mapping[str, float]  # by adapter
Factors = tuple[Tensor, Tensor]  # down [rank, in] and up [rank, out]
Update = Factors | Variant
_Layout = tuple[tuple[str, int], ...]  # the adapters of a stack, and their ranks


class _Selection:
    """The adapters and scales of each token in one pass."""

    def __init__(self, runs: list[tuple[Scales, int]], output_indices: Tensor | None, by_row: bool) -> None:
        self.output_indices, self.by_row = output_indices, by_row
        self.runs = runs
        self.names = sorted({name for scales, _ in runs for name in scales})
        self._parts: dict[_Layout, list[tuple[slice, Tensor]]] = {}

    def parts(self, layout: _Layout, like: Tensor) -> list[tuple[slice, Tensor]]:
        """The slices of a stack's rank axis that are in use, each with its scales [tokens, ranks]."""
        if layout not in self._parts:
            self._parts[layout] = []
            start = 0
            counts = torch.tensor([count for _, count in self.runs])
            for used, members in groupby(layout, lambda member: member[0] in self.names):
                names = [name for name, rank in members for _ in range(rank)]
                if used:
                    by_run = torch.tensor([[scales.get(name, 0.0) for name in names] for scales, _ in self.runs])
                    by_token = upload_small(by_run.repeat_interleave(counts, dim=0).to(like.dtype), like.device)
                    self._parts[layout].append((slice(start, start + len(names)), by_token))
                start += len(names)
        return self._parts[layout]

    def per_token(self, scales: Tensor, count: int, tokens: Tensor | None) -> Tensor:
        """Fits the scales from `parts` to the `count` tokens that a layer gets."""
        if self.by_row:
            return scales[:, None].expand(-1, count // len(scales), -1).flatten(0, 1)
        if tokens is not None or count != len(scales):
            return scales[self.output_indices if tokens is None else tokens]
        return scales


_selection: ContextVar[_Selection | None] = ContextVar("adapters", default=None)


@contextmanager
def use_loras(
    runs: Iterable[tuple[Scales, int]], output_indices: Tensor | None = None, by_row: bool = False
) -> Iterator[None]:
    """Selects the adapters for the passes within the block.

    `runs` are (scales, token count) pairs that cover a flat batch in order. A layer that gets fewer tokens is taken to
    have those at `output_indices`.
    """
    runs = list(runs)
    before = _selection.set(_Selection(runs, output_indices, by_row) if any(scales for scales, _ in runs) else None)
    try:
        yield
    finally:
        _selection.reset(before)


def use_loras_by_row(rows: Iterable[Scales]) -> AbstractContextManager[None]:
    """Like `use_loras`, for a batch whose layers all get [rows, ..., in]."""
    return use_loras(((scales, 1) for scales in rows), by_row=True)


def active_loras() -> list[tuple[Scales, int]]:
    return selection.runs if (selection := _selection.get()) else []


class LoraStack:
    """All the adapters of one weight, so that any number of them take only two products.

    Those that stay for good are stacked once. Those that come and go are joined for each product, so the ones that a
    pass does not use cost it nothing, and removing one frees its memory.
    """

    def __init__(self, factors: Mapping[str, Factors], variants: Mapping[str, Delta] | None = None) -> None:
        self._variants = dict(variants or {})  # these cannot be stacked
        self._layout = tuple((name, len(down)) for name, (down, _) in factors.items())
        if factors:
            self._down, self._up = (torch.cat(parts) for parts in zip(*factors.values(), strict=True))
        self._views: dict[tuple[int, int], Factors] = {}
        self._added: dict[str, Factors] = {}

    def add(self, name: str, update: Factors | Delta) -> None:
        if isinstance(update, tuple):
            self._added[name] = update
        else:
            self._variants[name] = update

    def remove(self, name: str) -> None:
        self._added.pop(name, None)
        self._variants.pop(name, None)

    def is_empty(self) -> bool:
        return not (self._layout or self._added or self._variants)

    def add_to(self, y: Tensor, x: Tensor, tokens: Tensor | None = None) -> Tensor:
        """Adds the updates in place to y [..., out], the weight's product with x [..., in].

        `tokens` are the indexes of x's tokens in the batch.
        """
        if torch.compiler.is_compiling() or (selection := _selection.get()) is None or self.is_empty():
            return y
        flat_x, flat_y = x.reshape(-1, x.shape[-1]), y.view(-1, y.shape[-1])
        changes = [  # all from the layer's own output, before anything is added to it
            self._variants[name](flat_x, flat_y, selection.per_token(scales, len(flat_x), tokens))
            for name in selection.names
            if name in self._variants
            for _, scales in selection.parts(((name, 1),), x)
        ]
        for change in changes:
            flat_y.add_(change)
        for down, up, scales in self._factors(selection, x):
            flat_y.addmm_(flat_x.mm(down).mul_(selection.per_token(scales, len(flat_x), tokens)), up)
        return y

    def add_to_convolved(self, y: Tensor, x: Tensor, layer: nn.Conv2d) -> Tensor:
        """Like `add_to`, for x [rows, in, height, width]. A row of `down` is a flat kernel."""
        if torch.compiler.is_compiling() or (selection := _selection.get()) is None:
            return y
        for down, up, scales in self._factors(selection, x):
            kernels = down.T.unflatten(1, (-1, *layer.kernel_size))
            low = F.conv2d(x, kernels, None, layer.stride, layer.padding, layer.dilation)
            low *= selection.per_token(scales, len(x), None)[..., None, None]
            y += F.conv2d(low, up.T[..., None, None])
        return y

    def _factors(self, selection: _Selection, like: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields down [in, ranks], up [ranks, out] and their scales, for each run of adapters in use."""
        for ranks, scales in selection.parts(self._layout, like):
            if (key := (ranks.start, ranks.stop)) not in self._views:
                self._views[key] = self._down[ranks].T, self._up[ranks]
            yield *self._views[key], scales
        if self._added and (names := [name for name in selection.names if name in self._added]):
            downs, ups = zip(*(self._added[name] for name in names), strict=True)
            layout = tuple((name, down.shape[0]) for name, down in zip(names, downs, strict=True))
            [(_, scales)] = selection.parts(layout, like)
            down, up = (torch.cat(downs), torch.cat(ups)) if len(names) > 1 else (downs[0], ups[0])
            yield down.T, up, scales

    def attach(self, layer: nn.Module) -> None:
        """It replaces the layer's `forward`, since a hook would slow every call, with adapters or without."""
        product: Any = layer.forward
        if isinstance(layer, nn.Conv2d):
            layer.forward = lambda x: self.add_to_convolved(product(x), x, layer)  # type: ignore[method-assign, assignment]
        else:
            layer.forward = lambda x, *rest: self.add_to(product(x, *rest), x)
