# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The kernels of `fused_experts.py`, which describes pairs and rows. All tensors are contiguous."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_services.backends import int4
from baton_services.backends.fused_experts import MEDIUM_TOKENS, NARROW_TOKENS

_SORT_BLOCK = 4096
_COMBINE_VALUES = 2048  # for each program
_HALF = tl.constexpr(int4.GROUP // 2)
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
    stack,  # [HELD, COLUMNS, DEPTH], or the bytes of an `Int4Weight` of that shape
    scale,  # [HELD, COLUMNS, SCALES], if the stack is quantized
    pairs,
    ends,
    weights,  # the routing weights in the second product, None in the first
    out,  # [rows, COLUMNS / 2] in the first product, [pairs, COLUMNS] in the second
    TOP_K: tl.constexpr,
    HELD: tl.constexpr,
    HELD_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SCALES: tl.constexpr,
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

        left = x + read_rows * DEPTH
        if stack.dtype.element_ty == tl.uint8:
            y = _dot_int4(
                left, stack + stack_rows * SCALES * _HALF, scale + stack_rows * SCALES * 2, DEPTH, INTERPRETED
            )
        elif SCALES > 1:
            right, scales = stack + stack_rows * DEPTH, scale + stack_rows * SCALES
            y = _dot_groups(left, right, scales, DEPTH // SCALES, SCALES, BLOCK_K, INTERPRETED)
        else:
            y = _dot_rows(left, stack + stack_rows * DEPTH, DEPTH, BLOCK_K, INTERPRETED)
            if scale is not None:
                y *= tl.load(scale + stack_rows)[None, :]
        if x_scale is not None:
            y *= tl.load(x_scale + read_rows)[:, None]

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


@triton.jit
def _dot_groups(
    left, right, scales, WIDTH: tl.constexpr, GROUPS: tl.constexpr, BLOCK_K: tl.constexpr, INTERPRETED: tl.constexpr
):
    """Like `_dot_rows`, where each WIDTH values of a right row have a scale. A step stays within one group."""
    k = tl.arange(0, BLOCK_K)
    steps: tl.constexpr = (WIDTH + BLOCK_K - 1) // BLOCK_K
    y = tl.zeros((left.shape[0], right.shape[0]), tl.float32)
    for step in range(GROUPS * steps):
        group, within = step // steps, step % steps * BLOCK_K + k
        a = tl.load(left[:, None] + group * WIDTH + within[None, :], within[None, :] < WIDTH, other=0.0)
        b = tl.load(right[None, :] + group * WIDTH + within[:, None], within[:, None] < WIDTH, other=0.0)
        if INTERPRETED:
            a = a.to(tl.float32)
        b = b.to(tl.float32) * tl.load(scales + group)[None, :]
        y = tl.dot(a, b.to(a.dtype), y, input_precision="ieee")
    return y


@triton.jit
def _dot_int4(left, right, scales, DEPTH: tl.constexpr, INTERPRETED: tl.constexpr):
    """Like `_dot_rows`, for the rows of an `Int4Weight`. A step takes one group, in its two halves."""
    k = tl.arange(0, _HALF)
    y = tl.zeros((left.shape[0], right.shape[0]), tl.float32)
    for group in range((DEPTH + 2 * _HALF - 1) // (2 * _HALF)):
        pairs = tl.load(right[None, :] + group * _HALF + k[:, None])
        step = tl.load(scales + 2 * group).to(tl.float32)[None, :]
        least = tl.load(scales + 2 * group + 1).to(tl.float32)[None, :]
        for half in tl.static_range(2):
            columns = (2 * group + half) * _HALF + k[None, :]
            a = tl.load(left[:, None] + columns, columns < DEPTH, other=0.0)
            if INTERPRETED:
                a = a.to(tl.float32)
            b = ((pairs >> 4 * half) & 15).to(tl.float32) * step + least
            y = tl.dot(a, b.to(a.dtype), y, input_precision="ieee")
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
    block = _SORT_BLOCK // 4 if len(chosen) <= NARROW_TOKENS else _SORT_BLOCK
    sort_kernel[(len(ends),)](chosen, pairs, ends, len(pairs), first, BLOCK=block, num_warps=8)


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth_bytes: int  # of a row of x
    warps: int
    stages: int
    programs: int  # for each multiprocessor


NARROW = Tiling(16, 32, 512, 4, 3, 4)  # for reading weights: one expert alone has a tile for every multiprocessor
MEDIUM = Tiling(64, 128, 128, 4, 4, 2)
WIDE = Tiling(128, 256, 128, 8, 4, 1)  # it needs the shared memory of a Hopper or a data-centre Blackwell


def tiling_for(x: Tensor, tokens: int) -> Tiling:
    if x.is_cpu:  # the interpreter's time goes with the number of tiles
        return WIDE
    if tokens <= NARROW_TOKENS:
        return NARROW
    if tokens <= MEDIUM_TOKENS or x.itemsize == 4 or torch.cuda.get_device_capability(x.device)[0] not in (9, 10):
        return MEDIUM
    return WIDE


def product_constants(
    stack_shape: Sequence[int], top_k: int, x_bytes: int, tiling: Tiling, scales: int = 1
) -> dict[str, int]:
    held, columns, depth = stack_shape
    block_k = tiling.depth_bytes // x_bytes
    if scales > 1:
        block_k = min(block_k, max(16, triton.next_power_of_2(depth // scales)))  # `tl.dot` takes no less than 16
    return {
        "TOP_K": top_k,
        "HELD": held,
        "HELD_BLOCK": triton.next_power_of_2(held),
        "COLUMNS": columns,
        "DEPTH": depth,
        "SCALES": scales,
        "BLOCK_M": tiling.rows,
        "BLOCK_N": tiling.columns,
        "BLOCK_K": block_k,
    }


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
    tiling = tiling_for(x, len(pairs) // top_k)
    processors = 1 if x.is_cpu else torch.cuda.get_device_properties(x.device).multi_processor_count
    shape, scales = (*stack.shape[:2], x.shape[1]), 1 if scale is None else scale.shape[2]
    product_kernel[(processors * tiling.programs,)](
        *(x, x_scale, stack, scale, pairs, ends, weights, out),
        **product_constants(shape, top_k, x.itemsize, tiling, scales),
        INTERPRETED=x.is_cpu,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


def combine_pairs(outputs: Tensor, chosen: Tensor, total: Tensor, first: int, held: int, combined: Tensor) -> None:
    tokens, width = total.shape
    block_n = min(triton.next_power_of_2(width), _COMBINE_VALUES)
    block_m = _COMBINE_VALUES // block_n
    grid = triton.cdiv(tokens, block_m), triton.cdiv(width, block_n)
    combine_kernel[grid](
        outputs, chosen, total, combined, tokens, first, held, chosen.shape[1], width, block_m, block_n
    )
