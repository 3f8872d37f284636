"""Flow matching: z = (1 - sigma) * image + sigma * noise, and the model predicts noise - image."""

from collections.abc import Sequence

import torch
from torch import Tensor


def schedule(steps: int, shift: float) -> list[float]:
    """steps + 1 noise levels, from 1 down to 0."""
    even = torch.linspace(1, 0, steps + 1)
    return (shift * even / (1 + (shift - 1) * even)).tolist()


def noise(shape: tuple[int, ...], seed: int) -> Tensor:
    """The initial noise, drawn on the CPU in float32, so that a seed means the same on every device."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def noised(image: Tensor, noise: Tensor, sigma: float) -> Tensor:
    return (1 - sigma) * image + sigma * noise


def guide(velocities: Tensor | Sequence[Tensor], guidance: float) -> Tensor:
    """Classifier-free guidance. velocities: [rows, ...], the conditional row first."""
    if len(velocities) == 1:
        return velocities[0]
    conditional, unconditional = velocities
    return unconditional + guidance * (conditional - unconditional)
