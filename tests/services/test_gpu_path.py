"""What a CPU can show of the code that a GPU runs."""

import io
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from structlog.testing import capture_logs
from torch._dynamo.utils import counters
from torch.overrides import TorchFunctionMode

from baton.config.checkpoint import MINIATURE
from baton_services.backends import compiling, fp8, fused_experts
from baton_services.backends.checked import Backends
from baton_services.kv.forward import Span, forward
from baton_services.kv.row import Row
from baton_services.kv.store import KvStore
from baton_services.models.hunyuan_image3 import backbone, rope, step_attention
from tests.support.cases import CHECKPOINT, psnr
from tests.support.in_process import InProcess, last_logits, prefix_state, rows_on

FOX = {"prompt": "a fox in the snow", "mode": "direct", "size": "64x64", "seed": 1, "steps": 6}


def picture(stack):
    return stack.draw(stack.dit_job(stack.work(**FOX)))


class HostWaits(TorchFunctionMode):
    """Counts the calls with which a host waits for a GPU: reading values, sizing a result by them, and uploading."""

    NAMES = ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "tensor", "new_tensor")
    NAMES += ("nonzero", "bincount", "unique", "masked_select", "repeat_interleave")
    count = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.count += getattr(function, "__name__", "") in self.NAMES
        return function(*arguments, **keywords or {})


@torch.inference_mode()
def waits(stack, layers, fused):
    """In a prefill, in a decode step, and in a denoise step's blocks."""
    for model in (stack.ar, stack.dit):
        model.depth = layers
        for layer in model.model.layers:
            layer.mlp.experts.fused = fused
    store, rows, counts = KvStore(stack.ar, 8), [Row(list(range(length))) for length in (9, 20)], []
    for row in rows:
        row.needs_logits = True
        store.reserve(row)
    drawing = rows_on(stack.dit, [prefix_state(stack.dit, row.ids) for row in rows], (2, 2))
    for work in (
        lambda: forward(stack.ar, store, [Span(row, 0, len(row.ids) - 1) for row in rows]),
        lambda: forward(stack.ar, store, [Span(row, row.num_computed_tokens, len(row.ids)) for row in rows]),
        lambda: stack.dit.blocks(torch.ones(2, 5, 64, dtype=torch.bfloat16), drawing),
    ):
        with HostWaits() as seen:
            work()
        counts.append(seen.count)
    return counts


def test_the_host_waits_no_more_for_three_layers_than_for_one(monkeypatch):
    monkeypatch.setattr(step_attention, "_PADDED_BYTES", 0)
    monkeypatch.setattr(fused_experts, "_kernels", Mock)  # the values play no part, and the interpreter is slow
    stack = InProcess(CHECKPOINT, dtype=torch.bfloat16)
    one, three = waits(stack, 1, fused=True), waits(stack, 3, fused=True)
    assert one == three
    assert three[2] == 0
    assert waits(stack, 3, fused=False) == [count + 3 * 2 for count in three]  # the count sees the other path's


@pytest.fixture
def compile_with(monkeypatch):
    """Chooses what becomes of a traced graph. Generating kernels takes minutes, so `make test-gpu` does that."""
    compiling.compile_function.cache_clear()
    yield lambda backend: monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    compiling.compile_function.cache_clear()
    torch.compiler.reset()


def test_compiled_blocks_equal_eager_ones_in_whole_graphs_that_the_warm_up_made(compile_with, monkeypatch):
    compile_with("aot_eager")
    monkeypatch.setattr(backbone, "_LEAST_PACKED_WIDTH", 0)  # as a real model is on a CPU
    eager = InProcess(MINIATURE, dtype=torch.bfloat16)
    compiled, texts = InProcess(MINIATURE, dtype=torch.bfloat16, compile=True), [list(range(9)), list(range(40, 70))]
    counters.clear()
    assert all(layer.compiled for model in (compiled.ar, compiled.dit) for layer in model.model.layers)
    assert (counters["stats"]["unique_graphs"], counters["graph_break"]) == (4, {})  # two parts; one token or many
    with torch.compiler.set_stance("fail_on_recompile"):
        assert psnr(picture(compiled), picture(eager)) >= 35
        for batch in (texts, texts[:1]):
            actual, expected = last_logits(compiled.ar, batch), last_logits(eager.ar, batch)
            assert (actual - expected).std() < 0.03 * expected.std()


def no_compiler(graph, inputs):
    raise FileNotFoundError("g++")


def wrong_last_result(graph, inputs):
    def run(*arguments):
        *others, last = graph(*arguments)
        return *others, 1.01 * last

    return run


@pytest.mark.parametrize(("backend", "problem"), [(no_compiler, "g++"), (wrong_last_result, "differs")])
def test_blocks_that_fail_their_check_warn_and_run_eagerly(compile_with, backend, problem):
    compile_with(backend)
    stack, texts = InProcess(CHECKPOINT, compile=True, backends=(backends := Backends())), [list(range(9))]
    with capture_logs() as logs:
        logits = last_logits(stack.ar, texts)
    assert backends.running["blocks"] == "plain"
    assert [problem in record["problem"] for record in logs] == [True]
    assert torch.equal(logits, last_logits(InProcess(CHECKPOINT).ar, texts))


@torch.inference_mode()
def test_a_pass_too_long_for_int32_stays_compiled_and_any_other_miss_is_reported(compile_with, monkeypatch):
    most_values, runs = 300 * 192, []

    def with_inductors_guard(graph, inputs):
        """Like Inductor on a GPU, with a smaller limit."""
        for node in graph.graph.nodes:
            if isinstance(value := node.meta.get("example_value"), torch.Tensor):
                assert bool(value.numel() <= most_values)
        return lambda *arguments: runs.append(1) or graph(*arguments)

    compile_with(with_inductors_guard)
    monkeypatch.setattr(compiling, "MAX_VALUES", most_values)
    compiled, eager = InProcess(CHECKPOINT, compile=True).ar, InProcess(CHECKPOINT).ar
    inputs = (
        torch.randn(601, 64),
        eager.rotation(rope.text_positions(torch.arange(601))),
        lambda _, queries, *kv: queries,
    )
    runs.clear()
    with torch.compiler.set_stance("eager_on_recompile"), capture_logs() as logs:
        torch.testing.assert_close(compiled.model(*inputs), eager.model(*inputs))
        assert (len(runs), logs) == (3 * 2 * 3, [])  # layers, regions and parts
        monkeypatch.undo()
        torch.testing.assert_close(compiled.model(*inputs), eager.model(*inputs))
    assert [record["part"] for record in logs] == ["Layer._project", "Layer._route"]


def test_fp8_products_compile(compile_with, monkeypatch):
    compile_with("aot_eager")
    monkeypatch.setattr(fp8, "has_products", lambda device: True)
    stack = InProcess(CHECKPOINT, dtype=torch.bfloat16, quantize="fp8", compile=True, backends=(backends := Backends()))
    model = stack.ar
    with torch.compiler.set_stance("fail_on_recompile"):
        assert last_logits(model, [list(range(9))]).isfinite().all()
    assert (backends.running["fp8 products"], backends.running["blocks"]) == ("scaled_mm", "compiled")


def test_an_input_image_is_read_in_bfloat16():
    image = io.BytesIO()
    picture(exact := InProcess(MINIATURE)).save(image, "png")
    stacks = exact, InProcess(MINIATURE, dtype=torch.bfloat16)
    edit = FOX | {"prompt": "make it night", "images": [image.getvalue()]}
    assert psnr(*(stack.draw(stack.dit_job(stack.work(**edit))) for stack in stacks)) >= 35


def test_int8_weights_draw_nearly_the_same_picture():
    assert 35 <= psnr(picture(InProcess(MINIATURE, quantize="int8")), picture(InProcess(MINIATURE))) < 70
