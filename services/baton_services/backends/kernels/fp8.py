# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Rounds activations to float8_e4m3 in one pass, with a scale for each row."""

import triton
import triton.language as tl
from torch import Tensor

_VALUES = 4096  # that a program takes at a time, unless a row has more
_PROGRAMS = 2048


@triton.jit(do_not_specialize=["rows"])
def quantize_kernel(
    x,
    values,
    scales,
    rows,
    ends,  # if it is given, its last entry replaces `rows`
    LAST: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INTERPRETED: tl.constexpr,
):
    if ends is not None:
        rows = tl.load(ends + LAST)
    columns = tl.arange(0, BLOCK_N)[None, :]
    for start in range(tl.program_id(0) * BLOCK_M, rows, tl.num_programs(0) * BLOCK_M):
        row = (start + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
        inside = (row < rows) & (columns < WIDTH)
        y = tl.load(x + row * WIDTH + columns, inside, other=0.0).to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(y), 1, keep_dims=True), 1e-12) / 448.0
        y = y / scale
        if INTERPRETED:  # the interpreter's cast drops a carry, so a float32 sum rounds to 3 bits beforehand
            power = (y.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
            large = tl.maximum(power, 2.0**-6) * (3 << 19)
            y = y + large - large
        tl.store(values + row * WIDTH + columns, y, inside)
        tl.store(scales + row, scale, row < rows)


def quantize_rows(x: Tensor, ends: Tensor | None, values: Tensor, scales: Tensor) -> None:
    rows, width = x.shape
    block_n = triton.next_power_of_2(width)
    block_m = max(1, _VALUES // block_n)
    last = 0 if ends is None else len(ends) - 1
    quantize_kernel[(min(triton.cdiv(rows, block_m), _PROGRAMS),)](
        x, values, scales, rows, ends, last, width, block_m, block_n, x.is_cpu, num_warps=8
    )
