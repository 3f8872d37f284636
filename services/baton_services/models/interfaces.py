"""What the schedulers ask of a model family. Models take and return tensors, and keep no state between calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from baton_services.parallel.ranks import Ranks

# (layer, queries [tokens, heads, d], keys, values [tokens, kv heads, d]) -> [tokens, heads, d].
# The caller supplies it, so the caller decides who sees whom and where keys and values are kept.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class KvShape:
    layers: int
    heads: int
    head_dim: int


@dataclass(frozen=True)
class Scoring:
    """How one layer's causal attention weighs its keys."""

    scale: float | None = None  # None is 1 / sqrt(d)
    window: int | None = None  # a token sees this many, itself included
    softcap: float | None = None  # scores become softcap * tanh(score / softcap)
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, with no value


@dataclass(frozen=True)
class Insert:
    """A run of a batch whose embeddings are given, and not looked up."""

    at: int  # in the batch
    part: slice  # the tokens of `embeddings` that are there
    embeddings: Tensor  # [tokens, width]
    views: Sequence[Tensor]  # of the image that they stand for, if they do

    def write(self, embedded: Tensor) -> None:
        embedded[self.at : self.at + self.part.stop - self.part.start] = self.embeddings[self.part].to(embedded)


@dataclass(frozen=True)
class Batch:
    """New tokens from any number of sequences, in one flat run."""

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]: each one's index in its sequence
    inserts: Sequence[Insert]
    wanted: Tensor  # the indexes, ascending, whose outputs are needed
    scored: Tensor  # which of `wanted` need logits
    needs_hidden: bool


class SequenceModel(Protocol):
    ranks: Ranks
    kv_shape: KvShape  # of all the ranks together
    scorings: Sequence[Scoring]  # one for each layer
    vocab_size: int
    context_length: int
    width: int  # of a token's embedding
    takes_embeddings: bool  # they can stand in for their ids

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read(self, batch: Batch, attend: Attend) -> tuple[Tensor, Tensor | None]:
        """Gives float32 logits [scored, vocabulary] and, if needed, hidden states [wanted, any] after the last norm.

        Only an AR stage's model gives either. `attend` comes from `ranks.each`.
        """

    def encode_image(self, ids: Tensor, views: Sequence[Tensor]) -> Tensor:
        """[ids, width]: the embeddings of an input image's tokens. Each view is uint8 [height, width, 3]."""


@dataclass(frozen=True)
class StepInputs:
    """One value for each entry of a batch, so that requests at different steps can share it."""

    sigma: Tensor
    next_sigma: Tensor
    guidance: Tensor

    def select(self, index: Tensor) -> "StepInputs":
        return StepInputs(self.sigma[index], self.next_sigma[index], self.guidance[index])


class DitModel(SequenceModel, Protocol):
    """A denoise step is `output(blocks(embed(latents)))`. A row is one guidance branch of one image."""

    depth: int  # its blocks
    leading: int  # the tokens in a row before the image's

    def latent_shape(self, width: int, height: int) -> tuple[int, int, int]:
        """(channels, h, w) for a picture of this size in pixels."""

    def hidden_shape(self, grid: tuple[int, int]) -> tuple[int, int]:
        """A row's (tokens, width)."""

    def condition(self, prefix: Tensor, grid: tuple[int, int]) -> Any:
        """All that stays the same across a row's steps, from its state [layers, 2, kv heads, tokens, d]."""

    def timestep_embedding(self, sigma: Tensor) -> Tensor:
        """[images] to [images, width]: what TeaCache watches."""

    def embed(self, latents: Tensor, step: StepInputs) -> Tensor:
        """[images, channels, h, w] to [images, tokens, width]. An image's rows all start from this."""

    def blocks(self, hidden: Tensor, conditions: Sequence[Any], start: int = 0, stop: int | None = None) -> Tensor:
        """Runs blocks[start:stop] on [rows, tokens, width], with a condition for each row."""

    def output(self, hidden: Tensor, step: StepInputs, grid: tuple[int, int]) -> Tensor:
        """[rows, tokens, width] to float32 velocities [rows, channels, h, w]."""

    def decode(self, latents: Tensor) -> Tensor:
        """[images, channels, h, w] to pixels [images, 3, height, width], nominally in [-1, 1]."""
