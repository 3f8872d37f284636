"""Works out the memory that a stage's passes need, by running the model's own code on the meta device.

The passes are the largest that the stage makes for pictures of the model's usual size.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import structlog
import torch
from torch import Tensor

from baton.config.checkpoint import Checkpoint
from baton.config.settings import WorkerSettings
from baton.errors import summary
from baton_services.kv.prefill import CHUNK_TOKENS
from baton_services.models import loader_of
from baton_services.models.interfaces import (
    Batch,
    DitModel,
    EncoderModel,
    Reader,
    Rows,
    SequenceModel,
    StepInputs,
)
from baton_services.parallel.ranks import Ranks
from baton_services.runtime.peak_memory import PeakMemory
from baton_services.stages.dit.block_runner import GPU_PASS_TOKENS
from baton_services.weights.build import BuildConfig, MemoryEstimate

log = structlog.get_logger()

_TEXT_TOKENS = 512  # of a prompt, for an encoder and as a DiT's condition
_GUIDANCE_ROWS = 2
_BLOCKS = 2  # a block runs while the output of the one before it is alive
_SAMPLING_COPIES = 8  # of the float32 logits: sorted values, their int64 indexes, probabilities and their sums


@dataclass(frozen=True)
class Activations:
    """The peak of each kind of work, in bytes. The engine's thread does one at a time, and the decoder has its own."""

    denoise: int = 0
    prefill: int = 0
    encode: int = 0  # an input image, or an encoder's batch
    decode: int = 0
    batch: int = 1  # the pictures in `denoise`, or the requests in an encoder's `encode`

    @property
    def peak(self) -> int:
        return max(self.denoise, self.prefill, self.encode) + self.decode

    @property
    def least_peak(self) -> int:
        """With one picture or request at a time, and tiles of a quarter of the side."""
        return max(self.denoise // self.batch, self.prefill, self.encode // self.batch) + self.decode // 16

    def of_rank(self, rank: int) -> "Activations":
        """Every rank has an equal share of the blocks, and only rank 0 has the autoencoder."""
        return self if rank == 0 else replace(self, encode=0, decode=0)


class _Unconnected(Ranks):
    """A rank that takes its own shard of an argument, as it would among the others."""

    def split(self, tensor: Tensor, dim: int) -> Tensor:
        own = self.shard_range(tensor.shape[dim])
        return tensor.narrow(dim, own.start, len(own))


def count_activations(checkpoint: Checkpoint, settings: WorkerSettings, build: BuildConfig) -> Activations | None:
    """Counts for the worker's rank 0. Returns None for a model that does not run on the meta device."""
    ranks = _Unconnected(0, settings.world_size, settings.guidance_parallel, settings.sequence_parallel)
    estimate = loader_of(checkpoint).estimate(checkpoint, replace(build, ranks=ranks))
    try:
        with torch.inference_mode():
            if estimate.count_activations:
                return Activations(**estimate.count_activations(settings.batch_size))
            return _count(estimate.meta_model(), estimate, settings, build.device) if estimate.meta_model else None
    except Exception as error:  # a library's layer may need its tensors' values
        log.warning("the model's activations cannot be counted, so no room is kept for them", problem=summary(error))
        return None


def _count(model: Any, estimate: MemoryEstimate, settings: WorkerSettings, device: torch.device) -> Activations:
    batch = settings.batch_size
    if settings.kind == "encoder":
        texts = _GUIDANCE_ROWS * (batch if device.type == "cuda" else 1)
        return Activations(encode=peak_of(partial(encode_texts, model, texts)), batch=texts // _GUIDANCE_ROWS)
    counted = Activations()
    if settings.reads_tokens:
        counted = _count_prompt(model, estimate, CHUNK_TOKENS[device.type], batch if settings.kind == "ar" else 0)
    if settings.kind == "ar":
        return counted
    shape = model.geometry.latent_shape(estimate.image_side, estimate.image_side)
    rows = _GUIDANCE_ROWS
    if device.type == "cuda":
        rows *= max(1, min(batch, GPU_PASS_TOKENS // (_GUIDANCE_ROWS * model.image_tokens(shape[1:]))))
    side = min(estimate.image_side, settings.vae_tile or model.tile)
    return replace(
        counted,
        denoise=peak_of(partial(denoise, model, shape, sample_rows(model, shape, rows))),
        decode=peak_of(partial(decode, model, side)),
        batch=rows // _GUIDANCE_ROWS,
    )


def _count_prompt(model: SequenceModel, estimate: MemoryEstimate, chunk: int, sampled: int) -> Activations:
    """Counts a step's prefill, in which `sampled` rows get logits, and the encoding of an input image."""
    encode, image_tokens = 0, 0
    if estimate.image_views:
        with PeakMemory() as memory:
            image_tokens = len(encode_image(model, estimate.image_views))
        encode = memory.peak
    # Short prompts may overdraw a step by a second chunk, and an input image is never split.
    tokens = chunk + max(chunk, image_tokens) + sampled
    sampling = _SAMPLING_COPIES * sampled * model.vocab_size * 4
    return Activations(prefill=peak_of(partial(prefill, model, tokens, sampled)) + sampling, encode=encode)


def peak_of(work: Callable[[], object]) -> int:
    with PeakMemory() as memory:
        work()
    return memory.peak


def sample_rows(model: DitModel, shape: tuple[int, ...], count: int) -> Rows:
    """Rows in guided pairs. Their conditions are state, which `request_memory` covers."""
    condition = model.condition(_sample_inputs(model), {}, shape[1:])
    step = StepInputs(*torch.ones(4, count, device=model.device))
    return Rows([condition] * count, step, [row // _GUIDANCE_ROWS for row in range(count)], shape[1:])


def denoise(model: DitModel, shape: tuple[int, ...], rows: Rows) -> None:
    """A pass through the first blocks and the last, since a model may have two kinds."""
    embedded = model.embed(torch.zeros(rows.images[-1] + 1, *shape, device=model.device), rows)
    hidden = embedded.clone()  # the stage joins the rows that run into a new tensor
    for start in {0, max(0, model.depth - _BLOCKS)}:
        hidden = model.blocks(hidden, rows, start, min(model.depth, start + _BLOCKS))
    model.output(hidden[:, -model.image_tokens(rows.grid) :].contiguous(), rows)


def decode(model: DitModel, side: int) -> None:
    model.decode(torch.zeros(1, *model.geometry.latent_shape(side, side), device=model.device))


def prefill(model: SequenceModel, tokens: int, sampled: int) -> None:
    ids = torch.zeros(tokens, dtype=torch.long, device=model.device)
    outputs = torch.arange(sampled, device=model.device)
    batch = Batch(ids, torch.zeros_like(ids), (), outputs, outputs, needs_hidden=False)
    model.forward(batch, lambda layer, queries, keys, values: torch.zeros_like(queries))


def encode_image(model: SequenceModel, views: tuple[tuple[int, int], ...]) -> Tensor:
    ids = torch.zeros(model.context_length, dtype=torch.long, device=model.device)
    return model.encode_image(ids, [torch.zeros(*size, 3, dtype=torch.uint8) for size in views])


def encode_texts(model: EncoderModel, texts: int) -> None:
    ids = [0] * min(_TEXT_TOKENS, model.context_length)
    model.encode([ids] * texts, [_sample_inputs(model)] * texts)


def _sample_inputs(model: Reader) -> dict[str, Tensor]:
    """An unconditional row's named tensors. It has no `token_ids`, and other integers are a single 1."""
    inputs = {}
    for name, spec in model.reads.items():
        if spec.upper_bound is None:
            shape = [_TEXT_TOKENS if side is None else side for side in spec.shape]
            inputs[name] = torch.zeros(shape, device=model.device, dtype=model.dtype)
        elif name != "token_ids":
            inputs[name] = torch.ones([side or 1 for side in spec.shape], dtype=torch.long)
    return inputs
