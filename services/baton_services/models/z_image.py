"""Z-Image: Qwen3 reads the prompt for a transformer of one stream.

It rounds the image and the text up to 32 tokens each with learned fillers. A row's leading tokens are the image's
fillers and then the text. The blocks that refine the image alone count as the first of the stack.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baton.config.checkpoint import INDEX
from baton_services.models.diffusion.dit import PATCH, Dit, token_grid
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


class _Dit(Dit):
    max_leading = 512 + _MULTIPLE

    def block_width(self) -> int:
        return self.transformer.config.dim

    def inputs(self) -> dict[str, TensorSpec]:
        return {"hidden_states": TensorSpec((None, self.transformer.config.cap_feat_dim))}

    def stack(self) -> Sequence[nn.Module]:
        return [*self.transformer.noise_refiner, *self.transformer.layers]

    def embed_text(self, tensors: Tensors, grid: Grid) -> tuple[Tensor, Any]:
        """The extra is the RoPE of the leading tokens, and that of the image's."""
        network = self.transformer
        text = network.cap_embedder(tensors["hidden_states"][None])
        text = torch.cat([text, network.cap_pad_token.expand(1, -text.shape[1] % _MULTIPLE, -1)], dim=1)
        length, fillers = text.shape[1], self._fillers(grid)
        position_ids = torch.cartesian_prod(torch.tensor([length + 1]), *map(torch.arange, token_grid(grid)))
        position_ids = torch.cat([F.pad(torch.arange(1, length + 1)[:, None], (0, 2, fillers, 0)), position_ids])
        ropes = network.rope_embedder(position_ids.to(self.device)).split([fillers + length, self.image_tokens(grid)])
        for block in network.context_refiner:
            text = block(text, None, ropes[0][None, fillers:])
        return torch.cat([network.x_pad_token.expand(1, fillers, -1), text], dim=1), ropes

    def embed_image(self, latents: Tensor, rows: Rows) -> Tensor:
        by_channel = F.pixel_unshuffle(latents, PATCH).unflatten(1, (self.channels, -1))
        return self.transformer.all_x_embedder[_SIZE](by_channel.permute(0, 3, 4, 2, 1).flatten(3).flatten(1, 2))

    def modulation(self, rows: Rows) -> Tensor:
        return self.transformer.t_embedder((1000 - rows.step.time) / 1000 * self.transformer.t_scale)

    def run(self, blocks: range, text: Tensor, image: Tensor, mask: Tensor | None, rows: Rows) -> tuple[Tensor, Tensor]:
        modulation, stack, refiners = self.modulation(rows), self.stack(), len(self.transformer.noise_refiner)
        text_rope = nn.utils.rnn.pad_sequence([row.extra[0] for row in rows.conditions], batch_first=True)
        image_rope = torch.stack([row.extra[1] for row in rows.conditions])
        whole_mask = None if mask is None else F.pad(mask, (0, image.shape[1]), value=True)
        for own, leading, own_mask in (
            (range(blocks.start, min(blocks.stop, refiners)), self._fillers(rows.grid), None),
            (range(max(blocks.start, refiners), blocks.stop), text.shape[1], whole_mask),
        ):
            x, rope = torch.cat([text[:, :leading], image], 1), torch.cat([text_rope[:, :leading], image_rope], 1)
            for index in own:
                x = stack[index](x, own_mask, rope, modulation)
            text, image = torch.cat([x[:, :leading], text[:, leading:]], dim=1), x[:, leading:]
        return text, image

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


LOADER = DiffusersLoader(_Encoder, _Dit, LoraFiles("ZImageLoraLoaderMixin"))
