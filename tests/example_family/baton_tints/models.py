"""The workers' side: a model for each stage, and the functions of a `Loader`."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from baton.config.geometry import Geometry
from baton_services.models import flow
from baton_services.models.interfaces import TensorSpec
from baton_services.weights.build import LoadedModel, MemoryEstimate

FRAMES = 2


class _Model:
    context_length = 1024
    vocab_size = 256

    def __init__(self, build):
        self.device, self.dtype = build.device, build.dtype


class Letters(_Model):
    def __init__(self, build):
        super().__init__(build)
        self.reads = {}
        self.writes = {"colours": TensorSpec((None, 3))}

    def encode(self, texts, inputs):
        colours = [torch.sin(torch.tensor(ids)[:, None] * torch.tensor([1.0, 2.0, 3.0])) for ids in texts]
        return [{"colours": own.to(self.device, self.dtype)} for own in colours]


class Mixer(_Model):
    def __init__(self, build):
        super().__init__(build)
        self.reads = {"colours": TensorSpec((None, 3)), "gain": TensorSpec(())}
        self.writes = {"colour": TensorSpec((3,))}

    def encode(self, texts, inputs):
        return [{"colour": own["colours"].mean(0) * own["gain"]} for own in inputs]


@dataclass
class _Condition:
    colour: torch.Tensor
    scales: dict
    leading = 0


class Painter(_Model):
    """Its latents are [3, frames, h, w], and each is a token. Its one block gives the exact velocity."""

    geometry = Geometry(leading=(3, FRAMES), scale=4, size_multiple=8)
    solver = "euler"
    depth, width, max_leading, max_image_tokens, tile = 1, 3, 0, 1 << 16, 64
    signal_uses_latents = True
    guide = staticmethod(flow.guide)

    def __init__(self, build):
        super().__init__(build)
        self.reads = {"colour": TensorSpec((3,))}

    def image_tokens(self, grid):
        return torch.Size(grid).numel()

    def schedule(self, steps, grid, shift):
        return flow.schedule(steps, 1)

    def times(self, sigmas):
        return sigmas

    def condition(self, tensors, scales, grid):
        return _Condition(tensors["colour"], scales)

    def embed(self, latents, rows):
        return latents[list(rows.images)].flatten(2).mT

    cache_signal = embed

    def blocks(self, hidden, rows, start=0, stop=None):
        colours = torch.stack([row.colour for row in rows.conditions])
        return (hidden - colours[:, None]) / rows.step.sigma[:, None, None]

    def output(self, hidden, rows):
        return hidden.mT.unflatten(2, rows.grid).float()

    def decode(self, latents):
        return F.interpolate(latents.mean(2), scale_factor=self.geometry.scale)


def degrees(checkpoint):
    return [1]


def estimate(checkpoint, build):
    return MemoryEstimate(weight_bytes=0, token_bytes=0, context_length=_Model.context_length)


def load(checkpoint, build):
    model = {"letters": Letters, "mixer": Mixer, "painter": Painter}[build.stage](build)
    return LoadedModel(model, weights=0, shared_id="", stage_id=build.stage, whole_id=build.stage)
