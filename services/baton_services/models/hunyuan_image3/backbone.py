"""The transformer that both stages run, on a flat batch [tokens, width]. Attribute names are the checkpoint's."""

from itertools import islice

import torch
from torch import Tensor, nn

from baton_services.models.hunyuan_image3 import rope
from baton_services.models.hunyuan_image3.config import Config, at_layer
from baton_services.models.hunyuan_image3.moe import Moe
from baton_services.models.interfaces import Attend


class Attention(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.layer = layer
        heads, kv_heads, d = config.num_attention_heads, config.num_key_value_heads, config.attention_head_dim
        self.grouping = (kv_heads, heads // kv_heads + 2, d)  # for each KV head: its queries, its key, its value
        self.qkv_proj = nn.Linear(config.hidden_size, (heads + 2 * kv_heads) * d, bias=False)
        self.o_proj = nn.Linear(heads * d, config.hidden_size, bias=False)
        self.query_layernorm = nn.RMSNorm(d, config.rms_norm_eps)
        self.key_layernorm = nn.RMSNorm(d, config.rms_norm_eps)

    def forward(self, x: Tensor, turn: Tensor, attend: Attend) -> Tensor:
        qkv = self.qkv_proj(x).unflatten(-1, self.grouping)
        turned = rope.rotate(qkv[:, :, :-1], turn)
        queries = self.query_layernorm(turned[:, :, :-1]).flatten(1, 2)
        keys = self.key_layernorm(turned[:, :, -1])
        return self.o_proj(attend(self.layer, queries, keys, qkv[:, :, -1]).flatten(1))


class Layer(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Moe(
            config.hidden_size,
            inner=at_layer(config.moe_intermediate_size, layer),
            experts=at_layer(config.num_experts, layer),
            top_k=at_layer(config.moe_topk, layer),
            shared=at_layer(config.num_shared_expert, layer),
        )

    def forward(self, x: Tensor, turn: Tensor, attend: Attend) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), turn, attend)
        return x + self.mlp(self.post_attention_layernorm(x))


class Backbone(nn.Module):
    def __init__(self, config: Config, reads_tokens: bool, writes_tokens: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(config, layer) for layer in range(config.num_hidden_layers))
        if reads_tokens:
            self.wte = nn.Embedding.from_pretrained(torch.empty(config.vocab_size, config.hidden_size), freeze=False)
        if writes_tokens:
            self.ln_f = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, turn: Tensor, attend: Attend, start: int = 0, stop: int | None = None) -> Tensor:
        for layer in islice(self.layers, start, stop):
            x = layer(x, turn, attend)
        return x
