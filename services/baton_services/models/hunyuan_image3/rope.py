"""2D rotary positions: every token has a (y, x)."""

import torch
from torch import Tensor


def text_positions(index: Tensor) -> Tensor:
    return index[:, None].expand(-1, 2)


def image_positions(start: int, leading: int, grid: tuple[int, ...]) -> Tensor:
    """[leading + h * w, 2]: ordinary tokens from index `start`, then a grid centred on the indexes that it takes up."""
    h, w = grid
    first = start + leading
    y = torch.arange(h) + first + (h * w - h) // 2
    x = torch.arange(w) + first + (h * w - w) // 2
    return torch.cat([text_positions(torch.arange(start, first)), torch.cartesian_prod(y, x)])


def input_image_positions(start: int, latents: tuple[int, int], patches: tuple[int, int], tokens: int) -> Tensor:
    """[tokens, 2]: <timestep>, the latents' grid, a separator, the patches' grid, and their padding."""
    first = image_positions(start, 1, latents)
    second = image_positions(start + len(first), 1, patches)
    return torch.cat([first, second, text_positions(torch.arange(start + len(first) + len(second), start + tokens))])


def rotation(positions: Tensor, head_dim: int, theta: float) -> Tensor:
    """float32 [tokens, 2, d] for `rotate`: the cosines, and the sines with the first half negated."""
    frequency = 1.0 / theta ** (torch.arange(0, head_dim, 2, device=positions.device) / head_dim)
    angle = positions.repeat(1, head_dim // 4) * frequency  # even channels rotate with y, odd ones with x
    cos, sin = angle.cos(), angle.sin()
    return torch.cat([cos, cos, -sin, sin], dim=-1).unflatten(-1, (2, -1))


def rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Rotates each pair of channels j and j + d/2, in float32. x: [tokens, kv heads, heads in the group, d]."""
    cos, sin = cos_sin[:, :, None, None].unbind(1)
    wide = x.float() if x.is_cpu else x  # a CPU would otherwise copy it to float32 for each operation
    return (wide * cos).addcmul_(wide.roll(x.shape[-1] // 2, dims=-1), sin).to(x.dtype)
