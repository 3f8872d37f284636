"""What the schedulers ask of a model family. Models take and return tensors, and keep no state between calls."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from baton.config.geometry import Geometry
from baton_services.backends.lora import Scales
from baton_services.parallel.ranks import Ranks

# (layer, queries [tokens, heads, d], keys, values [tokens, kv heads, d]) -> [tokens, heads, d].
# The caller supplies it, so the caller decides who sees whom and where keys and values are kept.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]

Grid = tuple[int, ...]  # the latents' axes after the first: height and width last, and any others before them
Tensors = Mapping[str, Tensor]  # one guidance row's, by name


@dataclass(frozen=True)
class TensorSpec:
    """A named tensor that a model reads or writes."""

    shape: tuple[int | None, ...]  # None marks the token axis. Along it, a tensor may arrive in runs
    upper_bound: int | None = None  # if set, the tensor has integers from 0 to below this, and stays on the host

    @property
    def token_axis(self) -> int | None:
        return self.shape.index(None) if None in self.shape else None

    def numel(self, tokens: int) -> int:
        return math.prod(tokens if side is None else side for side in self.shape)


@dataclass(frozen=True)
class KvShape:
    layers: int
    heads: int
    head_dim: int
    parts: int = 2  # keys and values. Hidden states are one part of one head of one layer

    @property
    def values(self) -> int:
        """The number of values in one token's state."""
        return self.layers * self.parts * self.heads * self.head_dim


@dataclass(frozen=True)
class AttentionParams:
    """How one layer's causal attention weighs its keys."""

    scale: float | None = None  # None is 1 / sqrt(d)
    window: int | None = None  # a token sees this many, itself included
    softcap: float | None = None  # scores become softcap * tanh(score / softcap)
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, with no value
    heads: int | None = None  # this rank's query heads, for the check at start-up. None is one for each KV head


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
    output_indices: Tensor  # the indexes, ascending, whose outputs are needed
    logits_indices: Tensor  # the entries of `output_indices` that need logits
    needs_hidden: bool
    position_ids: Tensor | None = None  # [tokens, axes], in place of `positions`


class Stateful(Protocol):
    """A model that makes or takes state for each token."""

    kv_shape: KvShape  # of all the ranks together
    context_length: int

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...


class Reader(Protocol):
    """A model that takes named tensors, from its upstream or from the family's prompter."""

    @property
    def reads(self) -> Mapping[str, TensorSpec]: ...

    @property
    def context_length(self) -> int:
        """The longest token axis."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...


class SequenceModel(Stateful, Protocol):
    ranks: Ranks
    attention_params: Sequence[AttentionParams]  # one for each layer
    vocab_size: int
    width: int  # of a token's embedding
    takes_embeddings: bool  # given embeddings can stand in for token ids

    def forward(self, batch: Batch, attend: Attend) -> tuple[Tensor, Tensor | None]:
        """Returns float32 logits [logits_indices, vocabulary] and, if needed, hidden states [output_indices, any].

        The hidden states are those after the last norm. Only an AR stage's model returns either. `attend` comes from
        `ranks.per_rank`.
        """

    def encode_image(self, ids: Tensor, views: Sequence[Tensor]) -> Tensor:
        """[ids, width]: the embeddings of an input image's tokens. Each view is uint8 [height, width, 3]."""


class ImageTokenizer(Protocol):
    """The optional `image_tokenizer` of a `SequenceModel` that reads an image as token ids, each causal like text."""

    @property
    def identity(self) -> bytes:
        """A hash of all that decides the ids and that the model's own identity leaves out."""

    def check(self, views: Sequence[Tensor], tokens: int) -> None:
        """Refuses views that it cannot turn into so many tokens. It runs off the engine thread."""

    def tokenize(self, views: Sequence[Tensor]) -> Tensor:
        """[tokens], on the host."""

    def embed(self, ids: Tensor) -> Tensor:
        """[tokens, width]."""


class ShardedModel(SequenceModel, Protocol):
    """A model on several ranks. It gives its pass in two parts, so that each rank's CUDA graph can hold the second."""

    all_reduces: int  # in `forward_shard`

    def embed_ids(self, ids: Tensor) -> Tensor:
        """[tokens, width], on the leader."""

    def forward_shard(self, embedded: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Every rank calls it. Returns float32 logits [tokens, vocabulary]; the other ranks have no vocabulary."""


class EncoderModel(Reader, Protocol):
    vocab_size: int

    @property
    def writes(self) -> Mapping[str, TensorSpec]:
        """The outputs. They are floats, and their last axis is not the token axis."""

    def encode(self, texts: Sequence[Sequence[int]], inputs: Sequence[Tensors]) -> Sequence[Tensors]:
        """The outputs for each text. With no upstream, their token axes have one entry for each of its tokens."""


@dataclass(frozen=True)
class StepInputs:
    """One value for each entry of a batch, so that requests at different steps can share it."""

    sigma: Tensor
    next_sigma: Tensor
    guidance: Tensor
    time: Tensor  # from `DitModel.times`

    def select(self, index: Sequence[int]) -> "StepInputs":
        chosen = torch.tensor(index).to(self.sigma.device, non_blocking=True)
        return StepInputs(self.sigma[chosen], self.next_sigma[chosen], self.guidance[chosen], self.time[chosen])


class Condition(Protocol):
    """All that stays the same across a row's steps."""

    @property
    def leading(self) -> int:
        """The number of the row's tokens that come before its image's."""

    @property
    def scales(self) -> Scales: ...


@dataclass(frozen=True)
class Rows:
    """The rows of a pass. A row is one guidance branch of one image."""

    conditions: Sequence[Any]
    step: StepInputs
    images: Sequence[int]  # where each one's latents are in the pass
    grid: Grid

    def select(self, index: Sequence[int]) -> "Rows":
        if list(index) == list(range(len(self.images))):
            return self
        conditions, images = [self.conditions[i] for i in index], [self.images[i] for i in index]
        return Rows(conditions, self.step.select(index), images, self.grid)


class DitModel(Reader, Protocol):
    """A denoise step is `output(blocks(embed(latents)))`.

    Between those, a row is its leading tokens, then padding up to the batch's longest, then its image's tokens.
    """

    geometry: Geometry
    solver: str  # the key in `SOLVERS` of the solver that it was trained for
    depth: int  # the number of blocks
    width: int
    max_leading: int
    max_image_tokens: int
    tile: int  # the default `vae_tile`
    signal_uses_latents: bool  # `cache_signal` depends on the latents
    redraws: bool  # it has `posterior`. A model that has not may leave both out

    def image_tokens(self, grid: Grid) -> int: ...

    def schedule(self, steps: int, grid: Grid, shift: float) -> list[float]:
        """steps + 1 noise levels, down to 0."""

    def times(self, sigmas: list[float]) -> list[float]:
        """The timestep that the model is told in each step."""

    def condition(self, tensors: Tensors, scales: Scales, grid: Grid) -> Condition:
        """Works out, once for each guidance row, all that no step changes."""

    def embed(self, latents: Tensor, rows: Rows) -> Tensor:
        """[images, *latent shape] to [rows, tokens, width]."""

    def blocks(self, hidden: Tensor, rows: Rows, start: int = 0, stop: int | None = None) -> Tensor:
        """Runs blocks[start:stop] on [rows, tokens, width]."""

    def output(self, hidden: Tensor, rows: Rows) -> Tensor:
        """The image's tokens [rows, tokens, width] to float32 velocities [rows, *latent shape]."""

    def guide(self, velocities: Sequence[Tensor], guidance: float) -> Tensor:
        """Mixes an image's rows, the conditional one first."""

    def cache_signal(self, latents: Tensor, rows: Rows) -> Tensor:
        """What TeaCache compares, [rows, ...]: the first block's modulated input, or else the timestep's embedding."""

    def decode(self, latents: Tensor) -> Tensor:
        """[images, *latent shape] to pixels [images, 3, height, width], nominally in [-1, 1]."""

    def posterior(self, pixels: Tensor) -> Tensor:
        """The inverse of `decode`: the latents' mean, in float32.

        If they are to be sampled, their standard deviation follows it along the channels.
        """


@runtime_checkable
class TakesReferences(Protocol):
    """What a `DitModel` has in addition if its conditional row can attend to input pictures."""

    def encode_reference(self, pixels: Tensor) -> Tensor:
        """[3, height, width] in [-1, 1] to latents."""

    def reference_bytes(self, grid: Grid) -> int:
        """The memory that each rank holds for a picture with latents of this size."""

    def with_references(self, condition: Any, tensors: Tensors, grid: Grid, latents: Sequence[Tensor]) -> Condition:
        """Adds the pictures to what `condition` has made of these tensors and this grid."""
