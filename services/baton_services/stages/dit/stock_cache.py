"""One image's step cache in a stock pipeline.

A step is all that lies between two calls of the scheduler, and may have several passes, as for two guidance branches.
Its first pass decides for all of them, and the cache sees their residuals as one tensor. When the pipeline changes its
passes, as when guidance ends half-way, the cache starts afresh.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from baton.config.step_caches import CacheConfig
from baton_services.stages.dit.caches import new_cache
from baton_services.stages.dit.caches.base import LOST, Reuses, Step, StepCache
from baton_services.stock.blocks import Plan, Residual, Stream, following
from baton_services.stock.networks import NetworkCall, cloned
from baton_services.stock.pipeline_call import PipelineCall
from baton_services.stock.previews import kind_of

Slot = Hashable  # a pass's place in its step, and its shapes
Shapes = dict[tuple[Slot, Stream], torch.Size]


@dataclass
class StockView:
    """The denoiser as a step cache's `Network`. A residual is [1, the values of all the passes' streams]."""

    depth: int
    signal_uses_latents: bool = True
    shapes: Shapes = field(default_factory=dict)
    last_signal: Tensor = field(default_factory=lambda: torch.empty(0))

    def signal(self, step: Step) -> Tensor:
        return self.last_signal

    def guide(self, velocities: Sequence[Tensor], guidance: float) -> Tensor:
        return velocities[0]  # the cache gets what the scheduler got

    def image_part(self, residual: Tensor) -> Tensor:
        return _image_part(next(iter(self.split(residual).values())))

    def split(self, residual: Tensor) -> dict[Slot, Residual]:
        by_slot: dict[Slot, Residual] = {}
        parts = residual[0].split([shape.numel() for shape in self.shapes.values()])
        for ((slot, stream), shape), part in zip(self.shapes.items(), parts, strict=True):
            by_slot.setdefault(slot, {})[stream] = part.view(shape)
        return by_slot


def _image_part(residual: Residual) -> Tensor:
    """The sum over the lists of blocks of their first stream, which has the image. [1, tokens, width]"""
    firsts = {stack: part for (stack, _), part in sorted(residual.items(), key=lambda item: -item[0][1])}
    largest = max(firsts.values(), key=Tensor.numel)
    total = torch.stack([part for part in firsts.values() if part.shape == largest.shape]).sum(0)
    return total.flatten(0, -2)[None]


class StockCache:
    def __init__(self, config: CacheConfig, call: PipelineCall, aspect: float) -> None:
        """`aspect` is the image's height over its width."""
        self.shares: list[float] = []  # of the blocks that ran, for each call of the scheduler
        self.skips = False  # the pass that the call waits for
        self.plan: Plan | None = None  # for that pass
        self._config, self._call, self._aspect = config, call, aspect
        self._view = StockView(call.model.findings.depth)
        self._cache: StepCache[Any] = new_cache(config, self._view)
        self._origin: int | None = None  # the step at which the cache began. None until it has stored one
        self._stored: dict[Slot, Any] = {}  # the last computed step's slots, with their outputs if it reuses those
        self._slot: Slot = None
        self._replayed: Mapping[int, float] = {}  # the shares of the steps that an earlier worker's journal answers
        self._refills: set[int] = set()
        self._begin(0)

    @property
    def measured(self) -> dict[str, list[float]]:
        return self._cache.measured

    @property
    def output(self) -> Any:
        """The stand-in for a skipped pass that has no plan, and so is not run at all."""
        return cloned(self._stored[self._slot])

    @property
    def _is_lost(self) -> bool:
        """Whether the journal answers this step, so that it has no residual."""
        return self._index in self._replayed and self._index not in self._refills

    def resume(self, shares: Mapping[int, float], running_again: set[int]) -> set[int]:
        """Returns the steps that have to run again. A cache of predictions adds none: it sees the same ones again."""
        self._refills = running_again | self._cache.steps_to_refill(shares)
        if self._cache.reuses is Reuses.RESIDUAL:
            self._replayed = shares
        if self._is_lost:
            self.plan = None
        return self._refills

    def reach(self, request: NetworkCall | None) -> None:
        """Decides about the call's next pass. None says that the call has ended."""
        steps, found = self._call.steps, self._call.model.findings
        if steps.taken > self._index:
            self._end()
            self._begin(steps.taken)
        self.skips, self.plan, self._slot = False, None, None
        of_blocks = self._cache.reuses is Reuses.RESIDUAL
        if request is None or request.network not in (found.depths if of_blocks else found.denoisers):
            return
        self._slot = slot = len(self._passes), kind_of(request)
        if slot not in self._stored or self._index >= steps.planned:
            self._origin, self._stored = None, {}
        head = {} if self._is_lost else self._run_head(request)
        if not self._passes:
            self._step_skips = self._decide(request, head)
        if self._is_lost:
            return
        self.skips = self._step_skips and slot in self._stored
        if of_blocks:
            cached = range(self._cache.head, found.depths[request.network] - self._cache.tail)
            self.plan = Plan({range(cached.start): head}, recorded=range(0) if self.skips else cached)
            if self.skips:
                self.plan.skipped[cached] = self._view.split(self._reused)[slot]

    def note(self, output: Any) -> None:
        """Takes the output of the pass that `reach` decided about."""
        if self._slot is not None:
            self._passes[self._slot] = self.plan.residual if self.plan else cloned(output)
            self._computed += not self.skips

    def _begin(self, index: int) -> None:
        self._index, self._computed, self._step_skips = index, 0, False
        self._passes: dict[Slot, Any] = {}  # each one's residual or output
        self._probe: Tensor | None = None
        self._reused = torch.empty(0)

    def _run_head(self, request: NetworkCall) -> Residual:
        """Runs the first blocks, which always run. The pass itself then skips them."""
        if not self._cache.head:
            return {}
        return self._peek(request, Plan(recorded=range(self._cache.head), stop=self._cache.head)).residual

    def _peek(self, request: NetworkCall, plan: Plan) -> Plan:
        with following(plan):
            self._call.answer(request)
        return plan

    def _decide(self, request: NetworkCall, head: Residual) -> bool:
        self._probe = _image_part(head) if head else None
        if self._cache.needs_signal:
            signal = self._peek(request, Plan(wants_signal=True)).signal
            assert signal is not None
            self._view.last_signal = signal.flatten()[None]
        if self._origin is None:
            return False
        step = self._step(self._call.steps.latents)
        skips = self._cache.skips(step)
        if self._index in self._replayed:
            skips = self._replayed[self._index] < 1
        if skips is None:
            assert self._probe is not None
            skips = self._cache.is_close(self._probe)
        if skips and not self._is_lost:
            self._reused = self._cache.reuse(step)
        return skips

    def _end(self) -> None:
        cache, depth = self._cache, self._view.depth
        of_blocks = cache.reuses is Reuses.RESIDUAL
        always = (cache.head + cache.tail) / depth if of_blocks else 0
        share = always + (1 - always) * (self._computed / len(self._passes)) if self._passes else 1
        self.shares.append(self._replayed.get(self._index, share))
        cache.skipped_in_a_row = cache.skipped_in_a_row + 1 if self._step_skips else 0
        if self._step_skips or not self._passes:
            return
        steps = self._call.steps
        if self._origin is None or self._stored.keys() != self._passes.keys():
            # Where a schedule starts is known only after its first step, so a new cache is asked about that one late.
            self._origin, self._cache = self._index, new_cache(self._config, self._view)
            self._cache.skips(self._step(steps.sample))
        value = steps.prediction.float().flatten()[None].clone()
        if self._is_lost:
            value = self._probe = LOST
        elif of_blocks:
            parts = {(slot, stream): part for slot, own in self._passes.items() for stream, part in own.items()}
            self._view.shapes = {key: part.shape for key, part in parts.items()}
            value = torch.cat([part.flatten() for part in parts.values()])[None]
        self._stored = dict.fromkeys(self._passes) if of_blocks else self._passes
        self._cache.store(self._step(steps.sample), value, self._probe)

    def _step(self, latents: Tensor) -> Step:
        steps, origin = self._call.steps, self._origin or 0
        sigma, on_grid = steps.noise_share(self._index), _on_grid(latents.float(), self._aspect)
        return Step(self._index - origin, steps.planned - origin, sigma, 1, on_grid, sigma, steps.left_out + origin)


def _on_grid(latents: Tensor, aspect: float) -> Tensor:
    """[channels, *grid]. Packed latents, [1, tokens, channels], get the grid that is nearest to the image's shape."""
    if latents.ndim != 3:
        return latents[0]
    tokens = latents.shape[1]
    heights = (height for height in range(1, tokens + 1) if tokens % height == 0)
    height = min(heights, key=lambda height: abs(math.log(height * height / tokens / aspect)))
    return latents[0].T.unflatten(1, (height, -1))
