"""The experts' Triton kernels: run in the interpreter, built for Hopper, and counted on the meta device."""

import re

import pytest
import torch
from structlog.testing import capture_logs
from torch import nn

from baton_services.backends import fp8, int4, int8
from baton_services.backends import fused_experts as operations
from baton_services.backends.checked import Backends
from baton_services.backends.experts import Experts, choose_experts
from baton_services.backends.kernels import experts as kernels
from baton_services.backends.quantized import QuantizedWeight
from baton_services.parallel.ranks import Ranks
from tests.benchmarks import expert_traffic
from tests.support import kernels as hopper
from tests.support.counting import Counting

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs the kernels on a GPU")
WIDTH, INNER, COUNT, TOP_K = 80, 48, 6, 3  # no tile divides them


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.inference_mode():
        torch.manual_seed(0)
        yield


def random_experts(dtype=torch.float32, ranks=(1, 2), quantized=lambda weight: weight, width=WIDTH):
    experts = Experts(width, INNER, COUNT, Ranks(*ranks))
    for name, stack in list(experts.named_parameters()):
        values = torch.randn(stack.shape) * (0.5 + torch.rand(*stack.shape[:2], 1)) / stack.shape[2] ** 0.5
        setattr(experts, name, nn.Parameter(quantized(values.to(dtype)), requires_grad=False))
    experts.fused = True
    return experts


def random_inputs(tokens, dtype=torch.float32, width=WIDTH):
    scores, chosen = torch.randn(tokens, COUNT).topk(TOP_K)
    x, total = torch.randn(2, tokens, width).to(dtype)
    return x, chosen, scores.softmax(-1).to(dtype), total / 8


def in_groups(weight, columns):
    rows = fp8.quantized(weight.unflatten(-1, (-1, columns)))
    return QuantizedWeight(rows.qdata.flatten(-2), rows.scale.flatten(-2), weight.dtype)


def dense(weight):
    if isinstance(weight, QuantizedWeight):
        return weight.widened(torch.float32).double()
    return weight.qdata.double() * weight.scale if hasattr(weight, "qdata") else weight.double()


def by_definition(experts, x, chosen, weights, total, rounded=lambda row: row):
    """Pair by pair, in float64."""
    up, down = map(dense, experts.parameters())
    result = total.double()
    for token, row in enumerate(chosen.tolist()):
        for expert, weight in zip(row, weights[token].tolist(), strict=True):
            if expert in experts.own:
                value, gate = (up[expert - experts.first] @ rounded(x[token].double())).chunk(2)
                result[token] += weight * down[expert - experts.first] @ rounded(value * gate * gate.sigmoid())
    return result


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("tiling", "tokens", "ranks", "width"),
    [
        (kernels.NARROW, 1, (0, 1), WIDTH),
        (kernels.NARROW, 100, (1, 2), WIDTH),  # more tiles of rows than a group has
        (kernels.MEDIUM, 150, (2, 3), 64),  # a depth that needs no mask
        (kernels.WIDE, 300, (0, 2), WIDTH),
    ],
)
def test_the_kernels_equal_the_definition_and_the_loop(monkeypatch, tiling, tokens, ranks, width):
    monkeypatch.setattr(kernels, "tiling_for", lambda x, tokens: tiling)
    monkeypatch.setattr(kernels, "_SORT_BLOCK", 256)
    experts, inputs = random_experts(ranks=ranks, width=width), random_inputs(tokens, width=width)
    fused = experts(*inputs)
    assert error(fused, by_definition(experts, *inputs)) < 1e-6
    experts.fused = False
    torch.testing.assert_close(fused, experts(*inputs))


@pytest.mark.parametrize(
    ("dtype", "quantized", "most"),
    [
        (torch.float16, lambda weight: weight, 1e-3),
        (torch.bfloat16, lambda weight: weight, 0.015),  # the interpreter's bfloat16 truncates
        (torch.float32, int8.quantized, 1e-6),
        (torch.float32, fp8.quantized, 1e-6),
        (torch.float32, int4.quantized, 1e-6),
        (torch.bfloat16, int4.quantized, 0.015),
        (torch.float32, lambda weight: in_groups(weight, 16), 1e-6),
        (torch.float32, lambda weight: in_groups(weight, weight.shape[-1] // 2), 1e-6),  # 40 takes two steps
    ],
)
def test_narrow_weights(dtype, quantized, most):
    experts, inputs = random_experts(dtype, quantized=quantized), random_inputs(20, dtype)
    assert error(experts(*inputs), by_definition(experts, *inputs)) < most


def test_fp8_products_round_each_row_of_both_inputs():
    def rounded(row):
        scale = row.abs().max() / 448
        return (row / scale).to(torch.float8_e4m3fn).double() * scale

    experts, inputs = random_experts(quantized=fp8.quantized), random_inputs(20)
    for stack in experts.parameters():
        stack.native = True
    assert error(experts(*inputs), by_definition(experts, *inputs, rounded)) < 1e-5


def test_a_token_depends_on_neither_its_batch_mates_nor_unwritten_memory(monkeypatch):
    experts, (x, chosen, weights, total) = random_experts(), random_inputs(20)
    chosen[3], chosen[4] = torch.tensor([5, 0, 3]), torch.tensor([0, 1, 2])  # this rank holds 3 to 5
    alone = experts(x[3:4], chosen[3:4], weights[3:4], total[3:4])
    for name in ("_empty_inner", "_empty_outputs"):
        empty = getattr(operations, name)
        monkeypatch.setattr(operations, name, lambda *arguments, empty=empty: empty(*arguments).fill_(torch.nan))
    x[:3] = x[4:7] = torch.nan
    together = experts(x, chosen, weights, total)
    torch.testing.assert_close(together[3:4], alone)
    assert torch.equal(together[4], total[4])


@pytest.mark.parametrize("broken", [False, True])
def test_a_gpu_takes_the_kernels_only_if_they_agree_with_the_loop(monkeypatch, broken):
    monkeypatch.setattr(nn.Parameter, "is_cuda", True)
    if broken:
        combine = kernels.combine_pairs
        monkeypatch.setattr(kernels, "combine_pairs", lambda *a: combine(*a[:4], a[4] - 1, a[5]))  # it loses an expert
    layers, backends = [(random_experts(ranks=(1, 3), width=16), TOP_K) for _ in range(2)], Backends()
    with capture_logs() as logs:
        choose_experts(layers, backends)
    assert backends.running == {"experts": "plain" if broken else "triton"}
    assert [experts.fused for experts, _ in layers] == [not broken] * 2
    assert len(logs) == broken


def test_any_pass_takes_four_launches():
    for tokens in (1, 64, 100_000):
        with torch.device("meta"):
            experts, inputs = Experts(WIDTH, INNER, COUNT, Ranks(1, 2)), random_inputs(tokens)
        with Counting() as seen:
            experts(*inputs)
        assert len(seen.operations) == 4


def test_four_ranks_move_a_third_of_the_bytes_that_grouped_products_did():
    against_grouped, against_one_rank = expert_traffic.measure()
    assert against_grouped.ratio <= 1 / 3
    assert against_one_rank.ratio < 1 / 2


def product(first, tiling, x_type, weight_type, group=None):
    """At the real sizes, on one rank."""
    types = {"x": f"*{x_type}", "stack": f"*{weight_type}", "pairs": "*i32", "ends": "*i32", "out": "*bf16"}
    optional = {
        "x_scale": "*fp32" if x_type != "bf16" else None,
        "scale": {"bf16": None, "u8": "*bf16"}.get(weight_type, "*fp32"),
        "weights": None if first else "*bf16",
    }
    shape = (64, 6144, 4096) if first else (64, 4096, 3072)
    scales = shape[2] // group if group else 1
    constants = kernels.product_constants(shape, 8, 2 if x_type == "bf16" else 1, tiling, scales) | {
        "INTERPRETED": False
    }
    constants |= {name: None for name, kind in optional.items() if not kind}
    types |= {name: kind for name, kind in optional.items() if kind}
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    return f"{kernels.__name__}:product_kernel", types, constants, options


def other_kernels():
    sort = {"chosen": "*i64", "pairs": "*i32", "ends": "*i32", "count": "i32", "first": "i32"}
    yield f"{kernels.__name__}:sort_kernel", sort, {"BLOCK": 4096}, {"num_warps": 8}
    combine = {"outputs": "*bf16", "chosen": "*i64", "total": "*bf16", "combined": "*bf16"}
    sizes = {"HELD": 16, "TOP_K": 8, "WIDTH": 4096, "BLOCK_M": 1, "BLOCK_N": 2048}
    yield f"{kernels.__name__}:combine_kernel", combine | {"tokens": "i32", "first": "i32"}, sizes, {}
    quantize = {"x": "*bf16", "values": "*fp8e4nv", "scales": "*fp32", "rows": "i32", "ends": "*i32"}
    sizes = {"LAST": 15, "WIDTH": 3072, "BLOCK_M": 1, "BLOCK_N": 4096, "INTERPRETED": False}
    yield "baton_services.backends.kernels.fp8:quantize_kernel", quantize, sizes, {"num_warps": 8}


def test_the_kernels_compile_for_hopper(tmp_path):
    shapes = [(True, kernels.WIDE), (False, kernels.WIDE), (False, kernels.MEDIUM), (True, kernels.NARROW)]
    cases = [(*shape, kind, kind) for shape in shapes for kind in ("bf16", "fp8e4nv")]
    cases.append((True, kernels.WIDE, "bf16", "i8"))
    cases += [(True, kernels.WIDE, "bf16", "u8", 64), (False, kernels.NARROW, "bf16", "u8", 64)]
    cases.append((False, kernels.WIDE, "bf16", "fp8e4nv", 128))
    built = hopper.compile_for_hopper(tmp_path, [*(product(*case) for case in cases), *other_kernels()])
    for (_, tiling, x_type, *_), kernel in zip(cases, built[: len(cases)], strict=True):
        assert "cp.async" in kernel["ptx"]
        assert tiling.programs * kernel["shared_bytes"] <= hopper.HOPPER_SHARED_BYTES
        if tiling is not kernels.NARROW:
            assert re.search(rf"wgmma\S*\.f32\.{'bf16' if x_type == 'bf16' else 'e4m3'}", kernel["ptx"])
    assert not any(re.search(r"\b(atom|red)\.", kernel["ptx"]) for kernel in built)
