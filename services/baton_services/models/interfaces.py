"""What the schedulers ask of a model family. Models take and return tensors, and keep no state between calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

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


class SequenceModel(Protocol):
    kv_shape: KvShape
    scorings: Sequence[Scoring]  # one for each layer
    vocab_size: int
    context_length: int

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read(self, ids: Tensor, positions: Tensor, attend: Attend, wanted: Tensor) -> Tensor:
        """Runs a flat batch [tokens] of new tokens, from any number of sequences.

        Returns float32 logits [wanted, vocabulary] at the indexes `wanted`. Only an AR stage's model takes any.
        """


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
