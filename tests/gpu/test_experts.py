"""The fused experts and the fp8 products on $DEVICE: they are chosen, and they equal the plain ones."""

import pytest
import torch
from torch import nn

from baton_services.backends import fp8, int8
from baton_services.backends.checked import Backends
from baton_services.backends.experts import Experts, choose_experts
from baton_services.parallel.ranks import Ranks
from baton_services.runtime.device import use
from tests.support import simulated_cuda
from tests.support.cases import CHECKPOINT
from tests.support.gpu import DEVICE
from tests.support.in_process import InProcess

pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="a CPU has neither")
SIMULATED = simulated_cuda.is_installed()
WIDTH, INNER, COUNT, TOP_K = (64, 32, 8, 2) if SIMULATED else (4096, 3072, 64, 8)
QUANTIZERS = {None: lambda weight: weight, "int8": int8.quantized, "fp8": fp8.quantized}


@pytest.fixture(autouse=True)
def _on_the_device():
    use(torch.device(DEVICE, 0))
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


def checked_experts(quantize=None, dtype=torch.bfloat16):
    """The last of four ranks."""
    with torch.device("meta"):
        experts = Experts(WIDTH, INNER, COUNT, Ranks(3, 4))
    for name, stack in list(experts.named_parameters()):
        values = torch.randn(stack.shape, device=DEVICE, dtype=dtype) / stack.shape[2] ** 0.5
        setattr(experts, name, nn.Parameter(QUANTIZERS[quantize](values), requires_grad=False))
    fp8.choose_products(experts, backends := Backends())
    choose_experts([(experts, TOP_K)], backends)
    assert backends.running["experts"] == "triton"
    return experts


def random_inputs(tokens, dtype=torch.bfloat16):
    scores, chosen = torch.randn(tokens, COUNT, device=DEVICE).topk(TOP_K)
    x = torch.randn(tokens, WIDTH, device=DEVICE, dtype=dtype)
    return x, chosen, scores.softmax(-1).to(dtype), x / 64


def error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def test_a_loaded_model_chooses_them():
    backends = Backends()
    assert InProcess(CHECKPOINT, dtype=torch.bfloat16, device=DEVICE, quantize="fp8", backends=backends).dit
    assert (backends.running["experts"], backends.running["fp8 products"]) == ("triton", "scaled_mm")


@pytest.mark.parametrize(
    ("quantize", "dtype", "most"),
    [
        (None, torch.bfloat16, 0.015),
        (None, torch.float16, 0.002),
        (None, torch.float32, 1e-5),
        ("int8", torch.bfloat16, 0.015),
        ("fp8", torch.bfloat16, 0.035),  # a difference in the last bit of bfloat16 moves some fp8 values by a step
    ],
)
def test_they_equal_the_loop_and_never_make_the_host_wait(quantize, dtype, most):
    experts = checked_experts(quantize, dtype)
    for tokens in (1, 64, 700, 8194):
        inputs = random_inputs(tokens, dtype)
        experts.fused = True
        torch.cuda.set_sync_debug_mode("error")
        try:
            fused, again = experts(*inputs), experts(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        experts.fused = False
        assert torch.equal(fused, again)
        assert error(fused, experts(*inputs)) < most


if not SIMULATED:  # it has neither graphs nor the memory

    @pytest.mark.parametrize("quantize", [None, "fp8"])
    def test_a_cuda_graph_follows_new_routing(quantize):
        experts, inputs, graph = checked_experts(quantize), random_inputs(8), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = experts(*inputs)
        for buffer, values in zip(inputs, random_inputs(8), strict=True):
            buffer.copy_(values)
        graph.replay()
        assert torch.equal(replayed, experts(*inputs))

    def test_offsets_past_int32():
        experts, inputs = checked_experts(), random_inputs(2**31 // (TOP_K * WIDTH) + 64)
        assert error(experts(*inputs)[-64:], experts(*(part[-64:] for part in inputs))) < 0.005
