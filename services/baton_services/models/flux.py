"""FLUX.1: T5 reads the prompt, and CLIP sums it up in one vector."""

from collections.abc import Sequence
from types import MethodType
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baton_services.backends.norms import RmsNorm, choose_norms
from baton_services.backends.packing import Packed
from baton_services.models.diffusion import attention
from baton_services.models.diffusion.dit import Dit, Streams, patches, token_grid
from baton_services.models.diffusion.encoder import Encoder
from baton_services.models.diffusion.loader import DiffusersLoader
from baton_services.models.interfaces import Grid, Rows, Tensors, TensorSpec
from baton_services.weights.build import BuildConfig
from baton_services.weights.diffusers_lora import LoraFiles
from baton_services.weights.parts import Parts


class _Encoder(Encoder):
    def __init__(self, parts: Parts) -> None:
        t5 = parts.encoder("text_encoder_2")
        super().__init__(t5, t5.config.d_model)
        self.clip = parts.encoder("text_encoder")
        self.reads = {"clip_ids": TensorSpec((None,), upper_bound=self.clip.config.vocab_size)}
        self.writes["pooled"] = TensorSpec((self.clip.config.hidden_size,))
        self.adaptable = {"text_encoder": self.clip, "text_encoder_2": t5}

    def hidden_states(self, ids: Tensor) -> Tensor:
        return self.network(input_ids=ids).last_hidden_state

    def encode(self, texts: Sequence[Sequence[int]], inputs: Sequence[Tensors]) -> list[dict[str, Tensor]]:
        clip_ids = torch.stack([own["clip_ids"] for own in inputs]).to(self.device)
        pairs = zip(super().encode(texts, inputs), self.clip(clip_ids).pooler_output, strict=True)
        return [outputs | {"pooled": pooled} for outputs, pooled in pairs]


def _attention(layer: Any, hidden_states: Tensor, image_rotary_emb: Tensor, encoder_hidden_states: Any = None) -> Any:
    if encoder_hidden_states is None:  # a block of one stream, which has the output's weights itself
        return attention.attend(attention.project(layer, hidden_states), image_rotary_emb)
    return attention.attend_two_streams(layer, encoder_hidden_states, hidden_states, image_rotary_emb)


class _Dit(Dit):
    redraws = True

    def ready(self, build: BuildConfig) -> Self:
        super().ready(build)
        if build.device.type == "cpu" and build.dtype == torch.float32 and not build.compile:
            for norm in self.transformer.modules():
                if type(norm) is nn.RMSNorm:
                    norm.__class__ = RmsNorm
            choose_norms(self.transformer, build.backends)
        for block in self.transformer.single_transformer_blocks:
            if isinstance(block.proj_mlp, Packed) and not build.compile:
                block.act_mlp.forward = block.proj_mlp.take_gelu()
        return self

    def block_width(self) -> int:
        return self.transformer.inner_dim

    def take_attention(self, block: Any) -> None:
        block.attn.forward = MethodType(_attention, block.attn)

    def inputs(self) -> dict[str, TensorSpec]:
        config = self.transformer.config
        return {
            "hidden_states": TensorSpec((None, config.joint_attention_dim)),
            "pooled": TensorSpec((config.pooled_projection_dim,)),
            "guidance": TensorSpec(()),  # what a distilled model is told
        }

    def stack(self) -> Sequence[nn.Module]:
        return [*self.transformer.transformer_blocks, *self.transformer.single_transformer_blocks]

    def embed_text(self, tensors: Tensors, grid: Grid) -> tuple[Tensor, Tensor, Any]:
        text = self.transformer.context_embedder(tensors["hidden_states"][None])
        # The text's position ids are all 0, which the padding below supplies.
        position_ids = torch.cartesian_prod(*(torch.arange(side) for side in (1, *token_grid(grid))))
        cos_sin = self.transformer.pos_embed(F.pad(position_ids, (0, 0, text.shape[1], 0)).to(self.device))
        rope = torch.stack(cos_sin, dim=-1)[:, ::2].contiguous()  # it lists each angle twice
        return text, rope, (tensors["pooled"], 1000 * tensors["guidance"])

    def embed_image(self, latents: Tensor, rows: Rows) -> Tensor:
        return self.transformer.x_embedder(patches(latents))

    def modulation(self, rows: Rows) -> Tensor:
        pooled, guidance = (torch.stack([row.extra[part] for row in rows.conditions]) for part in (0, 1))
        time = rows.step.time.to(self.dtype) / 1000 * 1000  # rounded as in the pipeline
        if self.transformer.config.guidance_embeds:
            return self.transformer.time_text_embed(time, guidance, pooled)
        return self.transformer.time_text_embed(time, pooled)

    def run(self, blocks: Sequence[int], text: Tensor, image: Tensor, modulation: Tensor, rope: Tensor) -> Streams:
        stack = self.stack()
        for index in blocks:
            text, image = stack[index](image, text, modulation, rope)
        return text, image

    def modulated(self, image: Tensor, modulation: Tensor) -> Tensor:
        return self.transformer.transformer_blocks[0].norm1(image, emb=modulation)[0]


_NETWORKS = ("transformer", "text_encoder", "text_encoder_2")
LOADER = DiffusersLoader(_Encoder, _Dit, LoraFiles("FluxLoraLoaderMixin", _NETWORKS, ("text_encoder.text_projection",)))
