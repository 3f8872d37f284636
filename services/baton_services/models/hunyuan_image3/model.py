"""HunyuanImage-3 as the two stages see it. It builds only the parts that its stage needs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from baton.config.geometry import Geometry
from baton.errors import unusable
from baton_services.backends.checked import Backends
from baton_services.backends.dense_attention import DenseAttention, choose_dense_attention, plain_attention
from baton_services.backends.lora import Scales, active_loras, use_loras
from baton_services.models import flow
from baton_services.models.hunyuan_image3 import rope, step, vision
from baton_services.models.hunyuan_image3.backbone import Backbone
from baton_services.models.hunyuan_image3.config import Config
from baton_services.models.hunyuan_image3.image_layers import FinalLayer, PatchEmbed, TimestepEmbedder
from baton_services.models.hunyuan_image3.step_attention import Condition
from baton_services.models.hunyuan_image3.vae import Decoder, Encoder
from baton_services.models.interfaces import (
    Attend,
    AttentionParams,
    Batch,
    Grid,
    Insert,
    KvShape,
    Rows,
    StepInputs,
    Tensors,
    TensorSpec,
)
from baton_services.parallel.ranks import ALONE, Ranks, on_all_ranks


@on_all_ranks
def _run_layers(
    x: Tensor,
    model: "HunyuanImage3",
    cos_sin: Tensor,
    attend: Attend,
    span: Sequence[int],
    runs: list[tuple[Scales, int]],
) -> Tensor:
    with use_loras(runs):
        return model.model(x, cos_sin, attend, *span)


def _check_sequence_degree(config: Config, ranks: Ranks) -> None:
    """Sequence ranks split a tensor rank's heads further."""
    heads, kv_heads = (len(ranks.shard_range(n)) for n in (config.num_attention_heads, config.num_key_value_heads))
    degrees = [n for n in range(1, heads + 1) if not heads % n and not (kv_heads % n and n % kv_heads)]
    if ranks.sequence not in degrees:
        listed = ", ".join(map(str, degrees))
        raise unusable(
            f"sequence_parallel: {ranks.sequence} does not divide a rank's {heads} heads, which take {listed}"
        )


class HunyuanImage3(nn.Module):
    tile = 1024
    solver = "euler"
    signal_uses_latents = False
    guide = staticmethod(flow.guide)

    def __init__(
        self, config: Config, *, reads_tokens: bool, writes_tokens: bool, draws: bool, ranks: Ranks = ALONE
    ) -> None:
        super().__init__()
        _check_sequence_degree(config, ranks)
        self.config, self.ranks = config, ranks
        self.kv_shape = KvShape(config.num_hidden_layers, config.num_key_value_heads, config.attention_head_dim)
        own_heads = len(ranks.shard_range(config.num_attention_heads))
        self.attention_params = [AttentionParams(heads=own_heads)] * config.num_hidden_layers
        self.all_reduces = 2 * config.num_hidden_layers
        self.vocab_size = config.vocab_size
        self.geometry = Geometry((config.vae.latent_channels,), config.vae.ffactor_spatial, config.vae.ffactor_spatial)
        self.reads = {
            "kv": TensorSpec((self.kv_shape.layers, 2, self.kv_shape.heads, None, self.kv_shape.head_dim)),
            "token_ids": TensorSpec((None,), upper_bound=config.vocab_size),
        }
        self.context_length = config.max_position_embeddings
        self.depth = config.num_hidden_layers
        self.leading = 1  # a step's tokens before the image's: the timestep, and one for each option below
        if config.cfg_distilled:
            self.leading += 1
        if config.use_meanflow:
            self.leading += 1
        self.max_leading = self.leading
        self.max_image_tokens = self.context_length
        self.width = width = config.hidden_size
        self.takes_embeddings = True
        self.dense_attention: DenseAttention = plain_attention
        self.model = Backbone(config, reads_tokens, writes_tokens, ranks)
        if writes_tokens:
            self.lm_head = nn.Linear(width, config.vocab_size, bias=False)
        self.vae = nn.ModuleDict()
        sizes = (config.vae.latent_channels, config.patch_embed_hidden_dim, width, config.patch_embed_norm_groups)
        if draws or (reads_tokens and config.vit):
            self.timestep_emb = TimestepEmbedder(width)
            self.time_embed, self.patch_embed = TimestepEmbedder(width), PatchEmbed(*sizes)
        if draws:
            self.time_embed_2, self.final_layer = TimestepEmbedder(width), FinalLayer(*sizes)
            if config.cfg_distilled:
                self.guidance_emb = TimestepEmbedder(width)
            if config.use_meanflow:
                self.timestep_r_emb = TimestepEmbedder(width)
            self.vae["decoder"] = Decoder(config.vae)
        self.redraws = draws and bool(config.vit)  # a checkpoint that takes no images may lack the encoder's weights
        if self.redraws or (reads_tokens and config.vit and config.vit_aligner):
            self.vae["encoder"] = Encoder(config.vae)
        if reads_tokens and config.vit and config.vit_aligner:
            self.vision_model = vision.build_tower(config.vit)
            self.vision_aligner = vision.Aligner(config.vit_aligner, width)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def choose_dense_attention(self, backends: Backends) -> None:
        """For the heads that this rank attends with in a denoise step."""
        ways, kv = self.ranks.tensor * self.ranks.sequence, self.kv_shape
        shape = self.config.num_attention_heads // ways, max(1, kv.heads // ways), kv.head_dim
        self.dense_attention = choose_dense_attention(backends, *shape, self.device, self.dtype)

    def compile_blocks(self, backends: Backends) -> None:
        self.model.compile_layers(self.rotation, backends)

    def _run_on_ranks(self, layers: range, x: Tensor, cos_sin: Tensor, attend: Attend) -> Tensor:
        span = layers.start, layers.stop
        return self.ranks.call(_run_layers, x, self, cos_sin, attend, span, active_loras(), all_reduces=2 * len(layers))

    def rotation(self, positions: Tensor) -> Tensor:
        return rope.rotation(positions, self.config.attention_head_dim, self.config.rope_theta)

    def forward(self, batch: Batch, attend: Attend) -> tuple[Tensor, Tensor | None]:
        embedded = self.embed_ids(batch.ids)
        positions = rope.text_positions(batch.positions).contiguous()
        for insert in batch.inserts:
            insert.write(embedded)
            if insert.views:
                self._place_image(insert, positions[insert.at :])
        hidden = self._run_on_ranks(range(self.depth), embedded, self.rotation(positions), attend)
        if not len(batch.output_indices):
            return torch.empty(0, self.vocab_size), None
        hidden = self.model.ln_f(hidden[batch.output_indices])
        return self.lm_head(hidden[batch.logits_indices]).float(), hidden

    def embed_ids(self, ids: Tensor) -> Tensor:
        return self.model.wte(ids)

    def forward_shard(self, embedded: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        hidden = self.model(embedded, self.rotation(rope.text_positions(positions)), attend)
        if self.ranks.rank:
            return hidden[:, :0].float()
        return self.lm_head(self.model.ln_f(hidden)).float()

    def _place_image(self, insert: Insert, positions: Tensor) -> None:
        own = self.image_positions(0, insert.views)[insert.part].to(positions.device)
        positions[: len(own)] = own + positions[0] - insert.part.start

    def image_positions(self, start: int, views: Sequence[Tensor]) -> Tensor:
        config = self.config
        sides = config.vae.ffactor_spatial, config.vit_processor.patch_size
        latents, patches = ((view.shape[0] // by, view.shape[1] // by) for view, by in zip(views, sides, strict=True))
        tokens = 2 + latents[0] * latents[1] + config.vit_processor.max_num_patches
        return rope.input_image_positions(start, latents, patches, tokens)

    def encode_image(self, ids: Tensor, views: Sequence[Tensor]) -> Tensor:
        for_vae, for_tower = views
        with torch.autocast("cuda", torch.float16, enabled=ids.is_cuda):
            latents = self.vae["encoder"](for_vae.to(ids.device).permute(2, 0, 1)[None] / 127.5 - 1)
        return self.embed_images(ids[1 + latents[0, 0].numel()], latents, [for_tower])[0]

    def embed_images(self, separator: Tensor, latents: Tensor, for_tower: Sequence[Tensor]) -> Tensor:
        """[images, tokens, width]: <timestep>, the latents' tokens, the separator and the vision tokens."""
        zero, like = torch.zeros(len(latents), device=latents.device), self.model.wte.weight
        attended = self.vision_model(
            **vision.tower_inputs(self.config.vit_processor, for_tower, like)
        ).last_hidden_state
        pieces = [
            self.timestep_emb(zero)[:, None],
            self.patch_embed(latents, self.time_embed(zero)),
            self.model.wte(separator).expand(len(latents), 1, -1),
            self.vision_aligner(attended),
        ]
        return torch.cat(pieces, dim=1)

    @property
    def predicts_whole_steps(self) -> bool:
        return self.config.use_meanflow

    def image_tokens(self, grid: Grid) -> int:
        return grid[0] * grid[1]

    def schedule(self, steps: int, grid: Grid, shift: float) -> list[float]:
        return flow.schedule(steps, shift or 1)

    def times(self, sigmas: list[float]) -> list[float]:
        return [1000 * sigma for sigma in sigmas]

    def condition(self, tensors: Tensors, scales: Scales, grid: Grid) -> Condition:
        return step.condition(self, tensors["kv"], scales, grid)

    def cache_signal(self, latents: Tensor, rows: Rows) -> Tensor:
        return self.time_embed(1000 * rows.step.sigma[:1])

    def embed(self, latents: Tensor, rows: Rows) -> Tensor:
        """Embeds each image once, since all its guidance rows start with the same tokens."""
        embedded = self.embed_latents(latents, rows.step.select([rows.images.index(i) for i in range(len(latents))]))
        return torch.stack([embedded[image] for image in rows.images])

    def embed_latents(self, latents: Tensor, inputs: StepInputs) -> Tensor:
        t = 1000 * inputs.sigma
        leading = [self.timestep_emb(t)]
        if self.config.cfg_distilled:
            leading.append(self.guidance_emb((1000 * inputs.guidance).bfloat16().float()))  # rounded as in training
        if self.config.use_meanflow:
            leading.append(self.timestep_r_emb(1000 * inputs.next_sigma))
        return torch.cat([torch.stack(leading, dim=1), self.patch_embed(latents, self.time_embed(t))], dim=1)

    def blocks(self, hidden: Tensor, rows: Rows, start: int = 0, stop: int | None = None) -> Tensor:
        return step.run_blocks(self, hidden, rows.conditions, range(self.depth)[start:stop])

    def output(self, hidden: Tensor, rows: Rows) -> Tensor:
        return self.final_layer(hidden, self.time_embed_2(1000 * rows.step.sigma), rows.grid).float()

    def decode(self, latents: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.float16, enabled=latents.is_cuda):
            return self.vae["decoder"](latents).float()

    def posterior(self, pixels: Tensor) -> Tensor:
        """Only the mean, as for a picture in the prompt. So a seed gives the same noise with a picture as without."""
        with torch.autocast("cuda", torch.float16, enabled=pixels.is_cuda):
            return self.vae["encoder"](pixels).float()
