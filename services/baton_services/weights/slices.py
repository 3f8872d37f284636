"""Linear layers of which a rank holds some rows or some columns."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Shard:
    shape: tuple[int, int]  # of the whole weight: out, in
    dim: int
    runs: tuple[range, ...]  # along `dim`

    @property
    def own_shape(self) -> tuple[int, int]:
        length = sum(map(len, self.runs))
        return (self.shape[0], length) if self.dim else (length, self.shape[1])

    def take(self, whole: Any, dim: int | None = None) -> Tensor:
        """A copy of the runs, from a matrix or from safetensors' view of one."""
        dim = self.dim if dim is None else dim
        return torch.cat([whole[(slice(None),) * dim + (slice(run.start, run.stop),)] for run in self.runs], dim)


def scaled(run: range, by: int, offset: int = 0) -> range:
    return range(offset + run.start * by, offset + run.stop * by)


def sliced_linear(width_in: int, width_out: int, dim: int, *runs: range) -> nn.Linear:
    shard = Shard((width_out, width_in), dim, runs)
    layer: Any = nn.Linear(shard.own_shape[1], shard.own_shape[0], bias=False)
    layer.shard = shard if shard.own_shape != shard.shape else None
    return layer


def shard_of(layer: nn.Module) -> Shard | None:
    return getattr(layer, "shard", None)
