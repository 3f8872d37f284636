"""The layers between latents and the transformer's tokens. Attribute names and indexes are the checkpoint's."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TimestepEmbedder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(256, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, t: Tensor) -> Tensor:
        angle = t[:, None] * torch.exp(-math.log(10000) * torch.arange(128, device=t.device) / 128)
        return self.mlp(torch.cat([angle.cos(), angle.sin()], dim=-1).to(next(self.parameters()).dtype))


def _conv(width_in: int, width: int) -> nn.Conv2d:
    return nn.Conv2d(width_in, width, 3, padding=1)


class ResidualBlock(nn.Module):
    def __init__(self, width_in: int, width: int, time_width: int, groups: int) -> None:
        super().__init__()
        self.in_layers = nn.Sequential(nn.GroupNorm(groups, width_in), nn.SiLU(), _conv(width_in, width))
        self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(time_width, 2 * width))
        self.out_layers = nn.ModuleDict({"0": nn.GroupNorm(groups, width), "3": _conv(width, width)})
        self.skip_connection = nn.Conv2d(width_in, width, 1) if width_in != width else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        scale, shift = self.emb_layers(time)[:, :, None, None].chunk(2, dim=1)
        h = self.out_layers["0"](self.in_layers(x)) * (1 + scale) + shift
        return self.skip_connection(x) + self.out_layers["3"](F.silu(h))


class PatchEmbed(nn.Module):
    def __init__(self, channels: int, inner: int, width: int, groups: int) -> None:
        super().__init__()
        self.model = nn.ModuleList([_conv(channels, inner), ResidualBlock(inner, width, width, groups)])

    def forward(self, latents: Tensor, time: Tensor) -> Tensor:
        """[images, channels, h, w] to [images, h * w, width]."""
        x = latents.to(time.dtype, memory_format=torch.channels_last)
        return self.model[1](self.model[0](x), time).flatten(2).mT


class FinalLayer(nn.Module):
    def __init__(self, channels: int, inner: int, width: int, groups: int) -> None:
        super().__init__()
        head = nn.Sequential(nn.GroupNorm(groups, inner), nn.SiLU(), _conv(inner, channels))
        self.model = nn.ModuleList([ResidualBlock(width, inner, width, groups), head])

    def forward(self, tokens: Tensor, time: Tensor, grid: tuple[int, ...]) -> Tensor:
        """[rows, h * w, width] to [rows, channels, h, w]."""
        return self.model[1](self.model[0](tokens.contiguous().mT.unflatten(2, grid), time))
