"""A rank's routed experts in four launches (six in fp8), as torch operations around `kernels/experts.py`.

A pair is a token and one of its chosen experts. `sort_pairs` gives a row to each pair whose expert this rank holds. The
buffers have room for all the pairs, so no shape depends on the routing, but only those rows are written and read.
On the meta device the operations need no Triton.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from baton_services.backends.fp8 import quantize_rows

# The products have a kernel for passes of up to each of these sizes, and one for longer ones.
NARROW_TOKENS, MEDIUM_TOKENS = 128, 1024


def _kernels() -> Any:
    from baton_services.backends.kernels import experts

    return experts


def fused_experts(
    x: Tensor, chosen: Tensor, weights: Tensor, total: Tensor, gate_and_up: Tensor, down: Tensor, first: int
) -> Tensor:
    """Returns `total` plus the weighted outputs of the stacked experts, whose numbers start at `first`."""
    chosen, held, top_k = chosen.contiguous(), len(down), chosen.shape[1]
    pairs, ends = sort_pairs(chosen, first, held)
    inner = experts_up(*_operands(x.contiguous(), gate_and_up), pairs, ends, top_k, x.dtype)
    outputs = experts_down(*_operands(inner, down, ends), pairs, ends, weights.contiguous())
    return combine_pairs(outputs, chosen, total.contiguous(), first, held)


def _operands(x: Tensor, stack: Any, ends: Tensor | None = None) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
    """The values and the row scales of a product's input, and the values and the scales of its weights."""
    if not hasattr(stack, "qdata"):
        return x, None, stack, None
    if getattr(stack, "native", False):
        return *quantize_rows(x, ends), stack.qdata, stack.scale
    return x, None, stack.qdata, stack.scale


@custom_op("baton::sort_pairs", mutates_args=())
def sort_pairs(chosen: Tensor, first: int, held: int) -> tuple[Tensor, Tensor]:
    """Each row's index into the flattened `chosen`, and the row at which each held expert's rows end."""
    pairs, ends = _empty_order(chosen, first, held)
    _kernels().sort_pairs(chosen, first, pairs, ends)
    return pairs, ends


@sort_pairs.register_fake
def _empty_order(chosen: Tensor, first: int, held: int) -> tuple[Tensor, Tensor]:
    return chosen.new_empty(chosen.numel(), dtype=torch.int32), chosen.new_empty(held, dtype=torch.int32)


@custom_op("baton::experts_up", mutates_args=())
def experts_up(
    x: Tensor,
    x_scale: Tensor | None,
    stack: Tensor,
    scale: Tensor | None,
    pairs: Tensor,
    ends: Tensor,
    top_k: int,
    dtype: torch.dtype,
) -> Tensor:
    """[rows, inner]: the SwiGLU of each row's token times its expert's first weight. x: [tokens, width]."""
    inner = _empty_inner(x, x_scale, stack, scale, pairs, ends, top_k, dtype)
    _kernels().multiply(x, x_scale, stack, scale, pairs, ends, None, top_k, inner)
    return inner


@experts_up.register_fake
def _empty_inner(
    x: Tensor, x_scale: Any, stack: Tensor, scale: Any, pairs: Tensor, ends: Tensor, top_k: int, dtype: torch.dtype
) -> Tensor:
    return x.new_empty(pairs.shape[0], stack.shape[1] // 2, dtype=dtype)


@custom_op("baton::experts_down", mutates_args=())
def experts_down(
    inner: Tensor,
    inner_scale: Tensor | None,
    stack: Tensor,
    scale: Tensor | None,
    pairs: Tensor,
    ends: Tensor,
    weights: Tensor,
) -> Tensor:
    """[pairs, width]: each row times its expert's second weight and its routing weight, back in its pair's place."""
    outputs = _empty_outputs(inner, inner_scale, stack, scale, pairs, ends, weights)
    _kernels().multiply(inner, inner_scale, stack, scale, pairs, ends, weights, weights.shape[1], outputs)
    return outputs


@experts_down.register_fake
def _empty_outputs(
    inner: Tensor, inner_scale: Any, stack: Tensor, scale: Any, pairs: Tensor, ends: Tensor, weights: Tensor
) -> Tensor:
    return weights.new_empty(pairs.shape[0], stack.shape[1])


@custom_op("baton::combine_pairs", mutates_args=())
def combine_pairs(outputs: Tensor, chosen: Tensor, total: Tensor, first: int, held: int) -> Tensor:
    """[tokens, width]: `total` plus the outputs of each token's held experts, added in the order of `chosen`."""
    combined = torch.empty_like(total)
    _kernels().combine_pairs(outputs, chosen, total, first, held, combined)
    return combined


@combine_pairs.register_fake
def _empty_sum(outputs: Tensor, chosen: Tensor, total: Tensor, first: int, held: int) -> Tensor:
    return torch.empty_like(total)
