"""The sizes of published models. No test may build them anywhere but on the meta device or a GPU."""

import json

REAL = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "attention_head_dim": 128,
    "num_experts": 64,
    "moe_topk": 8,
    "num_shared_expert": 1,
    "moe_intermediate_size": 3072,
    "patch_embed_hidden_dim": 1024,
    "vocab_size": 133_120,
    "max_position_embeddings": 22_800,
}
_AROUND = {
    "architectures": ["HunyuanImage3ForCausalMM"],
    "vae": {
        "block_out_channels": [128, 256, 512, 1024, 1024],
        "layers_per_block": 2,
        "latent_channels": 32,
        "ffactor_spatial": 16,
        "ffactor_temporal": 4,
    },
    "vit": {"hidden_size": 1152, "num_hidden_layers": 27, "intermediate_size": 4304, "num_attention_heads": 16},
    "vit_processor": {"max_num_patches": 1024},
    "vit_aligner": {"input_dim": 1152},
}

_VAE_16 = {
    "_class_name": "AutoencoderKL",
    "latent_channels": 16,
    "block_out_channels": [128, 256, 512, 512],
    "layers_per_block": 2,
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "shift_factor": 0.1159,
}
# For each pipeline: its class, and the class and the configuration of each part of its DiT stage.
_DIT_STAGES = {
    "Z-Image-Turbo": {
        "_class_name": "ZImagePipeline",
        "transformer": {
            "_class_name": "ZImageTransformer2DModel",
            "dim": 3840,
            "n_layers": 30,
            "n_refiner_layers": 2,
            "n_heads": 30,
            "n_kv_heads": 30,
            "in_channels": 16,
            "cap_feat_dim": 2560,
            "axes_dims": [32, 48, 48],
            "axes_lens": [1536, 512, 512],
        },
        "vae": _VAE_16,
        "scheduler": {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 3.0},
    },
    "Qwen-Image": {
        "_class_name": "QwenImagePipeline",
        "transformer": {
            "_class_name": "QwenImageTransformer2DModel",
            "num_layers": 60,
            "num_attention_heads": 24,
            "attention_head_dim": 128,
            "in_channels": 64,
            "out_channels": 16,
            "joint_attention_dim": 3584,
            "axes_dims_rope": [16, 56, 56],
        },
        "vae": {"_class_name": "AutoencoderKLQwenImage"},
        "scheduler": {
            "_class_name": "FlowMatchEulerDiscreteScheduler",
            "use_dynamic_shifting": True,
            "max_image_seq_len": 8192,
            "max_shift": 0.9,
            "shift_terminal": 0.02,
        },
    },
    "FLUX.1-dev": {
        "_class_name": "FluxPipeline",
        "transformer": {
            "_class_name": "FluxTransformer2DModel",
            "num_layers": 19,
            "num_single_layers": 38,
            "num_attention_heads": 24,
            "attention_head_dim": 128,
            "joint_attention_dim": 4096,
            "pooled_projection_dim": 768,
            "guidance_embeds": True,
        },
        "vae": _VAE_16,
        "scheduler": {"_class_name": "FlowMatchEulerDiscreteScheduler", "use_dynamic_shifting": True},
    },
}


def _language(vocabulary, width, inner, layers, heads, **more):
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": heads} | more


_QWEN_ROPE = {"rope_type": "default", "mrope_section": [16, 24, 24]}
_T5_XXL = {"d_model": 4096, "d_ff": 10_240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
# The class and the configuration of each of a pipeline's text encoders.
_ENCODERS = {
    "Z-Image-Turbo": {"text_encoder": ("Qwen3Model", _language(151_936, 2560, 9728, 36, 32, num_key_value_heads=8))},
    "Qwen-Image": {
        "text_encoder": (
            "Qwen2_5_VLForConditionalGeneration",
            _language(152_064, 3584, 18_944, 28, 28, num_key_value_heads=4, rope_scaling=_QWEN_ROPE),
        )
    },
    "FLUX.1-dev": {
        "text_encoder": ("CLIPTextModel", _language(49_408, 768, 3072, 12, 12)),
        "text_encoder_2": ("T5EncoderModel", _T5_XXL),
    },
}


def write_dit_configs(folder, name, **sizes):
    """Writes the configurations of a pipeline's DiT stage, and no weights. `sizes` replace the transformer's."""
    stage = _DIT_STAGES[name] | {"transformer": _DIT_STAGES[name]["transformer"] | sizes}
    index = {"_class_name": stage.pop("_class_name")}
    for part, config in stage.items():
        index[part] = ["diffusers", config["_class_name"]]
        (folder / part).mkdir(parents=True)
        file = "scheduler_config.json" if part == "scheduler" else "config.json"
        (folder / part / file).write_text(json.dumps(config))
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def write_pipeline_configs(folder, name):
    """Like `write_dit_configs`, with the encoder stage's too."""
    index = json.loads((write_dit_configs(folder, name) / "model_index.json").read_text())
    for part, (kind, config) in _ENCODERS[name].items():
        index[part] = ["transformers", kind]
        (folder / part).mkdir()
        (folder / part / "config.json").write_text(json.dumps(config))
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def write_real_config(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(REAL | _AROUND))
    return folder
