"""The sizes of the published HunyuanImage-3. No test may build it anywhere but on the meta device."""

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


def write_real_config(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(REAL | _AROUND))
    return folder
