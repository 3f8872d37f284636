"""Updates of a linear layer that are not just two factors: LoKr, DoRA, and LoRA with a bias."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# (the layer's input [tokens, in], its output [tokens, out], scales [tokens, 1]) -> what to add to the output
Delta = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Lokr:
    """The update is these rows of the Kronecker product of `left` and `right`."""

    left: Tensor
    right: Tensor
    rows: Tensor

    def bind(self, layer: Any, device: torch.device, dtype: torch.dtype) -> Delta:
        left, right, rows = self.left.to(device, dtype), self.right.to(device, dtype), self.rows.to(device)

        def delta(x: Tensor, y: Tensor, scales: Tensor) -> Tensor:
            blocks = x.unflatten(1, (left.shape[1], right.shape[1]))  # so that the product is never built
            return (left @ F.linear(blocks, right)).flatten(1).index_select(1, rows) * scales

        return delta


@dataclass(frozen=True)
class BiasedLora:
    down: Tensor  # [rank, in]
    up: Tensor  # [rank, out]
    bias: Tensor

    def bind(self, layer: Any, device: torch.device, dtype: torch.dtype) -> Delta:
        down, up, bias = (tensor.to(device, dtype) for tensor in (self.down, self.up, self.bias))
        return lambda x, y, scales: bias.addmm(F.linear(x, down), up) * scales


@dataclass(frozen=True)
class Dora:
    """Each row of the weight plus the scaled LoRA update gets the length that `magnitude` gives, as in PEFT."""

    down: Tensor  # [rank, in]
    up: Tensor  # [rank, out]
    magnitude: Tensor

    def bind(self, layer: Any, device: torch.device, dtype: torch.dtype) -> Delta:
        weight, update = _dense(layer, dtype).to(device).float(), self.up.to(device).T @ self.down.to(device)
        # A row's squared length is a quadratic in the scale, which each request chooses.
        constant, linear, quadratic = weight.square().sum(1), 2 * (weight * update).sum(1), update.square().sum(1)
        down, up, magnitude = self.down.to(device, dtype), self.up.to(device, dtype), self.magnitude.to(device)
        bias = 0 if layer.bias is None else layer.bias.to(device, dtype)

        def delta(x: Tensor, y: Tensor, scales: Tensor) -> Tensor:
            scale = scales.float()
            gain = magnitude * (constant + scale * (linear + scale * quadratic)).rsqrt()
            change = (gain - 1) * (y - bias) + gain * scale * (F.linear(x, down) @ up)
            return torch.where(scales == 0, 0, change).to(y.dtype)  # other requests' tokens have the scale 0

        return delta


Variant = Lokr | BiasedLora | Dora


def is_plain(weight: Tensor) -> bool:
    """Whether the tensor holds the layer's values, in the dtype that the layer computes in."""
    return type(weight) in (Tensor, nn.Parameter) and weight.is_floating_point() and weight.itemsize > 1


def _dense(layer: Any, dtype: torch.dtype) -> Tensor:
    """The layer's weight as [out, in], on the device where it is now."""
    if is_plain(layer.weight):
        return layer.weight.to_dense()  # from oneDNN's layout
    bias, layer.bias = layer.bias, None
    try:  # only a quantized layer's own code knows its format
        return layer.forward(torch.eye(layer.in_features, device=layer.weight.device, dtype=dtype)).T
    finally:
        layer.bias = bias
