"""The runs of a prompt that are not tokens: images, and embeddings that the caller gave."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(eq=False)
class Feature:
    """A request's rows share it, so an image is encoded once."""

    identity: bytes  # a hash of its content
    length: int
    views: Sequence[Tensor] = ()  # an image, as each of the model's encoders wants it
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
    start: int
    feature: Feature

    @property
    def stop(self) -> int:
        return self.start + self.feature.length

    @property
    def bidirectional(self) -> range:
        """The tokens that all see each other: an image's, after its first."""
        return range(self.start + 1, self.stop) if self.feature.views else range(0)
