"""Real language models, and tiny random ones of any architecture that transformers has."""

import json
from itertools import pairwise

import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaTokenizer

from tests.support.in_process import InProcess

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


def sentencepiece_tokenizer(words=(), tags=()):
    """Llama 2's kind: `▁` for a space, and byte tokens for all that it has no piece for."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b", *words]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = LlamaTokenizer(vocabulary, [("▁", "a"), ("▁", "b")], add_bos_token=True)
    tokenizer.add_tokens(list(tags), special_tokens=True)
    tokenizer.chat_template = (
        "<s>{% for m in messages %}{{ m.content }}</s>{% endfor %}{{ '>' * add_generation_prompt }}"
    )
    return tokenizer


def prompter_only(folder, tokenizer, config=(), **generation_config):
    """A model with no weights."""
    tokenizer.save_pretrained(folder)
    keys = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **dict(config)}
    (folder / "config.json").write_text(json.dumps(keys))
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return InProcess(folder)


@torch.no_grad()
def save_forced_lm(folder, tokenizer, chains, **keys):
    """A Llama that answers each token of these chains with the next one. Its layer adds nothing."""
    size = len(tokenizer)
    model = tiny_causal_lm(tiny_config("llama", vocab_size=size, hidden_size=320, num_hidden_layers=1, **keys))
    [layer] = model.model.layers
    for linear in (layer.self_attn.o_proj, layer.mlp.down_proj, model.lm_head):
        linear.weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(size, 320))
    for chain in chains:
        for token, following in pairwise(tokenizer.convert_tokens_to_ids(chain.split())):
            model.lm_head.weight[following, token] = 1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
