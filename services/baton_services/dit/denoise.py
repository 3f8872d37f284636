"""One pass of the model for images of one size, each at its own step and each skipping its own blocks."""

from itertools import pairwise

import torch
from torch import Tensor

from baton_services.dit.caches.base import Reuses, Step
from baton_services.dit.canvas import Canvas, Outcome, Track
from baton_services.models.adapters import using
from baton_services.models.interfaces import DitModel, StepInputs

_CPU_TOKENS = 2048  # these keep a processor busy, and the activations of more would only fall out of its cache


class _Passage:
    """A track's way through the blocks."""

    def __init__(self, track: Track, step: Step, embedded: Tensor, model: DitModel) -> None:
        self.track, self.rows, self.skips = track, len(track.conditions), track.skips
        self.hidden = embedded.expand(self.rows, -1, -1)  # [rows, tokens, width]
        self.cached = range(track.cache.head, model.depth - track.cache.tail)  # the blocks that it may skip
        self.residual: Tensor | None = None
        self.probe: Tensor | None = None
        self._step = step
        self._embedded = embedded
        self._leading = model.leading

    def reach(self, block: int) -> None:
        """Call it when all the blocks before this one have had their turn."""
        cache = self.track.cache
        if cache.reuses is not Reuses.RESIDUAL:
            return
        if block == self.cached.start:
            self._entered = self.hidden.float()
            if block and not self.skips:
                self.probe = (self._entered - self._embedded)[:, self._leading :]
                self.skips = self.skips is None and cache.is_close(self.probe)
            if self.skips:
                self.hidden = (self._entered + cache.reuse(self._step)).to(self.hidden.dtype)
        elif block == self.cached.stop and not self.skips:
            self.residual = self.hidden - self._entered


def predict(model: DitModel, canvases: list[Canvas], grid: tuple[int, int]) -> list[list[Outcome]]:
    """An outcome for each track of each canvas. It changes nothing, so a pass that fails can be tried again."""
    if model.device.type == "cpu":
        rows = max(sum(len(track.conditions) for track in canvas.tracks) for canvas in canvases)
        most = max(1, _CPU_TOKENS // (rows * model.hidden_shape(grid)[0]))
        if len(canvases) > most:
            parts = (canvases[start : start + most] for start in range(0, len(canvases), most))
            return [outcomes for part in parts for outcomes in predict(model, part, grid)]
    inputs = StepInputs(*torch.tensor([canvas.step_inputs for canvas in canvases], device=model.device).T)
    embedded = model.embed(torch.stack([canvas.latents for canvas in canvases]), inputs)
    passages = [
        _Passage(track, canvas.step, own, model)
        for canvas, own in zip(canvases, embedded, strict=True)
        for track in canvas.tracks
    ]
    _run_blocks(model, passages)
    image_of_row = [i for i, canvas in enumerate(canvases) for track in canvas.tracks for _ in track.conditions]
    by_row = inputs.select(torch.tensor(image_of_row, device=model.device))
    velocities = model.output(torch.cat([passage.hidden for passage in passages]), by_row, grid)
    outcomes = (
        Outcome(own, bool(p.skips), (model.depth - len(p.cached) * bool(p.skips)) / model.depth, p.residual, p.probe)
        for p, own in zip(passages, velocities.split([passage.rows for passage in passages]), strict=True)
    )
    return [[next(outcomes) for _ in canvas.tracks] for canvas in canvases]


def _run_blocks(model: DitModel, passages: list[_Passage]) -> None:
    """Between two places where some track's cached blocks start or end, all that need those blocks run together."""
    edges = sorted({0, model.depth}.union(*((passage.cached.start, passage.cached.stop) for passage in passages)))
    for passage in passages:
        passage.reach(0)
    for start, stop in pairwise(edges):
        if running := [passage for passage in passages if not (passage.skips and start in passage.cached)]:
            conditions = [condition for passage in running for condition in passage.track.conditions]
            with using((passage.track.scales, passage.hidden.shape[:2].numel()) for passage in running):
                hidden = model.blocks(torch.cat([passage.hidden for passage in running]), conditions, start, stop)
            for passage, own in zip(running, hidden.split([passage.rows for passage in running]), strict=True):
                passage.hidden = own
        for passage in passages:
            passage.reach(stop)
