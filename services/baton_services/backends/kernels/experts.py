# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The kernels of `fused_experts.py`, which describes pairs and rows. All tensors are contiguous."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_SORT_BLOCK = 4096
_COMBINE_VALUES = 2048  # for each program
_GROUP = tl.constexpr(8)  # tiles of rows that pass over a weight together, so that it is read from the L2 cache


@triton.jit(do_not_specialize=["count", "first"])
def sort_kernel(chosen, pairs, ends, count, first, BLOCK: tl.constexpr):
    """A stable counting sort, with a program for each held expert."""
    expert = first + tl.program_id(0)
    row = 0
    for start in range(0, count, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        experts = tl.load(chosen + pair, pair < count, other=-1)
        row += tl.sum(((experts >= first) & (experts < expert)).to(tl.int32))
    for start in range(0, count, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        own = tl.load(chosen + pair, pair < count, other=-1) == expert
        tl.store(pairs + row + tl.cumsum(own.to(tl.int32), 0) - 1, pair, own)
        row += tl.sum(own.to(tl.int32))
    tl.store(ends + tl.program_id(0), row)


@triton.jit
def product_kernel(
    x,  # [tokens, DEPTH] in the first product, [rows, DEPTH] in the second
    x_scale,  # for each row of x, if that is fp8
    stack,  # [HELD, COLUMNS, DEPTH]
    scale,  # [HELD, COLUMNS], if the stack has 8 bits
    pairs,
    ends,
    weights,  # the routing weights in the second product, None in the first
    out,  # [rows, COLUMNS / 2] in the first product, [pairs, COLUMNS] in the second
    TOP_K: tl.constexpr,
    HELD: tl.constexpr,
    HELD_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INTERPRETED: tl.constexpr,
):
    """A tile has rows of one expert. Only the device knows how many tiles there are, so the programs take turns."""
    experts = tl.arange(0, HELD_BLOCK)
    row_ends = tl.load(ends + experts, experts < HELD, other=0)
    row_starts = tl.load(ends + experts - 1, (experts > 0) & (experts < HELD), other=0)
    tile_counts = (row_ends - row_starts + BLOCK_M - 1) // BLOCK_M
    tile_ends = tl.cumsum(tile_counts, 0)
    tiles_m = tl.sum(tile_counts)
    tiles_n = (COLUMNS + BLOCK_N - 1) // BLOCK_N
    group_tiles = tiles_n * _GROUP

    for tile in range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0)):
        group_start = tile // group_tiles * _GROUP
        group_size = tl.minimum(tiles_m - group_start, _GROUP)
        tile_m = group_start + tile % group_tiles % group_size
        tile_n = tile % group_tiles // group_size
        expert = tl.sum((tile_ends <= tile_m).to(tl.int32))
        starts = row_starts + (tile_m - tile_ends + tile_counts) * BLOCK_M
        rows = tl.sum(tl.where(experts == expert, starts, 0)) + tl.arange(0, BLOCK_M)
        end = tl.sum(tl.where(experts == expert, row_ends, 0))

        # Past an edge a tile repeats the last row or column, so that the loop's loads need no mask.
        read_rows = tl.minimum(rows, end - 1).to(tl.int64)
        pair = tl.load(pairs + read_rows).to(tl.int64)
        columns = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
        stack_rows = tl.minimum(columns, COLUMNS - 1)
        if weights is None:
            read_rows = pair // TOP_K
            stack_rows = stack_rows // 2 + stack_rows % 2 * (COLUMNS // 2)  # each value beside its gate
        stack_rows = expert.to(tl.int64) * COLUMNS + stack_rows

        y = _dot_rows(x + read_rows * DEPTH, stack + stack_rows * DEPTH, DEPTH, BLOCK_K, INTERPRETED)
        if x_scale is not None:
            y *= tl.load(x_scale + read_rows)[:, None]
        if scale is not None:
            y *= tl.load(scale + stack_rows)[None, :]

        if weights is None:
            value, gate = tl.split(tl.reshape(y, BLOCK_M, BLOCK_N // 2, 2))
            inner = tile_n * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
            places = out + rows.to(tl.int64)[:, None] * (COLUMNS // 2) + inner[None, :]
            tl.store(places, value * gate * tl.sigmoid(gate), (rows < end)[:, None] & (inner < COLUMNS // 2)[None, :])
        else:
            y *= tl.load(weights + pair).to(tl.float32)[:, None]
            places = out + pair[:, None] * COLUMNS + columns[None, :]
            tl.store(places, y, (rows < end)[:, None] & (columns < COLUMNS)[None, :])


@triton.jit
def _dot_rows(left, right, DEPTH: tl.constexpr, BLOCK_K: tl.constexpr, INTERPRETED: tl.constexpr):
    """float32 [m, n], from pointers to m and to n rows. The right ones are widened to the dtype of the left."""
    k = tl.arange(0, BLOCK_K)
    left = left[:, None] + k[None, :]
    right = right[None, :] + k[:, None]
    y = tl.zeros((left.shape[0], right.shape[1]), tl.float32)
    for start in range(0, DEPTH, BLOCK_K):
        if DEPTH % BLOCK_K == 0:
            a = tl.load(left)
            b = tl.load(right)
        else:
            a = tl.load(left, k[None, :] < DEPTH - start, other=0.0)
            b = tl.load(right, k[:, None] < DEPTH - start, other=0.0)
        if INTERPRETED:  # the interpreter cannot multiply bfloat16
            a = a.to(tl.float32)
        y = tl.dot(a, b.to(a.dtype), y, input_precision="ieee")
        left += BLOCK_K
        right += BLOCK_K
    return y


@triton.jit(do_not_specialize=["tokens", "first"])
def combine_kernel(
    outputs,
    chosen,
    total,
    combined,
    tokens,
    first,
    HELD: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    inside = (token < tokens) & (columns < WIDTH)
    y = tl.load(total + token * WIDTH + columns, inside).to(tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        expert = tl.load(chosen + pair, token < tokens) - first
        held = (expert >= 0) & (expert < HELD)
        y += tl.load(outputs + pair * WIDTH + columns, inside & held, other=0.0).to(tl.float32)
    tl.store(combined + token * WIDTH + columns, y, inside)


def sort_pairs(chosen: Tensor, first: int, pairs: Tensor, ends: Tensor) -> None:
    block = 512 if len(pairs) <= 512 else _SORT_BLOCK
    sort_kernel[(len(ends),)](chosen, pairs, ends, len(pairs), first, BLOCK=block, num_warps=8)


def tiling(tokens: int, x_bytes: int, weight_bytes: int) -> dict[str, Any]:
    """The product's tile and launch options, for operands with values of these sizes."""
    if tokens <= 128:  # bound by reading the weights: narrow tiles, so that one expert alone fills the device
        return {"BLOCK_M": 16, "BLOCK_N": 32, "BLOCK_K": 512 // x_bytes, "num_warps": 2, "num_stages": 3}
    if tokens <= 1024 or x_bytes == 4:
        return {"BLOCK_M": 64, "BLOCK_N": 128, "BLOCK_K": 128 // x_bytes, "num_warps": 4, "num_stages": 4}
    return {"BLOCK_M": 128, "BLOCK_N": 256, "BLOCK_K": 128 // x_bytes, "num_warps": 8, "num_stages": 4}


def multiply(
    x: Tensor,
    x_scale: Tensor | None,
    stack: Tensor,
    scale: Tensor | None,
    pairs: Tensor,
    ends: Tensor,
    weights: Tensor | None,
    top_k: int,
    out: Tensor,
) -> None:
    held, columns, depth = stack.shape
    options = tiling(len(pairs) // top_k, x.itemsize, stack.itemsize)
    processors = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 1
    sizes = {"TOP_K": top_k, "HELD": held, "HELD_BLOCK": triton.next_power_of_2(held), "COLUMNS": columns}
    product_kernel[(processors * 8 // options["num_warps"],)](
        x, x_scale, stack, scale, pairs, ends, weights, out, DEPTH=depth, INTERPRETED=x.is_cpu, **sizes, **options
    )


def combine_pairs(outputs: Tensor, chosen: Tensor, total: Tensor, first: int, held: int, combined: Tensor) -> None:
    tokens, width = total.shape
    block_n = min(triton.next_power_of_2(width), _COMBINE_VALUES)
    block_m = _COMBINE_VALUES // block_n
    grid = triton.cdiv(tokens, block_m), triton.cdiv(width, block_n)
    combine_kernel[grid](
        outputs, chosen, total, combined, tokens, first, held, chosen.shape[1], width, block_m, block_n
    )
