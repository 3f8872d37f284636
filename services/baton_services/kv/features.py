"""The parts of a prompt that are not tokens: images, and embeddings that the caller gave."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(eq=False)
class Feature:
    """An image or given embeddings. A request's rows share the object, so an image is encoded once."""

    identity: bytes  # a hash of its content
    length: int
    views: Sequence[Tensor] = ()  # an image, resized for each of the model's encoders
    embeddings: Tensor | None = None  # [length, width]: given or, for an image, made when a pass first needs them

    @property
    def nbytes(self) -> int:
        if self.views:
            return sum(view.nbytes for view in self.views)
        return 0 if self.embeddings is None else self.embeddings.nbytes

    def forget_encoding(self) -> None:
        if self.views:
            self.embeddings = None


@dataclass(frozen=True)
class Placeholder:
    """The range of a row's tokens that a feature fills."""

    start: int
    feature: Feature

    @property
    def stop(self) -> int:
        return self.start + self.feature.length

    @property
    def bidirectional(self) -> range:
        """The tokens that attend to each other in both directions: all of an image's but its first."""
        return range(self.start + 1, self.stop) if self.feature.views else range(0)
