"""GLM-Image: a language model writes a coarse grid of image tokens, and a transformer draws from those.

The DiT stage has the small encoder for the words that the picture is to show.
"""

from collections.abc import Sequence
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from baton_services.models.causal_lm.model import CausalLm
from baton_services.models.causal_lm.probe import adapt
from baton_services.models.diffusion import attention
from baton_services.models.diffusion.dit import Dit, Streams, denormalized, token_grid
from baton_services.models.diffusion.loader import DiffusersLoader
from baton_services.models.interfaces import Grid, KvShape, Rows, Tensors, TensorSpec
from baton_services.weights.build import BuildConfig
from baton_services.weights.diffusers_lora import LoraFiles
from baton_services.weights.parts import Parts


class _Prior:
    def __init__(self, parts: Parts) -> None:
        for_images = ("model.visual", "model.vqmodel")
        self._network = parts.encoder("vision_language_encoder", without=for_images, attn_implementation="eager")
        text = self._network.config.text_config
        head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        self.kv_shape = KvShape(text.num_hidden_layers, text.num_key_value_heads, head_dim)
        self.context_length: int = text.max_position_embeddings
        self.adaptable: dict[str, nn.Module] = {}

    def ready(self, build: BuildConfig) -> CausalLm:
        model: Any = adapt(self._network, build.backends)
        model.takes_embeddings, model.adaptable = False, self.adaptable
        return model


def _attention(
    layer: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, image_rotary_emb: Tensor, **_: Any
) -> Any:
    qkv = attention.project(layer, torch.cat([encoder_hidden_states, hidden_states], dim=1))
    output = layer.to_out[0](attention.attend(qkv, image_rotary_emb, by_halves=True))
    return output[:, encoder_hidden_states.shape[1] :], output[:, : encoder_hidden_states.shape[1]]


class _Dit(Dit):
    context_length = 32_768  # the prior of the largest picture, with its preview
    max_leading = 2048
    latents_multiple = 4  # one of the prior's tokens stands for 2 x 2 of the transformer's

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
        h, w = token_grid(grid)
        texts = tensors["glyph_ids"].split(tensors["glyph_lengths"].tolist())
        words = [self.glyph_encoder(ids[None].to(self.device)).last_hidden_state for ids in texts]
        if "token_ids" in tensors:
            after_preview = tensors["token_ids"][-(h * w // 4) :]
            coarse = after_preview.to(self.device).view(h // 2, w // 2)
            prior = network.prior_token_embedding(coarse.repeat_interleave(2, 0).repeat_interleave(2, 1).view(1, -1))
        else:  # the unconditional row has no prior
            table = network.prior_token_embedding.weight
            prior = table.new_zeros(1, h * w, table.shape[1])
        text = network.glyph_projector(torch.cat(words, dim=1).to(self.dtype))
        image_rope = torch.stack(network.rope(torch.empty(1, 1, *grid)), dim=-1).chunk(2, dim=1)[
            0
        ]  # both halves are equal
        text_rope = torch.tensor([1.0, 0.0]).expand(text.shape[1], *image_rope.shape[1:])  # the text is not turned
        return text, torch.cat([text_rope, image_rope]).to(self.device), network.prior_projector(prior)

    def embed_image(self, latents: Tensor, rows: Rows) -> Tensor:
        return self.transformer.image_projector(latents) + torch.cat([row.extra for row in rows.conditions])

    def modulation(self, rows: Rows) -> Tensor:
        time = rows.step.time - 1
        size = torch.stack([torch.full_like(time, side * self.scale) for side in rows.grid], dim=1).to(self.dtype)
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


LOADER = DiffusersLoader(_Prior, _Dit, LoraFiles(networks=("transformer", "text_encoder")))
