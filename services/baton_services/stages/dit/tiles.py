"""Decodes or encodes a large image in overlapping tiles, which bounds the autoencoder's memory."""

import math
from collections.abc import Callable
from itertools import product

import structlog
import torch
import torch.nn.functional as F
from torch import Tensor

from baton_services.runtime.faults import is_out_of_memory

log = structlog.get_logger()

_OVERLAP = 0.25  # of a tile's side, at the least
_MIN_TILE = 256  # pixels. Smaller tiles save little, and their seams show


def encode_within_memory(encode: Callable[[Tensor], Tensor], pixels: Tensor, side: int, scale: int) -> Tensor:
    """Pixels [3, height, width] to [channels, h, w], in the tiles that `decode_within_memory` would use."""
    by_latent = F.pixel_unshuffle(pixels, scale)  # [3 * scale * scale, h, w], so that tiles have whole latents
    return decode_within_memory(lambda tile: encode(F.pixel_shuffle(tile, scale)), by_latent, side, scale)


def decode_within_memory(decode: Callable[[Tensor], Tensor], latents: Tensor, side: int, scale: int) -> Tensor:
    """Like `decode_in_tiles`, but halves the tiles' side each time that memory runs out, down to `_MIN_TILE`.

    `scale` is the pixels along a latent's side.
    """
    smallest = math.ceil(_MIN_TILE / scale)
    while True:
        try:
            return decode_in_tiles(decode, latents, side)
        except (RuntimeError, MemoryError) as error:
            failed_side = min(side, math.isqrt(latents.shape[-2] * latents.shape[-1]))
            if failed_side <= smallest or not is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback holds the failed attempt's tensors.
        side = max(smallest, failed_side // 2)
        log.warning("the autoencoder ran out of memory, and tries again in smaller tiles", vae_tile=side * scale)


def decode_in_tiles(decode: Callable[[Tensor], Tensor], latents: Tensor, side: int) -> Tensor:
    """Latents [..., h, w] to pixels [3, height, width].

    `side` is a tile's, in latents. An image with no more than one tile's area is decoded whole.
    """
    h, w = latents.shape[-2:]
    if h * w <= side * side:
        return decode(latents[None])[0]
    total: Tensor | None = None  # the weighted colours, and then the weights
    for top, left in product(_starts(h, side), _starts(w, side)):
        tile = latents[..., top : top + side, left : left + side]
        pixels = decode(tile[None])[0]
        channels, height, width = pixels.shape
        scale = height // tile.shape[-2]
        total = pixels.new_zeros(channels + 1, h * scale, w * scale) if total is None else total
        weight = torch.outer(_fade(height), _fade(width)).to(pixels.device)
        place = total.narrow(1, top * scale, height).narrow(2, left * scale, width)
        place += torch.cat([pixels * weight, weight[None]])
    assert total is not None
    return total[:-1] / total[-1]


def _starts(length: int, side: int) -> list[int]:
    gaps = math.ceil(max(0, length - side) / max(1, int(side * (1 - _OVERLAP))))
    return [(length - side) * i // max(1, gaps) for i in range(gaps + 1)]


def _fade(length: int) -> Tensor:
    """Blending weights that fall towards a tile's edges, where its convolutions see padding and are least accurate."""
    inwards = torch.minimum(torch.arange(length), torch.arange(length).flip(0)) + 1
    return (inwards / (length * _OVERLAP)).clamp(max=1) ** 2
