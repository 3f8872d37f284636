"""Real language models, and tiny random ones of any architecture that transformers has."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"

_SIZES = {
    "vocab_size": 640,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,  # large enough for attention to matter
    "sliding_window": 24,
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size", "ffn_dim"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["n_group", "topk_group"], 1),
    "num_experts_per_tok": 2,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 520),
}


def tiny_config(model_type, **keys):
    usual = AutoConfig.for_model(model_type)
    sizes = {key: value for key, value in _SIZES.items() if key in vars(usual) or hasattr(usual, key)}
    if hasattr(usual, "kv_lora_rank"):  # latent attention has a key for every head, and sets its own head size
        sizes |= {"num_key_value_heads": 4}
        sizes.pop("head_dim", None)
    if isinstance(getattr(type(usual), "head_dim", None), property):
        sizes.pop("head_dim", None)
    return AutoConfig.for_model(model_type, **sizes | keys)


def tiny_causal_lm(config):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
