"""The mixture of experts: tokens are sorted by expert, and each expert multiplies only its own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baton_services.models.adapters import Update


def _gated(projected: Tensor) -> Tensor:
    value, gate = projected.chunk(2, dim=-1)
    return F.silu(gate).mul_(value)


class Mlp(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_and_up_proj = nn.Linear(width, 2 * inner, bias=False)
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(_gated(self.gate_and_up_proj(x)))


class Router(nn.Module):
    keeps_float32 = True

    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.wg = nn.Linear(width, experts, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.wg(x.float())


class Experts(nn.Module):
    """Holds the experts stacked, and lists them in its state dict one by one, as the checkpoint does."""

    def __init__(self, width: int, inner: int, count: int) -> None:
        super().__init__()
        self.gate_and_up_proj = nn.Parameter(torch.empty(count, 2 * inner, width))
        self.down_proj = nn.Parameter(torch.empty(count, width, inner))
        self.updates: dict[tuple[int, str], Update] = {}  # adapters, by expert and projection

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        for name, stack in self.named_parameters():
            for expert, weight in enumerate(stack.detach()):
                destination[f"{prefix}{expert}.{name}.weight"] = weight

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, total: Tensor) -> Tensor:
        """Adds the weighted outputs to `total`. x, total: [tokens, width]; chosen, weights: [tokens, top k]."""
        order = chosen.flatten().argsort()
        counts = chosen.flatten().bincount().tolist()
        token_groups = (order // chosen.shape[1]).split(counts)
        weight_groups = weights.reshape(-1, 1)[order].split(counts)
        # One expert at a time keeps its activations in the processor's cache.
        for expert, (tokens, weight, up, down) in enumerate(
            zip(token_groups, weight_groups, self.gate_and_up_proj, self.down_proj, strict=False)
        ):
            if tokens.numel():
                inner = _gated(self._project(x.index_select(0, tokens), up, (expert, "gate_and_up_proj"), tokens))
                total.index_add_(0, tokens, self._project(inner.mul_(weight), down, (expert, "down_proj"), tokens))
        return total

    def _project(self, x: Tensor, weight: Tensor, key: tuple[int, str], tokens: Tensor) -> Tensor:
        y = F.linear(x, weight)
        return self.updates[key].add_to(y, x, tokens) if key in self.updates else y


class Moe(nn.Module):
    def __init__(self, width: int, inner: int, experts: int, top_k: int, shared: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.gate = Router(width, experts)
        self.shared_mlp = Mlp(width, inner * shared)
        self.experts = Experts(width, inner, experts)

    def forward(self, x: Tensor) -> Tensor:
        scores, chosen = self.gate(x).topk(self.top_k, dim=-1)
        weights = scores.softmax(dim=-1)  # equal to the full softmax's top k divided by their sum
        return self.experts(x, chosen, weights.to(x.dtype), self.shared_mlp(x))
