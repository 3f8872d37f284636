"""Routed experts: tokens are sorted by expert, and each expert multiplies only its own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baton_services.backends.compiling import compiled_region
from baton_services.backends.fused_experts import fused_experts
from baton_services.backends.lora import LoraStack, active_loras
from baton_services.parallel.ranks import Ranks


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
        self.updates: dict[tuple[int, str], LoraStack] = {}  # adapters, by expert and projection
        self.grouped = False

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        for name, stack in self.named_parameters():
            for expert in self.own:
                destination[f"{prefix}{expert}.{name}.weight"] = stack.detach()[expert - self.first]

    def group_if_possible(self) -> None:
        """Enables `grouped_mm` if it takes these weights: unquantized bfloat16, in rows of a multiple of 16 bytes."""
        down = self.down_proj
        plain = type(down) is nn.Parameter and down.dtype == torch.bfloat16
        self.grouped = plain and not any(side % 8 for side in down.shape[1:])

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, total: Tensor) -> Tensor:
        """Adds the weighted outputs to `total`. x, total: [tokens, width]; chosen, weights: [tokens, top k]."""
        if x.is_meta:  # counts and memory estimates are those of a GPU
            return fused_experts(x, chosen, weights, total, self.gate_and_up_proj, self.down_proj, self.first)
        if self.grouped and not (self.updates and active_loras()):
            return self._grouped_forward(x, chosen, weights, total)
        return self._looped_forward(x, chosen, weights, total)

    @compiled_region
    def _grouped_forward(self, x: Tensor, chosen: Tensor, weights: Tensor, total: Tensor) -> Tensor:
        """Runs all the experts in two grouped products.

        No shape depends on the routing, so the host never waits for the device.
        """
        held = len(self.down_proj)
        local = (chosen - self.first) % self.count  # other ranks' experts sort last, and the products skip their rows
        experts, order = local.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(held, device=x.device), right=True, out_int32=True)
        inner = swiglu(F.grouped_mm(x[order // chosen.shape[1]], self.gate_and_up_proj.mT, offs=ends))
        outputs = F.grouped_mm(inner, self.down_proj.mT, offs=ends)
        inverse_order = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        weighted = outputs[inverse_order.view_as(chosen)] * weights[:, :, None]
        if held < self.count:  # a skipped row is unwritten memory
            weighted = weighted.masked_fill((local >= held)[:, :, None], 0)
        return total + weighted.sum(1)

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
