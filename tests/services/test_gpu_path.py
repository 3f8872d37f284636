"""What a CPU can show of the code that a GPU runs."""

import io
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters
from torch.overrides import TorchFunctionMode

from baton.config.checkpoint import MINIATURE, Checkpoint
from baton_services.backends import experts
from baton_services.kv.forward import Span, forward
from baton_services.kv.row import Row
from baton_services.kv.store import KvStore
from baton_services.models import load_model
from baton_services.models.hunyuan_image3 import step_attention
from baton_services.parallel.ranks import Ranks
from baton_services.weights.build import BuildConfig
from tests.support.cases import CHECKPOINT, psnr
from tests.support.in_process import InProcess, last_logits, prefix_state, rows_on

CPU = torch.device("cpu")
FOX = {"prompt": "a fox in the snow", "mode": "direct", "size": "64x64", "seed": 1, "steps": 6}


def picture(stack):
    return stack.draw(stack.dit_job(stack.work(**FOX)))


@pytest.mark.parametrize(("rank", "size"), [(0, 1), (0, 2), (3, 4)])
@pytest.mark.parametrize("tokens", [1, 37])
@torch.inference_mode()
def test_grouped_experts_equal_one_product_each(monkeypatch, rank, size, tokens):
    def with_unwritten_rows(x, stack, offs):
        out = torch._grouped_mm(x, stack, offs)
        out[offs[-1] :] = torch.nan
        return out

    monkeypatch.setattr(experts.F, "grouped_mm", with_unwritten_rows)
    build = BuildConfig("dit", False, CPU, torch.bfloat16, ranks=Ranks(rank, size))
    mlp = load_model(Checkpoint(str(CHECKPOINT)), build).model.model.layers[0].mlp
    x = torch.randn(tokens, 64, generator=torch.Generator().manual_seed(2)).bfloat16()
    plain = mlp.experts(x, *mlp.route(x), x.clone())
    mlp.experts.group_if_possible()
    assert mlp.experts.grouped
    torch.testing.assert_close(mlp.experts(x, *mlp.route(x), x.clone()), plain, atol=0.03, rtol=0.02)


class HostWaits(TorchFunctionMode):
    """Counts the calls with which a host waits for a GPU: reading values, sizing a result by them, and uploading."""

    NAMES = ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "tensor", "new_tensor")
    NAMES += ("nonzero", "bincount", "unique", "masked_select", "repeat_interleave")
    count = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.count += getattr(function, "__name__", "") in self.NAMES
        return function(*arguments, **keywords or {})


@torch.inference_mode()
def waits(stack, layers, grouped):
    """In a prefill, in a decode step, and in a denoise step's blocks."""
    for model in (stack.ar, stack.dit):
        model.depth = layers
        for layer in model.model.layers:
            layer.mlp.experts.grouped = grouped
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
    stack = InProcess(CHECKPOINT, dtype=torch.bfloat16)
    one, three = waits(stack, 1, grouped=True), waits(stack, 3, grouped=True)
    assert one == three
    assert three[2] == 0
    assert waits(stack, 3, grouped=False) == [count + 3 * 2 for count in three]  # the count sees the other path's


def test_compiled_blocks_equal_eager_ones_in_whole_graphs_that_the_warm_up_made(monkeypatch):
    """With traced graphs. Generating their kernels takes minutes, so `make test-gpu` does that, on any device."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    eager = InProcess(MINIATURE, dtype=torch.bfloat16)
    compiled, texts = InProcess(MINIATURE, dtype=torch.bfloat16, compile=True), [list(range(9)), list(range(40, 70))]
    counters.clear()
    assert all(layer.mlp.experts.grouped for model in (compiled.ar, compiled.dit) for layer in model.model.layers)
    assert (counters["stats"]["unique_graphs"], counters["graph_break"]) == (6, {})  # three parts; one token or many
    with torch.compiler.set_stance("fail_on_recompile"):
        assert psnr(picture(compiled), picture(eager)) >= 35
        for batch in (texts, texts[:1]):
            actual, expected = last_logits(compiled.ar, batch), last_logits(eager.ar, batch)
            assert (actual - expected).std() < 0.03 * expected.std()


def test_an_input_image_is_read_in_bfloat16():
    image = io.BytesIO()
    picture(exact := InProcess(MINIATURE)).save(image, "png")
    stacks = exact, InProcess(MINIATURE, dtype=torch.bfloat16)
    edit = FOX | {"prompt": "make it night", "images": [image.getvalue()]}
    assert psnr(*(stack.draw(stack.dit_job(stack.work(**edit))) for stack in stacks)) >= 35


def test_int8_weights_draw_nearly_the_same_picture():
    assert 35 <= psnr(picture(InProcess(MINIATURE, quantize="int8")), picture(InProcess(MINIATURE))) < 70
