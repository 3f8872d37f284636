"""A `DitModel` around one of diffusers' transformers, whose blocks take a text and an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from diffusers.models.activations import GELU
from torch import Tensor, nn

from baton.config.geometry import Geometry
from baton.errors import unusable
from baton_services.backends.checked import Backends
from baton_services.backends.dense_attention import DenseAttention, choose_dense_attention, plain_attention
from baton_services.backends.lora import Scales, use_loras_by_row
from baton_services.backends.packing import Packed, pack
from baton_services.models import flow
from baton_services.models.diffusion import compiling, step
from baton_services.models.interfaces import Grid, Rows, Tensors, TensorSpec
from baton_services.offload.offloader import Offloader
from baton_services.weights.build import BuildConfig, Work
from baton_services.weights.parts import Parts

Streams = tuple[Tensor, Tensor]  # the text and the image, each [rows, tokens, width]
PATCH = 2  # latents, along each side of an image's token
_WITH_TRANSFORMER = ("condition", "with_references", "embed", "cache_signal", "blocks", "output")


@dataclass(frozen=True)
class Text:
    """A row's condition."""

    tokens: Tensor  # [leading, width], as the first block takes them
    rope: Tensor  # float32 [leading + image tokens, head size / 2, 2]: each angle's cosine and sine
    extra: Any  # the family's own
    scales: Scales
    references: Sequence[Tensor] = ()  # each input picture's `reference_kv`, of which every rank holds its own

    @property
    def leading(self) -> int:
        return len(self.tokens)


class Dit(nn.Module):
    """The base class of a family, which implements the methods that raise `NotImplementedError`."""

    context_length = 4096
    max_leading = 512
    max_image_tokens = 256 * 256
    tile = 2048
    signal_uses_latents = True
    redraws = False  # a family that sets it, and has a `decode` of its own, also has a `posterior` of its own
    solver = "euler"
    latents_multiple = PATCH  # the latents' sides are multiples of this
    guide = staticmethod(flow.guide)

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.transformer = parts.network("transformer")
        self.vae = parts.network("vae")
        self.scheduler = parts.scheduler()
        self.adaptable = {"transformer": self.transformer}
        self.channels, self.scale = self.latent_space()
        self.geometry = Geometry((self.channels,), self.scale, self.scale * self.latents_multiple)
        self.width = self.modulation_width = self.block_width()
        self.heads = self.block_heads()
        self.ranks = parts.build.ranks
        self.dense_attention: DenseAttention = plain_attention
        self.compiled = False
        self.reads = self.inputs()
        self.depth = len(self.stack())
        for block in self.stack():
            block.quantizable = True  # type: ignore[assignment]
            self.take_attention(block)
        if self.heads % self.ranks.sequence:
            raise unusable(f"sequence_parallel: {self.ranks.sequence} does not divide the model's {self.heads} heads")

    def ready(self, build: BuildConfig) -> Self:
        self.device, self.dtype = build.device, build.dtype
        shape = self.heads, self.heads, self.width // self.heads
        self.dense_attention = choose_dense_attention(build.backends, *shape, build.device, build.dtype)
        self._pack(build)
        return self

    def compile_blocks(self, backends: Backends) -> None:
        compiling.compile_blocks(self, backends)

    def components(self) -> dict[Work, list[nn.Module]]:
        """The networks that have the device together when they are offloaded."""
        return {"denoise": list(self.adaptable.values()), "decode": [self.vae]}

    def offload(self, offloader: Offloader) -> None:
        self.offloader = offloader
        self.visitors = {work: offloader.add(work, own) for work, group in self.components().items() for own in group}
        self.visitors["denoise"].take_turns_in(self, *(name for name in _WITH_TRANSFORMER if hasattr(self, name)))

    def _pack(self, build: BuildConfig) -> None:
        if build.offload != "none":  # the weights are on the CPU, but do not run there
            return
        if torch.backends.cpu.get_cpu_capability() == "AVX2":  # there torch's own product is an eighth faster
            return
        inside = {layer for block in self.stack() for layer in block.modules() if type(layer) is nn.Linear}
        names = [name for name, layer in self.transformer.named_modules() if layer in inside]
        del inside  # so that each weight goes as soon as it is packed
        pack(self.transformer, names, build.backends, reorder=not build.compile)  # the compiler needs plain weights
        if build.compile:
            return
        for module in self.transformer.modules():
            if isinstance(module, GELU) and module.approximate == "tanh" and isinstance(module.proj, Packed):
                module.gelu = module.proj.take_gelu()

    def block_width(self) -> int:
        raise NotImplementedError

    def block_heads(self) -> int:
        return self.transformer.config.num_attention_heads

    def take_attention(self, block: Any) -> None:
        """Replaces the `forward` of the block's attention with one that is made of the functions in `attention`."""
        raise NotImplementedError

    def inputs(self) -> dict[str, TensorSpec]:
        """The named tensors that `embed_text` reads."""
        raise NotImplementedError

    def stack(self) -> Sequence[nn.Module]:
        """The blocks, in order."""
        raise NotImplementedError

    def embed_text(self, tensors: Tensors, grid: Grid) -> tuple[Tensor, Tensor, Any]:
        """A `Text`'s tokens, as [1, leading, width], its RoPE and its extra."""
        raise NotImplementedError

    def embed_image(self, latents: Tensor, rows: Rows) -> Tensor:
        """[rows, channels, h, w] to [rows, image tokens, width]."""
        raise NotImplementedError

    def modulation(self, rows: Rows) -> Tensor:
        """[rows, any]: the step's embedding, which steers every block."""
        raise NotImplementedError

    def leading_seen(self, block: int, rows: Rows) -> list[int]:
        """How many of each row's leading tokens the block takes."""
        return [row.leading for row in rows.conditions]

    def run(self, blocks: Sequence[int], text: Tensor, image: Tensor, modulation: Tensor, rope: Tensor) -> Streams:
        """Returns the text and the image after these blocks. `rope` has the text's tokens and then the image's."""
        raise NotImplementedError

    def modulated(self, image: Tensor, modulation: Tensor) -> Tensor:
        """The image as the first block's attention takes it."""
        raise NotImplementedError

    def latent_space(self) -> tuple[int, int]:
        """The channels, and the pixels along a latent's side."""
        return self.vae.config.latent_channels, 2 ** (len(self.vae.config.block_out_channels) - 1)

    def velocities(self, image: Tensor, rows: Rows) -> Tensor:
        patches = self.transformer.proj_out(self.transformer.norm_out(image, self.modulation(rows)))
        return F.pixel_shuffle(patches.mT.unflatten(2, token_grid(rows.grid)), PATCH)

    def decode(self, latents: Tensor) -> Tensor:
        config = self.vae.config
        return self.vae.decode((latents / config.scaling_factor + config.shift_factor).to(self.dtype)).sample.float()

    def posterior(self, pixels: Tensor) -> Tensor:
        config, found = self.vae.config, self.vae.encode(pixels.to(self.dtype)).latent_dist
        return torch.cat([found.mean.float() - config.shift_factor, found.std.float()], dim=1) * config.scaling_factor

    def schedule(self, steps: int, grid: Grid, shift: float) -> list[float]:
        return flow.schedule(steps, shift) if shift else self.own_schedule(steps, grid)

    def own_schedule(self, steps: int, grid: Grid) -> list[float]:
        """The noise levels. Their shift grows with the image's tokens, along a line through two reference sizes."""
        config = self.scheduler.config
        span = config.max_image_seq_len - config.base_image_seq_len
        along = (self.image_tokens(grid) - config.base_image_seq_len) / span
        mu = config.base_shift + along * (config.max_shift - config.base_shift)
        return self.shifted(np.linspace(1, 1 / steps, steps), mu)

    def shifted(self, sigmas: Any, mu: float) -> list[float]:
        if len(sigmas) == 1:  # a scheduler that stretches its levels to a last one divides by zero
            return [float(sigmas[0]), 0]
        self.scheduler.set_timesteps(sigmas=sigmas, mu=mu)
        return self.scheduler.sigmas.tolist()

    def times(self, sigmas: list[float]) -> list[float]:
        return [sigma * self.scheduler.config.num_train_timesteps for sigma in sigmas]

    def image_tokens(self, grid: Grid) -> int:
        return grid[0] * grid[1] // PATCH**2

    def condition(self, tensors: Tensors, scales: Scales, grid: Grid) -> Text:
        with use_loras_by_row([scales]):
            tokens, rope, extra = self.embed_text(tensors, grid)
        return Text(tokens[0], rope, extra, scales)

    def embed(self, latents: Tensor, rows: Rows) -> Tensor:
        texts = nn.utils.rnn.pad_sequence([row.tokens for row in rows.conditions], batch_first=True)
        with _adapted(rows):
            return torch.cat([texts, self._image(latents, rows)], dim=1)

    def cache_signal(self, latents: Tensor, rows: Rows) -> Tensor:
        with _adapted(rows):
            return self.modulated(self._image(latents, rows), self.modulation(rows))

    def blocks(self, hidden: Tensor, rows: Rows, start: int = 0, stop: int | None = None) -> Tensor:
        return step.run_blocks(self, hidden, rows, range(self.depth)[start:stop])

    def output(self, hidden: Tensor, rows: Rows) -> Tensor:
        with _adapted(rows):
            return self.velocities(hidden, rows).float()

    def _image(self, latents: Tensor, rows: Rows) -> Tensor:
        return self.embed_image(torch.stack([latents[image] for image in rows.images]).to(self.dtype), rows)


def token_grid(grid: Grid) -> tuple[int, int]:
    return grid[0] // PATCH, grid[1] // PATCH


def patches(latents: Tensor) -> Tensor:
    """[rows, channels, h, w] to [rows, image tokens, channels * 4]."""
    return F.pixel_unshuffle(latents, PATCH).flatten(2).mT.contiguous()


def denormalized(latents: Tensor, config: Any) -> Tensor:
    """For an autoencoder that lists each channel's mean and standard deviation."""
    mean, spread = (latents.new_tensor(values)[:, None, None] for values in (config.latents_mean, config.latents_std))
    return latents * spread + mean


def _adapted(rows: Rows) -> Any:
    return use_loras_by_row(row.scales for row in rows.conditions)
