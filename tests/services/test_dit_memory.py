"""What bounds the DiT stage's memory: the size of a pass, and a decode that is tried again in tiles."""

import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from structlog.testing import capture_logs

from baton.config.geometry import Geometry
from baton_services.stages.dit import block_runner
from baton_services.stages.dit.block_runner import BlockRunner
from baton_services.stages.dit.pictures import to_picture

SCALE = 8


class Model:
    """Its decoder enlarges, and fails on more than `largest` pixels along a side."""

    geometry = Geometry((3,), SCALE, SCALE)
    tile = 2048

    def __init__(self, largest=0, error=torch.OutOfMemoryError, device="cpu"):
        self.device = torch.device(device)
        self.sides = []
        self._largest, self._error = largest, error
        self._activations = weakref.WeakSet()

    def image_tokens(self, grid):
        return grid[0] * grid[1]

    def decode(self, latents):
        assert not self._activations, "a failed attempt still holds its memory"
        self.sides.append(latents.shape[-1] * SCALE)
        activations = latents.clone()
        self._activations.add(activations)
        if self.sides[-1] > self._largest:
            raise self._error()
        return F.interpolate(activations, scale_factor=SCALE)


def latents_of(side):
    levels = torch.randint(256, (3, side // SCALE, side // SCALE), generator=torch.Generator().manual_seed(0))
    return levels / 127.5 - 1


def test_a_decode_that_runs_out_of_memory_is_tried_in_ever_smaller_tiles():
    model, latents = Model(largest=300), latents_of(1024)
    with capture_logs() as logs:
        picture = BlockRunner(model, None).decode(latents)
    assert picture == to_picture(F.interpolate(latents[None], scale_factor=SCALE)[0])
    assert list(dict.fromkeys(model.sides)) == [1024, 512, 256]
    assert [(line["log_level"], line["vae_tile"]) for line in logs] == [("warning", 512), ("warning", 256)]


@pytest.mark.parametrize(("error", "sides"), [(torch.OutOfMemoryError, [768, 384, 256]), (RuntimeError, [768])])
def test_it_gives_up_at_the_smallest_tile_and_at_once_on_any_other_error(error, sides):
    model = Model(error=error)
    with capture_logs(), pytest.raises(error):
        BlockRunner(model, None).decode(latents_of(768))
    assert model.sides == sides


@pytest.mark.parametrize(
    ("side", "rows", "images_in_each_pass"),
    [(64, [2] * 5, [2, 2, 1]), (64, [1, 1, 2, 1, 2, 2], [3, 2, 1]), (32, [2] * 8, [8]), (128, [2, 1], [1, 1])],
)
def test_on_a_gpu_all_the_images_of_a_step_advance_in_small_passes(monkeypatch, side, rows, images_in_each_pass):
    passes = []
    monkeypatch.setattr(block_runner, "predict", lambda model, states, grid: passes.append(len(states)) or states)
    latents = torch.empty(3, side, side)
    states = [
        SimpleNamespace(number=number, latents=latents, groups=[SimpleNamespace(conditions=[None] * count)])
        for number, count in enumerate(rows)
    ]
    assert BlockRunner(Model(device="cuda"), None).predict(states) == states
    assert passes == images_in_each_pass
