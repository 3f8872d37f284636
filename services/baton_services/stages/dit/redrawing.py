"""Where an image starts when its request redraws a picture: the picture's latents, its noise and its mask."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from cachetools import LRUCache
from torch import Tensor

from baton.config.strength import first_step
from baton.errors import check_range, invalid
from baton.rpc.tensors import from_message
from baton.v1.stage_pb2 import DitWork, Redrawing
from baton_services.models.interfaces import DitModel
from baton_services.transfer.tensors import from_raw

_CACHE_BYTES = 64 << 20  # a picture of 1024 x 1024 takes 2 MiB at most
_ENTRY_BYTES = 1024
_WHITE = 128  # a mask's levels from here up are redrawn
_MASK_TOO_FINE = "The mask's white is too thin or too faint to cover a latent, so nothing was redrawn."


@dataclass(frozen=True)
class Source:
    """The picture that one image is drawn from."""

    latents: Tensor
    first_step: int  # in the whole schedule
    mask: Tensor | None  # bool [h, w]; True is redrawn. None redraws all
    notices: tuple[str, ...]


def check_redrawing(work: DitWork, model: DitModel) -> None:
    redrawing, size = work.redrawing, work.sizes[0]
    if not getattr(model, "redraws", False):
        raise invalid("images", "this model cannot start from a picture")
    if "latents" in work.additional_information:
        raise invalid("additional_information.latents", "cannot go with a picture to redraw")
    if len(work.sizes) > 1 or model.geometry.round_down(size.width, size.height) != (size.width, size.height):
        raise invalid("sizes", f"a picture to redraw needs one, in multiples of {model.geometry.size_multiple}")
    check_range("strength", redrawing.strength, 0, 1)
    first_step(work.steps, redrawing.strength)
    shapes: dict[str, tuple[int, ...]] = {"pixels": (size.height, size.width, 3)}
    if redrawing.HasField("mask"):
        shapes["mask"] = size.height, size.width
    for name, shape in shapes.items():
        raw = from_message(f"redrawing.{name}", getattr(redrawing, name))
        if (raw.dtype, raw.shape) != ("uint8", shape):
            raise invalid(f"redrawing.{name}", f"must be uint8 {list(shape)}, got {raw.dtype} {list(raw.shape)}")


class Sources:
    """Makes each image's `Source`, and keeps the posteriors of recent pictures. Only the engine thread uses it."""

    def __init__(self, model: DitModel, encode: Callable[[Tensor], Tensor]) -> None:
        """`encode` takes one picture's uint8 [3, height, width], and returns what `DitModel.posterior` does for it."""
        self._model = model
        self._encode = encode
        self._posteriors: LRUCache[tuple[str, tuple[int, ...], bytes], Tensor] = LRUCache(
            _CACHE_BYTES, getsizeof=lambda posterior: _ENTRY_BYTES + posterior.nbytes
        )

    def sample(self, work: DitWork, generators: Sequence[torch.Generator]) -> list[Source]:
        """Each image draws from the posterior with its own generator. As in diffusers, its noise is the next draw."""
        redrawing, device, geometry = work.redrawing, self._model.device, self._model.geometry
        mean, *deviation = self._posterior(redrawing).split(geometry.leading[0])
        mask, notices = None, tuple[str, ...]()
        if redrawing.HasField("mask"):
            levels = from_raw(from_message("redrawing.mask", redrawing.mask))
            mask = levels[:: geometry.scale, :: geometry.scale] >= _WHITE  # as diffusers' nearest interpolation does
            if levels.any() and not mask.any():
                notices = (_MASK_TOO_FINE,)
            mask = mask.to(device)
        first = first_step(work.steps, redrawing.strength)
        sources = []
        for generator in generators:
            latents = mean + deviation[0] * torch.randn(mean.shape, generator=generator) if deviation else mean
            sources.append(Source(latents.to(device), first, mask, notices))
        return sources

    def _posterior(self, redrawing: Redrawing) -> Tensor:
        """On the host, so that the cache takes none of a GPU's memory."""
        pixels = from_message("redrawing.pixels", redrawing.pixels)
        key = redrawing.cache_salt, pixels.shape, hashlib.sha256(pixels.data.data).digest()
        posterior = self._posteriors.get(key)
        if posterior is None:
            posterior = self._encode(from_raw(pixels).permute(2, 0, 1)).cpu().contiguous()
            if _ENTRY_BYTES + posterior.nbytes <= self._posteriors.maxsize:
                self._posteriors[key] = posterior
        return posterior
