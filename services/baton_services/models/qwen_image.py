"""Qwen-Image: Qwen2.5-VL's language model reads the prompt for a transformer of two streams."""

from collections.abc import Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import Tensor, nn

from baton_services.models import flow
from baton_services.models.diffusion import attention
from baton_services.models.diffusion.dit import PATCH, Dit, Streams, denormalized, patches, token_grid
from baton_services.models.diffusion.encoder import Encoder
from baton_services.models.diffusion.loader import DiffusersLoader
from baton_services.models.interfaces import Grid, Rows, Tensors, TensorSpec
from baton_services.weights.diffusers_lora import LoraFiles
from baton_services.weights.parts import Parts
from baton_services.weights.pretrained import Unservable

_OTHER_MODELS = ("guidance_embeds", "zero_cond_t", "use_additional_t_cond", "use_layer3d_rope")


def _encoder(parts: Parts) -> Encoder:
    network = parts.encoder("text_encoder", kept="model.language_model")
    return Encoder(network, network.config.hidden_size)


def _on_one_frame(layer: Any, x: Tensor, earlier: None = None) -> Tensor:
    """A video autoencoder's causal convolution. The frames before a picture are zeros, so one time slice counts."""
    padding = tuple(side // 2 for side in layer.kernel_size[1:])
    return F.conv2d(x.squeeze(2), layer.weight[:, :, -1], layer.bias, padding=padding)[:, :, None]


def _attention(
    layer: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, image_rotary_emb: Tensor, **_: Any
) -> Any:
    return attention.attend_two_streams(layer, encoder_hidden_states, hidden_states, image_rotary_emb)


class _Dit(Dit):
    redraws = True

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        if key := next((key for key in _OTHER_MODELS if self.transformer.config[key]), None):
            raise Unservable(f"its transformer sets {key}")
        for layer in self.vae.modules():
            if isinstance(layer, nn.Conv3d):
                layer.forward = partial(_on_one_frame, layer)  # type: ignore[method-assign]

    def block_width(self) -> int:
        return self.transformer.inner_dim

    def take_attention(self, block: Any) -> None:
        block.attn.forward = MethodType(_attention, block.attn)

    def inputs(self) -> dict[str, TensorSpec]:
        return {"hidden_states": TensorSpec((None, self.transformer.config.joint_attention_dim))}

    def stack(self) -> Sequence[nn.Module]:
        return self.transformer.transformer_blocks

    def latent_space(self) -> tuple[int, int]:
        return self.vae.config.z_dim, 2 ** len(self.vae.config.temperal_downsample)

    def embed_text(self, tensors: Tensors, grid: Grid) -> tuple[Tensor, Tensor, Any]:
        text = self.transformer.txt_in(self.transformer.txt_norm(tensors["hidden_states"][None]))
        image_rope, text_rope = self.transformer.pos_embed([(1, *token_grid(grid))], self.device, text.shape[1])
        return text, torch.view_as_real(torch.cat([text_rope, image_rope])), None

    def embed_image(self, latents: Tensor, rows: Rows) -> Tensor:
        return self.transformer.img_in(patches(latents))

    def modulation(self, rows: Rows) -> Tensor:
        time = rows.step.time.to(self.dtype) / 1000  # rounded as in the pipeline
        return self.transformer.time_text_embed(time, time)

    def run(self, blocks: Sequence[int], text: Tensor, image: Tensor, modulation: Tensor, rope: Tensor) -> Streams:
        for index in blocks:
            text, image = self.stack()[index](image, text, None, modulation, rope)
        return text, image

    def modulated(self, image: Tensor, modulation: Tensor) -> Tensor:
        first: Any = self.stack()[0]
        shift, scale, *_ = first.img_mod(modulation)[:, None].chunk(6, dim=-1)
        return first.img_norm1(image) * (1 + scale) + shift

    @staticmethod
    def guide(velocities: Tensor | Sequence[Tensor], guidance: float) -> Tensor:
        """Classifier-free guidance, with each token rescaled to the conditional row's norm."""
        if len(velocities) == 1:
            return velocities[0]
        own, mixed = F.pixel_unshuffle(torch.stack([velocities[0], flow.guide(velocities, guidance)]), PATCH)
        return F.pixel_shuffle(mixed * (own.norm(dim=0) / mixed.norm(dim=0)), PATCH)

    def decode(self, latents: Tensor) -> Tensor:
        frames = denormalized(latents, self.vae.config).to(self.dtype)[:, :, None]
        return self.vae.decode(frames).sample[:, :, 0].float()

    def posterior(self, pixels: Tensor) -> Tensor:
        """It bypasses `vae.encode`, which would clear the frame cache that a decode on another thread is using."""
        vae = self.vae
        moments = vae.quant_conv(vae.encoder(pixels.to(self.dtype)[:, :, None]))[:, :, 0].float()
        found = DiagonalGaussianDistribution(moments)
        mean, spread = (moments.new_tensor(vae.config[key])[:, None, None] for key in ("latents_mean", "latents_std"))
        return torch.cat([(found.mean - mean) / spread, found.std / spread], dim=1)


LOADER = DiffusersLoader(_encoder, _Dit, LoraFiles(networks=("transformer", "text_encoder")))
