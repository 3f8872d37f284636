"""One pass of the model for images of one size, each at its own step and each skipping its own blocks."""

from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_services.models.interfaces import DitModel, Grid, Rows, StepInputs
from baton_services.parallel.ranks import ALONE
from baton_services.stages.dit.caches.base import Reuses, Step
from baton_services.stages.dit.denoise_state import CacheGroup, DenoiseState, Prediction

_CPU_TOKENS = 2048  # these keep a processor busy, and the activations of more would only fall out of its cache


class _GroupPass:
    """One cache group's hidden states as a pass goes through the blocks."""

    def __init__(
        self, group: CacheGroup, step: Step, rows: range, embedded: Tensor, depth: int, image_tokens: int
    ) -> None:
        """`rows` are the group's indexes in `embedded`."""
        self.group = group
        self.rows = rows
        self.skips = group.skips
        # Padded only to the group's own longest row, so that what is cached is independent of the batch.
        self.leading = max(row.leading for row in group.conditions)
        self.hidden = self._embedded = _repad(embedded[rows.start : rows.stop], self.leading, image_tokens)
        self.cached = range(group.cache.head, depth - group.cache.tail)  # the blocks that it may skip
        self.residual: Tensor | None = None
        self.probe: Tensor | None = None
        self._step = step

    def reach(self, block: int) -> None:
        """Applies or records the cached residual.

        Call it when all the blocks before `block` have run or been skipped.
        """
        cache = self.group.cache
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

    def prediction(self, velocities: Tensor, depth: int) -> Prediction:
        blocks_run = depth - len(self.cached) if self.skips else depth
        return Prediction(velocities, bool(self.skips), blocks_run / depth, self.residual, self.probe)


def _repad(hidden: Tensor, leading: int, image_tokens: int) -> Tensor:
    """Adds or removes padding, so that the image starts at `leading`."""
    before, image = hidden[:, :-image_tokens], hidden[:, -image_tokens:]
    if before.shape[1] == leading:
        return hidden
    return torch.cat([F.pad(before, (0, 0, 0, leading - before.shape[1])), image], dim=1)


def predict(model: DitModel, states: list[DenoiseState], grid: Grid) -> list[list[Prediction]]:
    """Returns a prediction for each cache group of each image.

    It changes nothing, so a pass that fails can be tried again.
    """
    tokens = model.image_tokens(grid)
    if model.device.type == "cpu":
        tokens_per_image = max(
            sum(row.leading + tokens for group in own.groups for row in group.conditions) for own in states
        )
        ranks = getattr(model, "ranks", ALONE)
        rows_per_image = sum(len(group.conditions) for group in states[0].groups)
        max_images = max(
            1, ranks.guidance // rows_per_image, ranks.size * _CPU_TOKENS // ranks.tensor // tokens_per_image
        )
        if len(states) > max_images:
            parts = (states[start : start + max_images] for start in range(0, len(states), max_images))
            return [predictions for part in parts for predictions in predict(model, part, grid)]
    groups = [(image, group) for image, state in enumerate(states) for group in state.groups]
    images = [image for image, group in groups for _ in group.conditions]
    step = StepInputs(*torch.tensor([states[image].step_inputs for image in images], device=model.device).T)
    rows = Rows([row for _, group in groups for row in group.conditions], step, images, grid)
    embedded = model.embed(torch.stack([state.latents for state in states]), rows)
    edges = pairwise(accumulate((len(group.conditions) for _, group in groups), initial=0))
    group_passes = [
        _GroupPass(group, states[image].step, range(*own), embedded, model.depth, tokens)
        for (image, group), own in zip(groups, edges, strict=True)
    ]
    _run_blocks(model, group_passes, rows)
    velocities = model.output(torch.cat([group_pass.hidden[:, -tokens:] for group_pass in group_passes]), rows)
    by_group = velocities.split([len(group_pass.rows) for group_pass in group_passes])
    predictions = (
        group_pass.prediction(own, model.depth) for group_pass, own in zip(group_passes, by_group, strict=True)
    )
    return [[next(predictions) for _ in state.groups] for state in states]


def _run_blocks(model: DitModel, group_passes: list[_GroupPass], rows: Rows) -> None:
    """Runs the blocks in segments, which end wherever some group's skippable blocks start or end.

    The groups that need a segment run it as one batch.
    """
    edges = {0, model.depth}
    for group_pass in group_passes:
        edges.update((group_pass.cached.start, group_pass.cached.stop))
    tokens = model.image_tokens(rows.grid)
    for group_pass in group_passes:
        group_pass.reach(0)
    for start, stop in pairwise(sorted(edges)):
        running = [group_pass for group_pass in group_passes if not (group_pass.skips and start in group_pass.cached)]
        if running:
            longest = max(group_pass.leading for group_pass in running)
            hidden = torch.cat([_repad(group_pass.hidden, longest, tokens) for group_pass in running])
            selected = rows.select([row for group_pass in running for row in group_pass.rows])
            hidden = model.blocks(hidden, selected, start, stop)
            by_group = hidden.split([len(group_pass.rows) for group_pass in running])
            for group_pass, own in zip(running, by_group, strict=True):
                group_pass.hidden = _repad(own, group_pass.leading, tokens)
        for group_pass in group_passes:
            group_pass.reach(stop)
