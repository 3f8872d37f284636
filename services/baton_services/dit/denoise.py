"""One pass of the model for images of one size, each at its own step and each skipping its own blocks."""

from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_services.dit.caches.base import Reuses, Step
from baton_services.dit.canvas import Canvas, Outcome, Track
from baton_services.models.interfaces import DitModel, Rows, StepInputs

_CPU_TOKENS = 2048  # these keep a processor busy, and the activations of more would only fall out of its cache


class _Passage:
    """A track's way through the blocks."""

    def __init__(self, track: Track, step: Step, rows: range, embedded: Tensor, depth: int, image_tokens: int) -> None:
        """`rows` are its own among `embedded`."""
        self.track, self.rows, self.skips = track, rows, track.skips
        self.leading = max(row.leading for row in track.conditions)  # so what it stores owes nothing to batch mates
        self.hidden = self._embedded = _fit(embedded[rows.start : rows.stop], self.leading, image_tokens)
        self.cached = range(track.cache.head, depth - track.cache.tail)  # the blocks that it may skip
        self.residual: Tensor | None = None
        self.probe: Tensor | None = None
        self._step = step

    def reach(self, block: int) -> None:
        """Call it when all the blocks before this one have had their turn."""
        cache = self.track.cache
        if cache.reuses is not Reuses.RESIDUAL:
            return
        if block == self.cached.start:
            self._entered = self.hidden.float()
            if block and not self.skips:
                self.probe = (self._entered - self._embedded)[:, self.leading :]
                self.skips = self.skips is None and cache.is_close(self.probe)
            if self.skips:
                self.hidden = (self._entered + cache.reuse(self._step)).to(self.hidden.dtype)
        elif block == self.cached.stop and not self.skips:
            self.residual = self.hidden - self._entered


def _fit(hidden: Tensor, leading: int, image_tokens: int) -> Tensor:
    """Adds or removes padding, so that the image starts at `leading`."""
    before, image = hidden[:, :-image_tokens], hidden[:, -image_tokens:]
    if before.shape[1] == leading:
        return hidden
    return torch.cat([F.pad(before, (0, 0, 0, leading - before.shape[1])), image], dim=1)


def predict(model: DitModel, canvases: list[Canvas], grid: tuple[int, int]) -> list[list[Outcome]]:
    """An outcome for each track of each canvas. It changes nothing, so a pass that fails can be tried again."""
    tokens = model.image_tokens(grid)
    if model.device.type == "cpu":
        each = max(sum(row.leading + tokens for track in own.tracks for row in track.conditions) for own in canvases)
        if len(canvases) > (most := max(1, _CPU_TOKENS // each)):
            parts = (canvases[start : start + most] for start in range(0, len(canvases), most))
            return [outcomes for part in parts for outcomes in predict(model, part, grid)]
    tracks = [(image, track) for image, canvas in enumerate(canvases) for track in canvas.tracks]
    images = [image for image, track in tracks for _ in track.conditions]
    step = StepInputs(*torch.tensor([canvases[image].step_inputs for image in images], device=model.device).T)
    rows = Rows([row for _, track in tracks for row in track.conditions], step, images, grid)
    embedded = model.embed(torch.stack([canvas.latents for canvas in canvases]), rows)
    edges = pairwise(accumulate((len(track.conditions) for _, track in tracks), initial=0))
    passages = [
        _Passage(track, canvases[image].step, range(*own), embedded, model.depth, tokens)
        for (image, track), own in zip(tracks, edges, strict=True)
    ]
    _run_blocks(model, passages, rows)
    velocities = model.output(torch.cat([passage.hidden[:, -tokens:] for passage in passages]), rows)
    outcomes = (
        Outcome(own, bool(p.skips), (model.depth - len(p.cached) * bool(p.skips)) / model.depth, p.residual, p.probe)
        for p, own in zip(passages, velocities.split([len(passage.rows) for passage in passages]), strict=True)
    )
    return [[next(outcomes) for _ in canvas.tracks] for canvas in canvases]


def _run_blocks(model: DitModel, passages: list[_Passage], rows: Rows) -> None:
    """Between two places where some track's cached blocks start or end, all that need those blocks run together."""
    edges = sorted({0, model.depth}.union(*((passage.cached.start, passage.cached.stop) for passage in passages)))
    tokens = model.image_tokens(rows.grid)
    for passage in passages:
        passage.reach(0)
    for start, stop in pairwise(edges):
        if running := [passage for passage in passages if not (passage.skips and start in passage.cached)]:
            longest = max(passage.leading for passage in running)
            hidden = torch.cat([_fit(passage.hidden, longest, tokens) for passage in running])
            hidden = model.blocks(
                hidden, rows.select([row for passage in running for row in passage.rows]), start, stop
            )
            for passage, own in zip(running, hidden.split([len(passage.rows) for passage in running]), strict=True):
                passage.hidden = _fit(own, passage.leading, tokens)
        for passage in passages:
            passage.reach(stop)
