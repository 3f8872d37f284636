"""GLM-Image's DiT stage, with the small encoder for the words that the picture is to show."""

from collections.abc import Sequence
from dataclasses import replace
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from baton.errors import invalid
from baton_services.backends.lora import Scales, use_loras_by_row
from baton_services.models.diffusion import attention
from baton_services.models.diffusion.dit import Dit, Streams, Text, denormalized, token_grid
from baton_services.models.diffusion.reference_kv import reference_kv
from baton_services.models.interfaces import Grid, Rows, Tensors, TensorSpec
from baton_services.weights.parts import Parts

_TOKENS_PER_ID = 4  # one of the prior's tokens stands for 2 x 2 of the transformer's


def _attention(
    layer: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, image_rotary_emb: Tensor, **_: Any
) -> Any:
    qkv = attention.project(layer, torch.cat([encoder_hidden_states, hidden_states], dim=1))
    output = layer.to_out[0](attention.attend(qkv, image_rotary_emb, by_halves=True))
    return output[:, encoder_hidden_states.shape[1] :], output[:, : encoder_hidden_states.shape[1]]


class GlmDit(Dit):
    context_length = 32_768  # the prior of the largest picture, with its preview or with the input pictures' tokens
    max_leading = 2048
    latents_multiple = 4  # the latents along the side of one of the prior's tokens

    def __init__(self, parts: Parts) -> None:
        self._glyph_vocabulary: int = parts.checkpoint.json("text_encoder/config.json")["vocab_size"]
        super().__init__(parts)
        self.glyph_encoder = self.adaptable["text_encoder"] = parts.encoder("text_encoder")
        self.modulation_width = self.transformer.config.time_embed_dim

    def block_width(self) -> int:
        return self.transformer.proj_out.in_features

    def take_attention(self, block: Any) -> None:
        block.attn1.forward = MethodType(_attention, block.attn1)

    def inputs(self) -> dict[str, TensorSpec]:
        return {
            "token_ids": TensorSpec((None,), upper_bound=self.transformer.config.prior_vq_quantizer_codebook_size),
            "glyph_ids": TensorSpec((None,), upper_bound=self._glyph_vocabulary),  # of all the texts in quotes
            "glyph_lengths": TensorSpec((None,), upper_bound=self.max_leading + 1),  # of each text
        }

    def stack(self) -> Sequence[nn.Module]:
        return self.transformer.transformer_blocks

    def embed_text(self, tensors: Tensors, grid: Grid) -> tuple[Tensor, Tensor, Any]:
        """The extra is what the prior adds to the image's tokens."""
        network = self.transformer
        texts = tensors["glyph_ids"].split(tensors["glyph_lengths"].tolist())
        words = [self.glyph_encoder(ids[None].to(self.device)).last_hidden_state for ids in texts]
        if "token_ids" in tensors:  # the last of them, after the preview's or the input pictures'
            prior = self._embed_prior(tensors["token_ids"][-self._prior_length(grid) :], grid)
        else:  # the unconditional row has no prior
            table = network.prior_token_embedding.weight
            prior = network.prior_projector(table.new_zeros(1, self.image_tokens(grid), table.shape[1]))
        text = network.glyph_projector(torch.cat(words, dim=1).to(self.dtype))
        image_rope = self._image_rope(grid)
        text_rope = torch.tensor([1.0, 0.0]).expand(text.shape[1], *image_rope.shape[1:])  # the text is not turned
        return text, torch.cat([text_rope, image_rope]).to(self.device), prior

    def _prior_length(self, grid: Grid) -> int:
        return self.image_tokens(grid) // _TOKENS_PER_ID

    def _embed_prior(self, ids: Tensor, grid: Grid) -> Tensor:
        """[1, image tokens, width]."""
        h, w = token_grid(grid)
        doubled = ids.to(self.device).view(h // 2, w // 2).repeat_interleave(2, 0).repeat_interleave(2, 1)
        return self.transformer.prior_projector(self.transformer.prior_token_embedding(doubled.view(1, -1)))

    def _image_rope(self, grid: Grid) -> Tensor:
        rope = torch.stack(self.transformer.rope(torch.empty(1, 1, *grid)), dim=-1)
        return rope.chunk(2, dim=1)[0]  # both halves are equal

    def encode_reference(self, pixels: Tensor) -> Tensor:
        config = self.vae.config
        latents = self.vae.encode(pixels[None].to(self.dtype)).latent_dist.mode()[0]
        mean, spread = (latents.new_tensor(own)[:, None, None] for own in (config.latents_mean, config.latents_std))
        return (latents - mean) / spread

    def reference_bytes(self, grid: Grid) -> int:
        return self.depth * 2 * self.image_tokens(grid) * self.width // self.ranks.sequence * self.dtype.itemsize

    def with_references(self, condition: Text, tensors: Tensors, grid: Grid, latents: Sequence[Tensor]) -> Text:
        ids = tensors.get("token_ids", torch.empty(0))
        lengths = [self._prior_length(own.shape[1:]) for own in latents] + [self._prior_length(grid)]
        if len(ids) != sum(lengths):
            raise invalid("tensors", f"token_ids must have {sum(lengths)} tokens for these pictures, got {len(ids)}")
        pictures = zip(latents, ids.split(lengths)[:-1], strict=True)
        return replace(condition, references=[self._reference(*own, condition.scales) for own in pictures])

    def _reference(self, latents: Tensor, ids: Tensor, scales: Scales) -> Tensor:
        """An input picture goes through the blocks as a finished image: with its own tokens as its prior, at time 0."""
        grid = tuple(latents.shape[1:])
        with use_loras_by_row([scales]):
            image = self.transformer.image_projector(latents[None]) + self._embed_prior(ids, grid)
            modulation = self._modulation_at(torch.zeros(1, device=self.device), grid)
        rope = self._image_rope(grid)[None].to(self.device)
        return self.ranks.call_and_keep(reference_kv, self, image, modulation, rope, scales)

    def embed_image(self, latents: Tensor, rows: Rows) -> Tensor:
        return self.transformer.image_projector(latents) + torch.cat([row.extra for row in rows.conditions])

    def modulation(self, rows: Rows) -> Tensor:
        return self._modulation_at(rows.step.time - 1, rows.grid)

    def _modulation_at(self, time: Tensor, grid: Grid) -> Tensor:
        size = torch.stack([torch.full_like(time, side * self.scale) for side in grid], dim=1).to(self.dtype)
        return self.transformer.time_condition_embed(time, size, torch.zeros_like(size), self.dtype)

    def run(self, blocks: Sequence[int], text: Tensor, image: Tensor, modulation: Tensor, rope: Tensor) -> Streams:
        for index in blocks:
            image, text = self.stack()[index](image, text, modulation, rope)
        return text, image

    def modulated(self, image: Tensor, modulation: Tensor) -> Tensor:
        return self.transformer.transformer_blocks[0].norm1(image, image[:, :1], modulation)[0]

    def own_schedule(self, steps: int, grid: Grid) -> list[float]:
        config = self.scheduler.config
        mu = config.base_shift + config.max_shift * (self.image_tokens(grid) / config.base_image_seq_len) ** 0.5
        return self.shifted(self._even_times(steps) / config.num_train_timesteps, mu)

    def times(self, sigmas: list[float]) -> list[float]:
        """The timesteps stay evenly spaced, however the noise levels are shifted."""
        return self._even_times(len(sigmas) - 1).tolist()

    def _even_times(self, steps: int) -> Any:
        return np.floor(np.linspace(self.scheduler.config.num_train_timesteps, 1, steps + 1)[:-1]).astype(np.float32)

    def decode(self, latents: Tensor) -> Tensor:
        return self.vae.decode(denormalized(latents, self.vae.config).to(self.dtype)).sample.float()
