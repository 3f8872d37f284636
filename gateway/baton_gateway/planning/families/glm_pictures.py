"""The two views that GLM-Image takes of an input picture: one for its VAE, and one of half the sides for its tower."""

import math
from typing import Any

import transformers
from PIL import Image

from baton.config.checkpoint import Checkpoint
from baton.errors import invalid
from baton_gateway.planning.edits import Size
from baton_gateway.planning.input_images import InputImages, Picture
from baton_gateway.planning.request import Request

PIXELS = 32  # along the side of one image token
_MAX_RATIO = 4  # of the sides, as in the model's processor
_MAX_TOKENS = 16_384  # of all the pictures. With the largest picture's own, they fill the DiT stage's context


def token_grid(picture: Picture) -> tuple[int, int]:
    """The rows and columns of its image tokens."""
    height, width, _ = picture.views[0].shape
    return height // PIXELS, width // PIXELS


class Pictures:
    """Reads a request's pictures at sizes within the limits of the checkpoint's image processor. It is thread-safe."""

    def __init__(self, processor: Any) -> None:
        self._resample = processor.resample
        # The processor's settings are the areas of squares.
        self._shortest = round(math.sqrt(processor.size.shortest_edge))
        self._longest = round(math.sqrt(processor.size.longest_edge))
        self._recent = InputImages(self._views)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Pictures | None":
        """None unless the checkpoint has an image processor that makes one patch for each image token."""
        try:
            processor = transformers.GlmImageImageProcessorPil.from_pretrained(
                **checkpoint.source, subfolder="processor"
            )
        except OSError:
            return None
        patches = processor.patch_size, processor.merge_size, processor.temporal_patch_size
        return cls(processor) if patches == (PIXELS // 2, 1, 1) else None

    def read(self, request: Request) -> list[Picture]:
        pictures = self._recent.get_all(request.images, request.cache_salt)
        for field, picture in pictures.items():
            if max(picture.size) > _MAX_RATIO * min(picture.size):
                width, height = picture.size
                raise invalid(field, f"is {width}x{height}; one side may be at most {_MAX_RATIO} times the other")
        if (tokens := sum(math.prod(token_grid(picture)) for picture in pictures.values())) > _MAX_TOKENS:
            problem = f"make {tokens} tokens of {PIXELS}x{PIXELS} pixels together; the limit is {_MAX_TOKENS}"
            raise invalid("images", problem)
        return list(pictures.values())

    def _views(self, picture: Image.Image) -> list[Image.Image]:
        width, height = self._fitted(picture.size)
        for_vae = picture.resize((width, height), Image.Resampling.LANCZOS)
        return [for_vae, picture.resize((width // 2, height // 2), self._resample)]

    def _fitted(self, size: Size) -> Size:
        """Rounds the sides down to whole tokens. A picture that is then outside the limits is scaled into them."""
        width, height = (side // PIXELS * PIXELS for side in size)
        if self._shortest <= min(width, height) and max(width, height) <= self._longest:
            return width, height
        longest = self._longest // PIXELS * PIXELS
        scale = min(max(1, self._shortest / min(size)), longest / max(size))
        width, height = (max(1, round(side * scale / PIXELS)) * PIXELS for side in size)
        return width, height
