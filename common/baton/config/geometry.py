"""How a model's latents relate to pixels. A DiT worker reports it, and the gateway sizes requests by it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Geometry:
    leading: tuple[int, ...]  # the axes before height and width: the channels, and any others such as frames
    scale: int  # the pixels along one latent's side
    size_multiple: int  # a picture's sides are multiples of this

    @property
    def rank(self) -> int:
        return len(self.leading) + 2

    def round_down(self, width: int, height: int) -> tuple[int, int]:
        return width - width % self.size_multiple, height - height % self.size_multiple

    def latent_shape(self, width: int, height: int) -> tuple[int, ...]:
        width, height = self.round_down(width, height)
        return *self.leading, height // self.scale, width // self.scale

    def size_of(self, latent_shape: tuple[int, ...]) -> tuple[int, int]:
        """Returns the (width, height) in pixels of the image that these latents decode to."""
        return latent_shape[-1] * self.scale, latent_shape[-2] * self.scale
