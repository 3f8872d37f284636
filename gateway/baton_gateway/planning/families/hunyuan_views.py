"""The two views that HunyuanImage-3 takes of an input image: one for its VAE and one for its vision tower."""

import bisect
import math

import numpy as np
from PIL import Image

Size = tuple[int, int]  # width, height

# transformers finds the tower's scale by 24 halvings of this range. Near a tie, an exact answer would differ.
_SCALES, _LOWEST, _HIGHEST = range(2**24), 1e-6, 100.0


def nearest(sizes: list[Size], to: Size) -> Size:
    return min(sizes, key=lambda size: abs(size[1] / size[0] - to[1] / to[0]))


def for_vae(picture: Image.Image, size: Size) -> Image.Image:
    """Scales the picture to cover `size`, and crops it to its centre."""
    width, height = size
    if picture.height / picture.width < height / width:
        scaled = round(height / picture.height * picture.width), height
    else:
        scaled = width, round(width / picture.width * picture.height)
    left, top = round((scaled[0] - width) / 2), round((scaled[1] - height) / 2)
    return picture.resize(scaled, Image.Resampling.LANCZOS).crop((left, top, left + width, top + height))


def whole_latents(mask: Image.Image, grid: tuple[int, int]) -> Image.Image:
    """Gives each latent of the grid (h, w) the brightest level under it, so that all of the white is redrawn."""
    levels = np.asarray(mask)
    for axis, latents in enumerate(grid):
        levels = np.maximum.reduceat(levels, np.arange(latents) * levels.shape[axis] // latents, axis)
    return Image.fromarray(levels)


def tower_size(size: Size, patch: int, max_patches: int) -> Size:
    """Returns the largest size of about the same ratio that has whole patches, and at most `max_patches`."""

    def patches(step: int) -> list[int]:
        scale = _LOWEST + (_HIGHEST - _LOWEST) * step / len(_SCALES)
        return [math.ceil(side * scale / patch) for side in size]

    across, down = patches(bisect.bisect(_SCALES, max_patches, key=lambda step: math.prod(patches(step))) - 1)
    return across * patch, down * patch
