"""RMS normalization. On a CPU, torch's own passes over its input six times, mostly in float32."""

import torch
from torch import Tensor, nn

from baton_services.backends.checked import Backends


class RmsNorm(nn.RMSNorm):
    in_three_passes = False

    def forward(self, x: Tensor) -> Tensor:
        if not self.in_three_passes:
            return super().forward(x)
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float()  # torch sums it in float32
        scale = length.square_().div_(x.shape[-1]).add_(self.eps).rsqrt_()
        return (x * scale.to(x.dtype)).mul_(self.weight)


def choose_norms(network: nn.Module, backends: Backends) -> None:
    """For a network on a CPU, in float32 or bfloat16."""
    norms = [module for module in network.modules() if isinstance(module, RmsNorm)]
    first = norms[0]
    x = torch.randn(3, len(first.weight), generator=torch.Generator().manual_seed(0))
    x = (x * torch.tensor([[1e-3], [1], [1e3]])).to(first.weight.dtype)  # the smallest shows the epsilon

    def trial(in_three_passes: bool) -> Tensor:
        first.in_three_passes = in_three_passes
        return first(x)

    in_three_passes = backends.choose("norms", trial, False, {"three-pass": True})
    for norm in norms:
        norm.in_three_passes = in_three_passes
