"""The parts of a prompt that are not tokens: images, and embeddings that the caller gave."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from baton_services.models.interfaces import ImageTokenizer


@dataclass(eq=False)
class Feature:
    """An image or given embeddings. A request's rows share the object, so an image is encoded once."""

    identity: bytes  # a hash of its content
    length: int
    views: Sequence[Tensor] = ()  # an image, resized for each of the model's encoders
    embeddings: Tensor | None = None  # [length, width]: given or, for an image, made when a pass first needs them
    tokenizer: ImageTokenizer | None = None  # for an image that the model reads as token ids
    token_ids: Tensor | None = None  # [length]: what `tokenizer` has made of it, once something needs them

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
        """The tokens that attend to each other in both directions: all of an encoded image's but its first."""
        is_encoded = self.feature.views and not self.feature.tokenizer
        return range(self.start + 1, self.stop) if is_encoded else range(0)
