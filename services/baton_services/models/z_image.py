"""Z-Image: Qwen3 reads the prompt for a transformer of one stream.

It rounds the image and the text up to 32 tokens each with learned fillers. A row's leading tokens are the image's
fillers and then the text. The blocks that refine the image alone count as the first of the stack.
"""

from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baton.config.checkpoint import INDEX
from baton_services.models.diffusion import attention
from baton_services.models.diffusion.dit import PATCH, Dit, Streams, token_grid
from baton_services.models.diffusion.encoder import Encoder
from baton_services.models.diffusion.loader import DiffusersLoader
from baton_services.models.interfaces import Grid, Rows, Tensors, TensorSpec
from baton_services.weights.diffusers_lora import LoraFiles
from baton_services.weights.parts import Parts

_MULTIPLE = 32
_SIZE = f"{PATCH}-1"  # names its input and output layers


class _Encoder(Encoder):
    def __init__(self, parts: Parts) -> None:
        causal = parts.checkpoint.json(INDEX)["text_encoder"][1].endswith("ForCausalLM")
        network = parts.encoder("text_encoder", kept="model" if causal else "")
        super().__init__(network, network.config.hidden_size)

    def hidden_states(self, ids: Tensor) -> Tensor:
        return self.network(input_ids=ids, use_cache=False, output_hidden_states=True).hidden_states[-2]


def _attention(layer: Any, x: Tensor, attention_mask: None, freqs_cis: Tensor) -> Tensor:
    return layer.to_out[0](attention.attend(attention.project(layer, x), freqs_cis))


class _Dit(Dit):
    redraws = True
    max_leading = 512 + _MULTIPLE

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.modulation_width = self.transformer.layers[0].adaLN_modulation[0].in_features

    def block_width(self) -> int:
        return self.transformer.config.dim

    def block_heads(self) -> int:
        return self.transformer.config.n_heads

    def take_attention(self, block: Any) -> None:
        block.attention.forward = MethodType(_attention, block.attention)

    def inputs(self) -> dict[str, TensorSpec]:
        return {"hidden_states": TensorSpec((None, self.transformer.config.cap_feat_dim))}

    def stack(self) -> Sequence[nn.Module]:
        return [*self.transformer.noise_refiner, *self.transformer.layers]

    def embed_text(self, tensors: Tensors, grid: Grid) -> tuple[Tensor, Tensor, Any]:
        network = self.transformer
        text = network.cap_embedder(tensors["hidden_states"][None])
        text = torch.cat([text, network.cap_pad_token.expand(1, -text.shape[1] % _MULTIPLE, -1)], dim=1)
        length, fillers = text.shape[1], self._fillers(grid)
        position_ids = torch.cartesian_prod(torch.tensor([length + 1]), *map(torch.arange, token_grid(grid)))
        position_ids = torch.cat([F.pad(torch.arange(1, length + 1)[:, None], (0, 2, fillers, 0)), position_ids])
        rope = network.rope_embedder(position_ids.to(self.device))
        for block in network.context_refiner:
            text = block(text, None, rope[None, fillers : fillers + length])
        return torch.cat([network.x_pad_token.expand(1, fillers, -1), text], dim=1), torch.view_as_real(rope), None

    def embed_image(self, latents: Tensor, rows: Rows) -> Tensor:
        by_channel = F.pixel_unshuffle(latents, PATCH).unflatten(1, (self.channels, -1))
        return self.transformer.all_x_embedder[_SIZE](by_channel.permute(0, 3, 4, 2, 1).flatten(3).flatten(1, 2))

    def modulation(self, rows: Rows) -> Tensor:
        return self.transformer.t_embedder((1000 - rows.step.time) / 1000 * self.transformer.t_scale)

    def leading_seen(self, block: int, rows: Rows) -> list[int]:
        if block < len(self.transformer.noise_refiner):
            return [self._fillers(rows.grid)] * len(rows.conditions)
        return super().leading_seen(block, rows)

    def run(self, blocks: Sequence[int], text: Tensor, image: Tensor, modulation: Tensor, rope: Tensor) -> Streams:
        x, stack = torch.cat([text, image], dim=1), self.stack()
        for index in blocks:
            x = stack[index](x, None, rope, modulation)
        return x[:, : text.shape[1]], x[:, text.shape[1] :]

    def modulated(self, image: Tensor, modulation: Tensor) -> Tensor:
        first: Any = self.stack()[0]
        return first.attention_norm1(image) * (1 + first.adaLN_modulation(modulation)[:, None, : self.width])

    def velocities(self, image: Tensor, rows: Rows) -> Tensor:
        """Negates the output, since this model's time runs from noise to image."""
        out = self.transformer.all_final_layer[_SIZE](image, c=self.modulation(rows))
        by_channel = out.unflatten(2, (-1, self.channels)).permute(0, 3, 2, 1).flatten(1, 2)
        return -F.pixel_shuffle(by_channel.unflatten(2, token_grid(rows.grid)), PATCH)

    def _fillers(self, grid: Grid) -> int:
        return -self.image_tokens(grid) % _MULTIPLE


LOADER = DiffusersLoader(_Encoder, _Dit, LoraFiles("ZImageLoraLoaderMixin", ("transformer", "text_encoder")))
