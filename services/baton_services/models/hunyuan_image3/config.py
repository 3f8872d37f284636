"""The keys of a HunyuanImage-3 `config.json` that shape the network. All others are ignored."""

from typing import Any, Literal, Self

from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator

PerLayer = PositiveInt | list[PositiveInt]


class VaeConfig(BaseModel):
    block_out_channels: list[PositiveInt]
    latent_channels: PositiveInt
    layers_per_block: int
    ffactor_spatial: PositiveInt
    ffactor_temporal: PositiveInt
    scaling_factor: PositiveFloat | None = None
    shift_factor: float | None = None
    downsample_match_channel: bool = True
    upsample_match_channel: bool = True
    norm_groups: PositiveInt = 32  # Baton's key: narrow models need fewer groups than the releases
    kernel_frames: Literal[1, 3] = 3  # Baton's key: a model of one frame need not store the other two


class ProcessorConfig(BaseModel):
    """The image processor's keys, except those for resizing, which the gateway does."""

    max_num_patches: PositiveInt = 256
    patch_size: PositiveInt = 16
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: list[float] = [0.5] * 3
    image_std: list[float] = [0.5] * 3


class AlignerConfig(BaseModel):
    input_dim: PositiveInt
    projector_type: Literal["mlp_gelu"] = "mlp_gelu"
    depth: Literal[2] = 2


class Config(BaseModel):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    attention_head_dim: PositiveInt
    num_experts: PerLayer
    moe_topk: PerLayer
    num_shared_expert: PerLayer
    moe_intermediate_size: PerLayer
    max_position_embeddings: PositiveInt
    rope_theta: PositiveFloat = 10000.0
    rms_norm_eps: PositiveFloat = 1e-5
    patch_embed_hidden_dim: PositiveInt = 1024
    patch_embed_norm_groups: PositiveInt = 32  # Baton's key, like `VaeConfig.norm_groups`
    cfg_distilled: bool = False
    use_meanflow: bool = False
    vae: VaeConfig
    vit: dict[str, Any] | None = None  # transformers' keys. With none, the model takes no images
    vit_processor: ProcessorConfig = ProcessorConfig()
    vit_aligner: AlignerConfig | None = None

    # Every release has these values, and the code implements no other.
    hidden_act: Literal["silu"] = "silu"
    norm_type: Literal["rms"] = "rms"
    use_qk_norm: Literal[True] = True
    use_mixed_mlp_moe: Literal[True] = True
    patch_size: Literal[1] = 1
    moe_layer_num_skipped: Literal[0] = 0
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    tie_word_embeddings: Literal[False] = False
    cond_token_attn_type: Literal["joint_full"] = "joint_full"

    @model_validator(mode="after")
    def _lists_cover_the_layers(self) -> Self:
        for key in ("num_experts", "moe_topk", "num_shared_expert", "moe_intermediate_size"):
            value = getattr(self, key)
            if isinstance(value, list) and len(value) < self.num_hidden_layers:
                raise ValueError(f"{key} has {len(value)} entries for {self.num_hidden_layers} layers")
        if self.vit and not self.vit_aligner:
            raise ValueError("vit needs vit_aligner")
        return self


def at_layer(value: int | list[int], layer: int) -> int:
    return value[layer] if isinstance(value, list) else value
