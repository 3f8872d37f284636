"""Routed experts: tokens are sorted by expert, and each expert multiplies only its own."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baton_services.backends.checked import Backends
from baton_services.backends.fp8 import narrowest_dtype
from baton_services.backends.fused_experts import MEDIUM_TOKENS, NARROW_TOKENS, fused_experts
from baton_services.backends.lora import LoraStack, active_loras
from baton_services.parallel.ranks import Ranks

_SUMMED_TOKENS = 32
_TRIAL_TOKENS = [start + _SUMMED_TOKENS for start in (0, NARROW_TOKENS, MEDIUM_TOKENS)]  # one for each kernel


def swiglu(projected: Tensor) -> Tensor:
    value, gate = projected.chunk(2, dim=-1)
    return F.silu(gate).mul_(value)


class Experts(nn.Module):
    """Holds a rank's experts stacked, and lists them in its state dict one by one, as the checkpoint does."""

    def __init__(self, width: int, inner: int, count: int, ranks: Ranks) -> None:
        super().__init__()
        self.count, self.own = count, ranks.shard_range(count)
        self.first = self.own.start
        self.gate_and_up_proj = nn.Parameter(torch.empty(len(self.own), 2 * inner, width))
        self.down_proj = nn.Parameter(torch.empty(len(self.own), width, inner))
        self.shapes = {"gate_and_up_proj": (2 * inner, width), "down_proj": (width, inner)}  # of one expert
        self.updates: dict[tuple[int, str], LoraStack] = {}  # adapters, by expert and projection
        self.fused = False

    def stored_names(self, prefix: str, projection: str) -> list[str]:
        return [f"{prefix}{expert}.{projection}.weight" for expert in self.own]

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        for name, stack in self.named_parameters():
            for index, key in enumerate(self.stored_names(prefix, name)):
                destination[key] = stack.detach()[index]

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, total: Tensor) -> Tensor:
        """Returns `total`, which it may overwrite, plus the weighted outputs.

        x, total: [tokens, width]; chosen, weights: [tokens, top k].
        """
        fused = self.fused or x.is_meta  # counts and memory estimates on the meta device are those of a GPU
        if fused and not (active_loras() and not all(map(LoraStack.is_empty, self.updates.values()))):
            return fused_experts(x, chosen, weights, total, self.gate_and_up_proj, self.down_proj, self.first)
        return self._looped_forward(x, chosen, weights, total)

    def _looped_forward(self, x: Tensor, chosen: Tensor, weights: Tensor, total: Tensor) -> Tensor:
        """Runs the experts one at a time. On a CPU this keeps an expert's activations in the processor's cache."""
        order = chosen.flatten().argsort()
        counts = chosen.flatten().bincount(minlength=self.count).tolist()
        token_groups = (order // chosen.shape[1]).split(counts)
        weight_groups = weights.reshape(-1, 1)[order].split(counts)
        for expert in self.own:
            if counts[expert]:
                tokens = token_groups[expert]
                inner = swiglu(self._project(x.index_select(0, tokens), expert, "gate_and_up_proj", tokens))
                output = self._project(inner.mul_(weight_groups[expert]), expert, "down_proj", tokens)
                total.index_add_(0, tokens, output)
        return total

    def _project(self, x: Tensor, expert: int, projection: str, tokens: Tensor) -> Tensor:
        y = F.linear(x, getattr(self, projection)[expert - self.first])
        update = self.updates.get((expert, projection))
        return update.add_to(y, x, tokens) if update else y


def choose_experts(layers: Sequence[tuple[Experts, int]], backends: Backends) -> None:
    """Fuses the layers, each given with its top k, if they are on a GPU and the kernels pass their check.

    The check builds every kernel that a pass may need, so no request waits for one and a CUDA graph can hold it.
    """
    one_of_each_kind = {(*map(_kind, experts.parameters()), top_k): (experts, top_k) for experts, top_k in layers}
    like = layers[0][0].down_proj

    def trial(fused: bool) -> Tensor:
        outputs = []
        for experts, top_k in one_of_each_kind.values():
            experts.fused = fused
            outputs += [experts(*_trial_inputs(experts, top_k, tokens)) for tokens in _TRIAL_TOKENS]
        # A last bit can move one large fp8 value by a whole step. In a sum that fades, and a wrong token does not.
        return torch.cat(outputs).float().unflatten(0, (-1, _SUMMED_TOKENS)).sum(1)

    narrowest = narrowest_dtype(nn.ModuleList(experts for experts, _ in layers), like.dtype)
    fused = backends.choose("experts", trial, False, {"triton": True} if like.is_cuda else {}, narrowest)
    for experts, _ in layers:
        experts.fused = fused


def _kind(stack: Any) -> object:
    """What a kernel is built for."""
    return (stack.shape, stack.qdata.dtype, stack.scale.shape) if hasattr(stack, "qdata") else stack.shape


def _trial_inputs(experts: Experts, top_k: int, tokens: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    like, generator = experts.down_proj, torch.Generator().manual_seed(tokens)
    x = torch.randn(tokens, like.shape[1], generator=generator).to(like.device, like.dtype)
    scores, chosen = torch.randn(tokens, experts.count, generator=generator).to(like.device).topk(top_k)
    return x, chosen, scores.softmax(-1).to(x.dtype), x / 64  # a larger total would hide the experts' errors
