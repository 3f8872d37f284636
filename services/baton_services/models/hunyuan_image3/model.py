"""HunyuanImage-3 as the two stages see it. It builds only the parts that its stage needs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from baton_services.models.hunyuan_image3 import rope
from baton_services.models.hunyuan_image3.backbone import Backbone
from baton_services.models.hunyuan_image3.config import Config
from baton_services.models.hunyuan_image3.image_layers import FinalLayer, PatchEmbed, TimestepEmbedder
from baton_services.models.hunyuan_image3.step_attention import Condition, attention_for
from baton_services.models.hunyuan_image3.vae import Decoder
from baton_services.models.interfaces import Attend, KvShape, Scoring, StepInputs


class HunyuanImage3(nn.Module):
    def __init__(self, config: Config, *, reads_tokens: bool, writes_tokens: bool, draws: bool) -> None:
        super().__init__()
        self.config = config
        self.kv_shape = KvShape(config.num_hidden_layers, config.num_key_value_heads, config.attention_head_dim)
        self.scorings = [Scoring()] * config.num_hidden_layers
        self.vocab_size = config.vocab_size
        self.context_length = config.max_position_embeddings
        self.depth = config.num_hidden_layers
        self.leading = 1 + config.cfg_distilled + config.use_meanflow  # a step's tokens before the image's
        width = config.hidden_size
        self.model = Backbone(config, reads_tokens, writes_tokens)
        if writes_tokens:
            self.lm_head = nn.Linear(width, config.vocab_size, bias=False)
        if draws:
            sizes = (config.vae.latent_channels, config.patch_embed_hidden_dim, width, config.patch_embed_norm_groups)
            self.timestep_emb = TimestepEmbedder(width)
            self.time_embed, self.patch_embed = TimestepEmbedder(width), PatchEmbed(*sizes)
            self.time_embed_2, self.final_layer = TimestepEmbedder(width), FinalLayer(*sizes)
            if config.cfg_distilled:
                self.guidance_emb = TimestepEmbedder(width)
            if config.use_meanflow:
                self.timestep_r_emb = TimestepEmbedder(width)
            self.vae = nn.ModuleDict({"decoder": Decoder(config.vae)})

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def rotation(self, positions: Tensor) -> Tensor:
        return rope.rotation(positions, self.config.attention_head_dim, self.config.rope_theta)

    def read(self, ids: Tensor, positions: Tensor, attend: Attend, wanted: Tensor) -> Tensor:
        hidden = self.model(self.model.wte(ids), self.rotation(rope.text_positions(positions)), attend)
        return self.logits(hidden[wanted]) if len(wanted) else torch.empty(0, self.vocab_size)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(self.model.ln_f(hidden)).float()

    def latent_shape(self, width: int, height: int) -> tuple[int, int, int]:
        vae = self.config.vae
        return vae.latent_channels, height // vae.ffactor_spatial, width // vae.ffactor_spatial

    def hidden_shape(self, grid: tuple[int, int]) -> tuple[int, int]:
        return self.leading + grid[0] * grid[1], self.config.hidden_size

    def condition(self, prefix: Tensor, grid: tuple[int, int]) -> Condition:
        positions = rope.image_positions(prefix.shape[3], self.leading, grid).to(prefix.device)
        return Condition(prefix, self.rotation(positions))

    def timestep_embedding(self, sigma: Tensor) -> Tensor:
        return self.time_embed(1000 * sigma)

    def embed(self, latents: Tensor, step: StepInputs) -> Tensor:
        t = 1000 * step.sigma
        leading = [self.timestep_emb(t)]
        if self.config.cfg_distilled:
            leading.append(self.guidance_emb((1000 * step.guidance).bfloat16().float()))  # rounded as in training
        if self.config.use_meanflow:
            leading.append(self.timestep_r_emb(1000 * step.next_sigma))
        return torch.cat([torch.stack(leading, dim=1), self.patch_embed(latents, self.time_embed(t))], dim=1)

    def blocks(
        self, hidden: Tensor, conditions: Sequence[Condition], start: int = 0, stop: int | None = None
    ) -> Tensor:
        turn = torch.cat([condition.turn for condition in conditions])
        attend = attention_for(conditions, self.leading, range(self.depth)[start:stop])
        return self.model(hidden.flatten(0, 1), turn, attend, start, stop).view_as(hidden)

    def output(self, hidden: Tensor, step: StepInputs, grid: tuple[int, int]) -> Tensor:
        return self.final_layer(hidden[:, self.leading :], self.time_embed_2(1000 * step.sigma), grid).float()

    def decode(self, latents: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.float16, enabled=latents.is_cuda):
            return self.vae["decoder"](latents).float()
