"""The paged attention kernel in Triton's interpreter, and compiled for Hopper."""

import pytest
import torch

from baton_services.backends import attention
from baton_services.backends.attention import TRITON, attend_through
from baton_services.backends.checked import PLAIN
from baton_services.backends.kernels import paged_attention as kernel
from baton_services.kv.forward_batch import Span, pack
from baton_services.kv.row import BLOCK_SIZE, Row, blocks_for
from baton_services.models.interfaces import AttentionParams
from tests.support.dense_attention import dense_attention
from tests.support.kernels import HOPPER_SHARED_BYTES, compile_for_hopper

CASES = {  # heads, kv heads, d, how it weighs
    "grouped": (8, 2, 128, AttentionParams()),
    "odd sizes": (3, 1, 24, AttentionParams(scale=0.4)),
    "narrow and ungrouped": (2, 2, 8, AttentionParams()),
    "a group of two tiles": (18, 1, 16, AttentionParams()),
    "wide": (2, 1, 512, AttentionParams()),
    "window": (2, 1, 16, AttentionParams(window=70)),
    "softcap": (2, 1, 16, AttentionParams(softcap=0.7)),
    "sinks": (4, 2, 16, AttentionParams(window=5, sinks=torch.tensor([-200.0, 0.5, 3, 200]))),
}


def scattered(extents, kv_heads, d, dtype):
    """A batch of these (start, stop), and a state in which only the tokens before them are written."""
    torch.manual_seed(0)
    free = torch.randperm(sum(blocks_for(stop) for _, stop in extents) + 2).tolist()
    state, spans = torch.full((1, 2, len(free) * BLOCK_SIZE, kv_heads, d), torch.nan, dtype=dtype), []
    for start, stop in extents:
        row = Row([0] * stop)
        row.block_table = [free.pop() for _ in range(blocks_for(stop))]
        state[0, :, [row.slot(index) for index in range(start)]] = torch.randn(2, start, kv_heads, d).to(dtype)
        spans.append(Span(row, start, stop))
    return pack(spans), state


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [*((name, torch.float32, 2e-5) for name in CASES), ("grouped", torch.float16, 4e-3)],
)
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # the sink of 200, which rightly takes all the weight
def test_the_kernel_equals_the_plain_path_and_the_definition(monkeypatch, name, dtype, tolerance):
    monkeypatch.setattr(attention, "_PROGRAMS_PER_PROCESSOR", 0)  # the fewest splits, since the interpreter is slow
    heads, kv_heads, d, params = CASES[name]
    batch, state = scattered([(0, 1), (16, 17), (299, 300), (20, 25)], kv_heads, d, dtype)
    queries = 2 * torch.randn(heads, 8, d).to(dtype).transpose(0, 1)
    keys, values = torch.randn(2, 8, kv_heads, d).to(dtype)
    plain = attend_through(PLAIN, batch, state.clone(), [params])(0, queries, keys, values)
    fast = attend_through(TRITON, batch, state, [params])(0, queries, keys, values)
    torch.testing.assert_close(fast, plain, atol=tolerance, rtol=0)
    tables = batch.block_tables, batch.table_starts[:3], batch.lengths[:3]
    weighing = params.scale or d**-0.5, params.window, params.softcap, params.sinks
    dense = dense_attention(queries[:3], state[0], *tables, BLOCK_SIZE, None, *weighing)
    torch.testing.assert_close(fast[:3], dense, atol=tolerance, rtol=0)


@pytest.mark.parametrize("splits", [1, 3, kernel.MAX_SPLITS])
def test_any_number_of_splits_gives_the_same(splits):
    batch, state = scattered([(200, 200)], 1, 16, torch.float32)
    tables = batch.block_tables, batch.table_starts, batch.lengths
    arguments = 30 * torch.randn(1, 2, 16), state[0], *tables, BLOCK_SIZE, splits, 1.0, None, None, None
    torch.testing.assert_close(kernel.paged_attention(*arguments), dense_attention(*arguments), atol=1e-4, rtol=0)


def test_it_compiles_for_hopper_at_the_real_sizes(tmp_path):
    kernels = []
    # HunyuanImage-3 on four ranks, and the widest heads of a language model, with every option.
    for heads, kv_heads, d, options in ((8, 2, 128, False), (8, 1, 512, True)):
        attending, merging = kernel.constants_for(heads, kv_heads, d, 2, BLOCK_SIZE, options)
        splits = {"partials": "*fp32", "log_sums": "*fp32"}
        types = dict.fromkeys(["queries", "keys", "values"], "*bf16")
        types |= dict.fromkeys(["block_tables", "table_starts", "lengths"], "*i64") | splits
        types |= {"scale": "fp32", "softcap": "fp32", "window": "i32", "splits": "i32"}
        kernels.append((f"{kernel.__name__}:attend_in_splits", types, attending, kernel.LAUNCH_OPTIONS))
        types = splits | {"sinks": "*bf16", "outputs": "*bf16", "splits": "i32"}
        merging |= {} if options else {"sinks": None}
        kernels.append((f"{kernel.__name__}:merge_splits", types, merging, kernel.LAUNCH_OPTIONS))
    built = compile_for_hopper(tmp_path, kernels)
    assert all(each["shared_bytes"] <= HOPPER_SHARED_BYTES for each in built)
    assert all("mma.sync" in each["ptx"] for each in built[::2])  # the products use the tensor cores
