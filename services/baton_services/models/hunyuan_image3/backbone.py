"""The transformer that both stages run, on a flat batch [tokens, width]. Attribute names are the checkpoint's.

A rank has a shard of the heads, of the shared expert's width and of the routed experts, so a layer all-reduces twice.
"""

from collections.abc import Callable
from itertools import islice
from typing import cast

import torch
from torch import Tensor, nn

from baton_services.backends.checked import Backends
from baton_services.backends.compiling import compiled_region
from baton_services.backends.experts import choose_experts
from baton_services.backends.norms import RmsNorm, choose_norms
from baton_services.backends.packed_experts import PackedExperts
from baton_services.backends.packing import pack
from baton_services.models.hunyuan_image3 import rope
from baton_services.models.hunyuan_image3.config import Config, at_layer
from baton_services.models.hunyuan_image3.moe import Moe
from baton_services.models.interfaces import Attend
from baton_services.parallel.ranks import Ranks
from baton_services.weights.slices import scaled, sliced_linear

_WARM_UP_TOKENS = {"cpu": (256, 1), "cuda": (4096, 1)}  # code for any number of tokens is tuned for the first
_SAMPLED_TOKENS = 8
_LEAST_PACKED_WIDTH = 512  # a narrower layer's products are too short to repay oneDNN's time for a call
# Only the first lies outside the compiled regions.
_PROJECTIONS = ("self_attn.o_proj", "self_attn.qkv_proj", "mlp.shared_mlp.gate_and_up_proj", "mlp.shared_mlp.down_proj")


class Attention(nn.Module):
    def __init__(self, config: Config, ranks: Ranks) -> None:
        super().__init__()
        heads, kv_heads, d = config.num_attention_heads, config.num_key_value_heads, config.attention_head_dim
        own, own_kv, group = ranks.shard_range(heads), ranks.shard_range(kv_heads), heads // kv_heads
        self.grouping = (len(own_kv), len(own) // len(own_kv) + 2, d)  # for each KV head: queries, key, value
        rows = [scaled(own_kv, (group + 2) * d)]
        if len(own) < group:  # some of one KV head's queries, and a copy of its key and value
            rows = [scaled(own, d, 2 * d * own_kv.start), range(rows[0].stop - 2 * d, rows[0].stop)]
        self.qkv_proj = sliced_linear(config.hidden_size, (heads + 2 * kv_heads) * d, 0, *rows)
        self.o_proj = sliced_linear(heads * d, config.hidden_size, 1, scaled(own, d))
        self.query_layernorm = RmsNorm(d, config.rms_norm_eps)
        self.key_layernorm = RmsNorm(d, config.rms_norm_eps)

    def forward(self, x: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values."""
        qkv = self.qkv_proj(x).unflatten(-1, self.grouping)
        rotated = rope.rotate(qkv[:, :, :-1], cos_sin)
        return (
            self.query_layernorm(rotated[:, :, :-1]).flatten(1, 2),
            self.key_layernorm(rotated[:, :, -1]),
            qkv[:, :, -1],
        )


class Layer(nn.Module):
    quantizable = True
    compiled = False

    def __init__(self, config: Config, layer: int, ranks: Ranks) -> None:
        super().__init__()
        self.number = layer
        self.input_layernorm = RmsNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, ranks)
        self.post_attention_layernorm = RmsNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Moe(
            config.hidden_size,
            inner=at_layer(config.moe_intermediate_size, layer),
            experts=at_layer(config.num_experts, layer),
            top_k=at_layer(config.moe_topk, layer),
            shared=at_layer(config.num_shared_expert, layer),
            ranks=ranks,
        )
        self.widest_row = max(max(part.weight.shape) for part in self.modules() if isinstance(part, nn.Linear))

    def forward(self, x: Tensor, cos_sin: Tensor, attend: Attend, ranks: Ranks) -> Tensor:
        output = attend(self.number, *self._project(x, cos_sin))
        x, *routed = self._route(x, ranks.all_reduce(self.self_attn.o_proj(output.flatten(1))))
        return x + ranks.all_reduce(self.mlp.experts(*routed))

    @compiled_region
    def _project(self, x: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.self_attn(self.input_layernorm(x), cos_sin)

    @compiled_region
    def _route(self, x: Tensor, attended: Tensor) -> tuple[Tensor, ...]:
        x = x + attended
        normed = self.post_attention_layernorm(x)
        return x, normed, *self.mlp.route(normed), self.mlp.shared_mlp(normed)

    def sample_regions(self, x: Tensor, attended: Tensor, cos_sin: Tensor) -> list[Tensor]:
        """Runs the compiled regions, and returns each result's last tokens as flat float32.

        The chosen experts are given by their scores, since rounding may settle a near tie either way.
        """
        summed, normed, chosen, weights, shared = self._route(x, attended)
        scores = self.mlp.gate(normed).gather(1, chosen)
        results = *self._project(x, cos_sin), summed, normed, scores, weights, shared
        return [result[-_SAMPLED_TOKENS:].to(torch.float32, copy=True).flatten() for result in results]


class Backbone(nn.Module):
    def __init__(self, config: Config, reads_tokens: bool, writes_tokens: bool, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks
        self.layers = nn.ModuleList(Layer(config, layer, ranks) for layer in range(config.num_hidden_layers))
        if reads_tokens:
            self.wte = nn.Embedding.from_pretrained(torch.empty(config.vocab_size, config.hidden_size), freeze=False)
        if writes_tokens:
            self.ln_f = RmsNorm(config.hidden_size, config.rms_norm_eps)

    def choose_backends(self, backends: Backends, compiles: bool = False, decodes: bool = False) -> None:
        """Call it once the weights are loaded."""
        choose_experts([(layer.mlp.experts, layer.mlp.top_k) for layer in self._layers()], backends)
        like = next(self.layers.parameters())
        if len(like) < _LEAST_PACKED_WIDTH:
            return
        if decodes and like.dtype == torch.float32:  # torch's own product is faster for a single float32 row
            return
        projections = _PROJECTIONS[:1] if compiles else _PROJECTIONS  # the compiler cannot read packed weights
        names = [f"{number}.{projection}" for number in range(len(self.layers)) for projection in projections]
        reorder = decodes or like.dtype == torch.float32  # thousands of bfloat16 rows are faster on the plain layout
        if pack(self.layers, names, backends, reorder):
            for layer in self._layers():
                if not any(hasattr(stack, "qdata") for stack in layer.mlp.experts.parameters()):
                    layer.mlp.set_submodule("experts", PackedExperts(layer.mlp.experts))
                    backends.running["experts"] = backends.running["linear layers"]
            if not compiles:
                choose_norms(self.layers, backends)

    @torch.inference_mode()
    def compile_layers(self, rotation: Callable[[Tensor], Tensor], backends: Backends) -> None:
        """Compiles the layers, warms them up and checks them. Each rank does so alone, with no collectives."""
        like = next(self.layers.parameters())

        def run(compiled: bool) -> list[Tensor]:
            outputs = []
            for tokens in _WARM_UP_TOKENS[like.device.type]:
                cos_sin = rotation(rope.text_positions(torch.arange(tokens, device=like.device)))
                # In sixteenths their sum is exact. Rounding it in only one path would move fp8 values by a whole step.
                sixteenths = (
                    16 * torch.randn(2, tokens, len(like), generator=torch.Generator().manual_seed(0))
                ).round()
                x, attended = ((part / 16).to(like) for part in sixteenths)
                for layer in self._layers():
                    layer.compiled = compiled
                    outputs += layer.sample_regions(x, attended, cos_sin)
            return outputs

        largest = [output.abs().max().clamp(min=1e-6) for output in run(False)]

        def trial(compiled: bool) -> Tensor:
            return torch.cat([output / scale for output, scale in zip(run(compiled), largest, strict=True)])

        in_fp8 = any(getattr(weight, "native", False) for weight in self.layers.parameters())
        compiled = backends.choose("blocks", trial, False, {"compiled": True}, torch.bfloat16 if in_fp8 else like.dtype)
        for layer in self._layers():
            layer.compiled = compiled

    def _layers(self) -> list[Layer]:
        return cast(list[Layer], list(self.layers))

    def forward(self, x: Tensor, cos_sin: Tensor, attend: Attend, start: int = 0, stop: int | None = None) -> Tensor:
        for layer in islice(self.layers, start, stop):
            x = layer(x, cos_sin, attend, self._ranks)
        return x
