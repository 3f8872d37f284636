"""The mixture-of-experts layer: a router, a shared expert and the routed experts."""

from torch import Tensor, nn

from baton_services.backends.experts import Experts, swiglu
from baton_services.parallel.ranks import Ranks
from baton_services.weights.slices import scaled, sliced_linear


class Mlp(nn.Module):
    def __init__(self, width: int, inner: int, ranks: Ranks) -> None:
        super().__init__()
        own = ranks.shard_range(inner)
        self.gate_and_up_proj = sliced_linear(width, 2 * inner, 0, own, scaled(own, 1, inner))
        self.down_proj = sliced_linear(inner, width, 1, own)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_and_up_proj(x)))


class Router(nn.Module):
    keeps_float32 = True

    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.wg = nn.Linear(width, experts, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.wg(x.float())


class Moe(nn.Module):
    def __init__(self, width: int, inner: int, experts: int, top_k: int, shared: int, ranks: Ranks) -> None:
        super().__init__()
        self.top_k = top_k
        self.gate = Router(width, experts)
        self.shared_mlp = Mlp(width, inner * shared, ranks)
        self.experts = Experts(width, inner, experts, ranks)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their weights."""
        scores, chosen = self.gate(x).topk(self.top_k, dim=-1)
        return chosen, scores.softmax(dim=-1).to(x.dtype)  # equal to the full softmax's top k divided by their sum
