"""Float32 linear layers whose weights float16 can hold, as it can those of a bfloat16 checkpoint.

They still compute in float32. A decode step on a CPU waits for memory, and FBGEMM reads half as much of it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_CHECKED_ROWS = 1024  # at a time, which bounds the check's memory


def fits_float16(weight: Tensor) -> bool:
    """Values below 2 ** -17 lose bits. All of them together may lose as much as rounding to float32 does."""
    if weight.dtype != torch.float32 or "x86" not in torch.backends.quantized.supported_engines:
        return False
    return all((part.half().float() - part).norm() <= 2**-24 * part.norm() for part in weight.split(_CHECKED_ROWS))


class _Product:
    """One product for layers that read the same tensor, such as q, k and v. Each call of FBGEMM has a fixed cost."""

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> None:
        self._widths = [len(weight) for weight in weights]
        bias = None
        if any(own is not None for own in biases):
            pairs = zip(weights, biases, strict=True)
            bias = torch.cat([weight.new_zeros(len(weight)) if own is None else own for weight, own in pairs])
        weight = torch.cat(list(weights)) if len(weights) > 1 else weights[0].contiguous()
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.detach(), bias)
        self._multiply = torch.ops.quantized.linear_dynamic_fp16.default._op  # its wrapper takes a tenth of a step
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}  # for that input, until their layers are called

    def output(self, number: int, x: Tensor) -> Tensor:
        if len(self._widths) == 1:
            return self._multiply(x, self._packed)
        if x is not self._input or number not in self._outputs:
            self._outputs = dict(enumerate(self._multiply(x, self._packed).split_with_sizes(self._widths, -1)))
        output = self._outputs.pop(number)
        self._input = x if self._outputs else None
        return output.contiguous()


class HalfPacked(nn.Module):
    def __init__(self, product: _Product, number: int, like: Tensor) -> None:
        super().__init__()
        self._product, self._number = product, number
        self.weight = like.new_full((), torch.nan).expand(like.shape)  # for its shape

    def forward(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], len(self.weight))
        return self._product.output(self._number, x)


def half_packed(weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[HalfPacked]:
    """Layers for weights [out, in] that all get the same input."""
    product = _Product(weights, biases)
    return [HalfPacked(product, number, weight) for number, weight in enumerate(weights)]
