# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Attention of one query token for each row, which reads the row's blocks where they lie.

A row's keys are cut into splits, so that one long row still fills the GPU. The first kernel attends within each split,
and the second weighs the splits against each other. The grids depend on no length, so a CUDA graph can hold them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_SPLITS = 64
LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 2}
_QUERY_TILE = 16  # the fewest rows that `tl.dot` takes
_TILE_BYTES = 16 << 10  # of keys, in one turn of the loop
_NO_WINDOW = 1 << 30


# The tables start anywhere in their tensor, and the numbers vary. Neither may cause a compilation during a request.
@triton.jit(
    do_not_specialize=["window", "splits"], do_not_specialize_on_alignment=["block_tables", "table_starts", "lengths"]
)
def attend_in_splits(
    queries,  # [rows, heads, d]
    keys,  # [slots, kv heads, d]
    values,
    block_tables,
    table_starts,  # [rows]
    lengths,  # [rows]
    partials,  # [rows, heads, splits, d]: each split's own attention
    log_sums,  # [rows, heads, splits]: the log of its softmax's denominator
    scale,
    softcap,
    window,
    splits,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each KV head
    D: tl.constexpr,
    PADDED_D: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    CAPS: tl.constexpr,
):
    row, split = tl.program_id(0), tl.program_id(2)
    kv_head = tl.program_id(1) % KV_HEADS
    members = tl.program_id(1) // KV_HEADS * QUERY_TILE + tl.arange(0, QUERY_TILE)
    heads = (row * KV_HEADS + kv_head) * GROUP + members
    channels = tl.arange(0, PADDED_D)
    is_query = (members < GROUP)[:, None] & (channels < D)[None, :]
    query = tl.load(queries + heads[:, None] * D + channels[None, :], mask=is_query, other=0.0)

    table = block_tables + tl.load(table_starts + row)
    length = tl.load(lengths + row).to(tl.int32)
    oldest = tl.maximum(length - window, 0)
    share = tl.cdiv(length - oldest, splits * KEY_TILE) * KEY_TILE
    start = oldest + split * share
    stop = tl.minimum(start + share, length)

    peak = tl.full([QUERY_TILE], float("-inf"), tl.float32)
    total = tl.zeros([QUERY_TILE], tl.float32)
    output = tl.zeros([QUERY_TILE, PADDED_D], tl.float32)
    for first in range(start, stop, KEY_TILE):
        positions = first + tl.arange(0, KEY_TILE)
        is_seen = positions < stop
        slots = tl.load(table + positions // BLOCK_SIZE, mask=is_seen, other=0) * BLOCK_SIZE + positions % BLOCK_SIZE
        offsets = (slots * KV_HEADS + kv_head)[:, None] * D + channels[None, :]
        is_written = is_seen[:, None] & (channels < D)[None, :]  # the rest may hold NaN, so it is never loaded
        key = tl.load(keys + offsets, mask=is_written, other=0.0)
        value = tl.load(values + offsets, mask=is_written, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if CAPS:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp(peak - new_peak)
        weights = tl.exp(scores - new_peak[:, None])
        total = total * decay + tl.sum(weights, 1)
        output = output * decay[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1.0)  # only an empty split has less, and its log sum stays -inf
    places = heads * splits + split
    tl.store(partials + places[:, None] * D + channels[None, :], output / total[:, None], mask=is_query)
    tl.store(log_sums + places, peak + tl.log(total), mask=members < GROUP)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    partials,
    log_sums,
    sinks,  # [heads], or None
    outputs,  # [rows, heads, d]
    splits,
    D: tl.constexpr,
    PADDED_D: tl.constexpr,
    PADDED_SPLITS: tl.constexpr,
):
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    channels = tl.arange(0, PADDED_D)
    is_split = tl.arange(0, PADDED_SPLITS) < splits
    places = head * splits + tl.arange(0, PADDED_SPLITS)
    log_sum = tl.load(log_sums + places, mask=is_split, other=float("-inf"))
    peak = tl.max(log_sum, 0)
    weights = tl.exp(log_sum - peak)
    total = tl.sum(weights, 0)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + tl.program_id(1)).to(tl.float32) - peak)
    is_partial = is_split[:, None] & (channels < D)[None, :]
    partial = tl.load(partials + places[:, None] * D + channels[None, :], mask=is_partial, other=0.0)
    output = tl.sum(partial * weights[:, None], 0) / total
    tl.store(outputs + head * D + channels, output.to(outputs.dtype.element_ty), mask=channels < D)


def constants_for(
    heads: int, kv_heads: int, d: int, itemsize: int, block_size: int, caps: bool
) -> tuple[dict[str, int], dict[str, int]]:
    """The compile-time arguments of `attend_in_splits` and of `merge_splits`."""
    padded_d = max(16, triton.next_power_of_2(d))
    channels = {"D": d, "PADDED_D": padded_d}
    tiles = {"QUERY_TILE": _QUERY_TILE, "KEY_TILE": max(16, min(64, _TILE_BYTES // (padded_d * itemsize)))}
    layout = {"KV_HEADS": kv_heads, "GROUP": heads // kv_heads, "BLOCK_SIZE": block_size}
    return channels | tiles | layout | {"CAPS": caps}, channels | {"PADDED_SPLITS": MAX_SPLITS}


@torch.library.custom_op("baton::paged_attention", mutates_args=())
def paged_attention(
    queries: Tensor,
    state: Tensor,
    block_tables: Tensor,
    table_starts: Tensor,
    lengths: Tensor,
    block_size: int,
    splits: int,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """queries: [rows, heads, d]; state: one layer's contiguous [2, slots, kv heads, d]. The tables are int64."""
    queries = queries.contiguous()
    rows, heads, d = queries.shape
    kv_heads = state.shape[2]
    attending, merging = constants_for(heads, kv_heads, d, state.itemsize, block_size, bool(softcap))
    partials = queries.new_empty(rows, heads, splits, d, dtype=torch.float32)
    log_sums = queries.new_empty(rows, heads, splits, dtype=torch.float32)
    outputs = torch.empty_like(queries)
    tensors = queries, state[0], state[1], block_tables, table_starts, lengths, partials, log_sums
    scalars = scale, softcap or 0.0, window or _NO_WINDOW, splits
    grid = rows, kv_heads * triton.cdiv(heads // kv_heads, _QUERY_TILE), splits
    attend_in_splits[grid](*tensors, *scalars, **attending, **LAUNCH_OPTIONS)
    merge_splits[rows, heads](partials, log_sums, sinks, outputs, splits, **merging, **LAUNCH_OPTIONS)
    return outputs


@paged_attention.register_fake
def _(queries: Tensor, *_: object) -> Tensor:
    return queries.new_empty(queries.shape)
