"""A `DitModel` around one of diffusers' transformers, whose blocks take a text and an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from diffusers.models.activations import GELU
from torch import Tensor, nn

from baton.config.geometry import Geometry
from baton_services.backends.lora import Scales, use_loras_by_row
from baton_services.backends.packing import Packed, pack
from baton_services.backends.threads import run_rows_in_parallel
from baton_services.models import flow
from baton_services.models.interfaces import Grid, Rows, Tensors, TensorSpec
from baton_services.weights.build import BuildConfig
from baton_services.weights.parts import Parts

PATCH = 2  # latents, along each side of an image's token


@dataclass(frozen=True)
class Text:
    """A row's condition."""

    tokens: Tensor  # [leading, width], as the first block takes them
    extra: Any  # the family's own
    scales: Scales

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
    solver = "euler"
    latents_multiple = PATCH  # the latents' sides are multiples of this
    masks = True  # `run` can hide the padding after a text
    guide = staticmethod(flow.guide)

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.transformer = parts.network("transformer")
        self.vae = parts.network("vae")
        self.scheduler = parts.scheduler()
        self.adaptable = {"transformer": self.transformer}
        self.channels, self.scale = self.latent_space()
        self.geometry = Geometry((self.channels,), self.scale, self.scale * self.latents_multiple)
        self.width = self.block_width()
        self.reads = self.inputs()
        self.depth = len(self.stack())
        for block in self.stack():
            block.quantizable = True  # type: ignore[assignment]

    def ready(self, build: BuildConfig) -> Self:
        self.device, self.dtype = build.device, build.dtype
        inside = {layer for block in self.stack() for layer in block.modules() if type(layer) is nn.Linear}
        names = [name for name, layer in self.transformer.named_modules() if layer in inside]
        del inside  # so that each weight goes as soon as it is packed
        pack(self.transformer, names)
        for module in self.transformer.modules():
            if isinstance(module, GELU) and module.approximate == "tanh" and isinstance(module.proj, Packed):
                module.gelu = module.proj.take_gelu()
        return self

    def block_width(self) -> int:
        raise NotImplementedError

    def inputs(self) -> dict[str, TensorSpec]:
        """The named tensors that `embed_text` reads."""
        raise NotImplementedError

    def stack(self) -> Sequence[nn.Module]:
        """The blocks, in order."""
        raise NotImplementedError

    def embed_text(self, tensors: Tensors, grid: Grid) -> tuple[Tensor, Any]:
        """A `Text`'s tokens, as [1, leading, width], and its extra."""
        raise NotImplementedError

    def embed_image(self, latents: Tensor, rows: Rows) -> Tensor:
        """[rows, channels, h, w] to [rows, image tokens, width]."""
        raise NotImplementedError

    def modulation(self, rows: Rows) -> Tensor:
        """[rows, any]: the step's embedding, which steers every block."""
        raise NotImplementedError

    def run(self, blocks: range, text: Tensor, image: Tensor, mask: Tensor | None, rows: Rows) -> tuple[Tensor, Tensor]:
        """Returns the text and the image after these blocks. mask: [rows, text tokens], False for padding."""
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

    def schedule(self, steps: int, grid: Grid, shift: float) -> list[float]:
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
            tokens, extra = self.embed_text(tensors, grid)
        return Text(tokens[0], extra, scales)

    def embed(self, latents: Tensor, rows: Rows) -> Tensor:
        texts = nn.utils.rnn.pad_sequence([row.tokens for row in rows.conditions], batch_first=True)
        with _adapted(rows):
            return torch.cat([texts, self._image(latents, rows)], dim=1)

    def cache_signal(self, latents: Tensor, rows: Rows) -> Tensor:
        with _adapted(rows):
            return self.modulated(self._image(latents, rows), self.modulation(rows))

    def blocks(self, hidden: Tensor, rows: Rows, start: int = 0, stop: int | None = None) -> Tensor:
        lengths = [row.leading for row in rows.conditions]
        tokens = self.image_tokens(rows.grid)
        out = hidden.clone()

        def run(group: list[int]) -> None:
            own = [lengths[row] for row in group]
            mask = torch.arange(max(own)) < torch.tensor(own)[:, None] if min(own) < max(own) else None
            text = torch.stack([hidden[row, : max(own)] for row in group])
            image = torch.stack([hidden[row, -tokens:] for row in group])
            chosen = rows.select(group)
            with _adapted(chosen):
                text, image = self.run(range(self.depth)[start:stop], text, image, mask, chosen)
            for place, row in enumerate(group):
                out[row, : own[place]] = text[place, : own[place]]
                out[row, -tokens:] = image[place]

        def run_share(share: list[int]) -> None:
            """On a GPU only texts of one length run together, since a mask rules flash attention out."""
            if self.masks and hidden.is_cpu:
                run(share)
                return
            for _, group in groupby(share, lengths.__getitem__):
                run(list(group))

        run_rows_in_parallel(run_share, sorted(range(len(lengths)), key=lengths.__getitem__), hidden.device)
        return out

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
