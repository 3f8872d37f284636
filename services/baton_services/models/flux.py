"""FLUX.1: T5 reads the prompt, and CLIP sums it up in one vector."""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baton_services.backends.packing import Packed
from baton_services.models.diffusion.dit import Dit, hidden_states, patches, token_grid
from baton_services.models.diffusion.encoder import Encoder
from baton_services.models.diffusion.family import Family
from baton_services.models.interfaces import Rows, Source
from baton_services.weights.build import BuildConfig
from baton_services.weights.diffusers_lora import LoraFiles
from baton_services.weights.parts import Parts


def _state_width(config: dict[str, Any]) -> int:
    """CLIP's vector travels as one more token."""
    return max(config["joint_attention_dim"], config["pooled_projection_dim"])


class _Encoder(Encoder):
    def __init__(self, parts: Parts) -> None:
        super().__init__(
            parts.encoder("text_encoder_2"), _state_width(parts.checkpoint.json("transformer/config.json"))
        )
        self.clip = parts.encoder("text_encoder")
        self.pooled_vocab_size = self.clip.config.vocab_size
        self.adaptable = {"text_encoder": self.clip}

    def hidden_states(self, ids: Tensor) -> Tensor:
        return self.network(input_ids=ids).last_hidden_state

    def encode(self, texts: Sequence[Sequence[int]], pooled: Sequence[Sequence[int]]) -> list[Tensor]:
        vectors = self.clip(torch.tensor(pooled, device=self.device)).pooler_output[:, None]
        pairs = zip(super().encode(texts, pooled), vectors, strict=True)
        return [torch.cat([F.pad(part, (0, self.width - part.shape[1])) for part in pair]) for pair in pairs]


class _Dit(Dit):
    masks = False  # every text has 512 tokens

    def ready(self, build: BuildConfig) -> Self:
        super().ready(build)
        for block in self.transformer.single_transformer_blocks:
            if isinstance(block.proj_mlp, Packed):
                block.act_mlp.forward = block.proj_mlp.take_gelu()
        return self

    def widths(self) -> tuple[int, int]:
        return self.transformer.inner_dim, _state_width(self.transformer.config)

    def stack(self) -> Sequence[nn.Module]:
        return [*self.transformer.transformer_blocks, *self.transformer.single_transformer_blocks]

    def read(self, source: Source, grid: tuple[int, int]) -> tuple[Tensor, Any]:
        states, config = hidden_states(source), self.transformer.config
        text = self.transformer.context_embedder(states[:, :-1, : config.joint_attention_dim].contiguous())
        places = torch.cartesian_prod(*(torch.arange(side) for side in (1, *token_grid(grid))))  # the text's are all 0
        rope = self.transformer.pos_embed(F.pad(places, (0, 0, text.shape[1], 0)).to(self.device))
        guidance = 1000 * states.new_tensor(source.embedded_guidance)
        return text, (states[0, -1, : config.pooled_projection_dim].clone(), guidance, rope)

    def embed_image(self, latents: Tensor, rows: Rows) -> Tensor:
        return self.transformer.x_embedder(patches(latents))

    def modulation(self, rows: Rows) -> Tensor:
        pooled, guidance = (torch.stack([row.extra[part] for row in rows.conditions]) for part in (0, 1))
        time = rows.step.time.to(self.dtype) / 1000 * 1000  # rounded as in the pipeline
        return self.transformer.time_text_embed(time, *[guidance] * self.transformer.config.guidance_embeds, pooled)

    def run(self, blocks: range, text: Tensor, image: Tensor, mask: Tensor | None, rows: Rows) -> tuple[Tensor, Tensor]:
        modulation, stack = self.modulation(rows), self.stack()
        for index in blocks:
            text, image = stack[index](image, text, modulation, rows.conditions[0].extra[2])
        return text, image

    def modulated(self, image: Tensor, modulation: Tensor) -> Tensor:
        return self.transformer.transformer_blocks[0].norm1(image, emb=modulation)[0]


FAMILY = Family(_Encoder, _Dit, LoraFiles("FluxLoraLoaderMixin", ("transformer", "text_encoder"), alphas_apart=True))
