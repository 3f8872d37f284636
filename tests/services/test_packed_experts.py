"""HunyuanImage-3 on a CPU's packed weights, which only wide models get, against the plain layers."""

import pytest
import torch
from structlog.testing import capture_logs

from baton.config.checkpoint import Checkpoint
from baton_services.backends import packed_experts, packing
from baton_services.backends.experts import Experts
from baton_services.backends.lora import use_loras
from baton_services.backends.packed_experts import PackedExperts
from baton_services.models import load_model
from baton_services.models.hunyuan_image3 import backbone, rope
from baton_services.parallel.ranks import ALONE, Ranks
from baton_services.weights.build import BuildConfig
from tests.support.adapters import HUNYUAN_LAYERS, linear_layers, with_adapter
from tests.support.cases import CHECKPOINT

CHOSEN = {"linear layers": "onednn", "experts": "onednn", "norms": "three-pass"}


def load(monkeypatch, packed, kind="dit", dtype=torch.float32, ranks=ALONE, adapters=None, **keys):
    monkeypatch.setattr(backbone, "_LEAST_PACKED_WIDTH", 64 if packed else 65)
    build = BuildConfig(kind, False, torch.device("cpu"), dtype, ranks=ranks, **keys)
    return load_model(Checkpoint(str(CHECKPOINT)), build, adapters).model, build.backends.running


@torch.inference_mode()
def first_layer(model, tokens=90):
    """Some tokens have an adapter, if the model has it."""
    x = torch.randn(tokens, 64, generator=torch.Generator().manual_seed(0)).to(model.dtype)
    cos_sin = model.rotation(rope.text_positions(torch.arange(tokens)))
    with use_loras([({}, tokens // 3), ({"ink": 1.0}, tokens - tokens // 3)]):
        return model.model.layers[0](x, cos_sin, lambda _, q, k, v: q + (k * v).mean(1, keepdim=True), ALONE).float()


@pytest.mark.parametrize("tokens", [1, 11, 300])
@pytest.mark.parametrize("ranks", [(0, 1), (1, 3), (5, 6)])
@torch.inference_mode()
def test_packed_experts_equal_the_loop_on_few_shapes(monkeypatch, tokens, ranks):
    monkeypatch.setattr(packed_experts, "_MOST_ROWS", 64)
    monkeypatch.setattr(packed_experts, "_ROWS_FOR_A_THREAD", 16)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    torch.manual_seed(0)
    experts = Experts(40, 24, 6, Ranks(*ranks))
    for stack in experts.parameters():
        stack.normal_(std=0.2)
    x, (weights, chosen) = torch.randn(tokens, 40), torch.rand(tokens, 6).topk(3)
    wanted, rows = experts(x, chosen, weights, x.clone()), set()
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda _, inputs: rows.add(len(inputs[0]))):
        torch.testing.assert_close(PackedExperts(experts).forward(x, chosen, weights, x.clone()), wanted)
    assert rows <= {1, 2, 4, 8, 16, 32, 64}
    assert not list(experts.parameters())


@pytest.mark.parametrize("ranks", [(0, 1), (1, 2)])
def test_a_packed_layer_with_an_adapter_equals_the_plain_one(monkeypatch, tmp_path, ranks):
    with_adapter(linear_layers(CHECKPOINT), tmp_path, 0, target_modules=HUNYUAN_LAYERS)
    keys = {"ranks": Ranks(*ranks), "adapters": {"ink": str(tmp_path)}}
    (packed, running), (plain, _) = load(monkeypatch, True, **keys), load(monkeypatch, False, **keys)
    assert running.items() >= CHOSEN.items()
    torch.testing.assert_close(first_layer(packed), first_layer(plain))
    assert (first_layer(packed) - first_layer(load(monkeypatch, True, ranks=Ranks(*ranks))[0])).abs().max() > 0.01


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN has no bfloat16 here")
@pytest.mark.parametrize("kind", ["ar", "dit"])
def test_bfloat16_is_as_close_to_float32_as_the_plain_layers_are(monkeypatch, kind):
    exact = first_layer(load(monkeypatch, False)[0])
    (packed, running), (plain, _) = (load(monkeypatch, packs, kind, torch.bfloat16) for packs in (True, False))
    assert running.items() >= CHOSEN.items()
    packed_error, plain_error = ((first_layer(model) - exact).abs().median() for model in (packed, plain))
    assert packed_error < 1.3 * plain_error


def test_8_bit_weights_keep_their_exact_results(monkeypatch):
    wide, narrow = (load(monkeypatch, packs, dtype=torch.bfloat16, quantize="int8")[0] for packs in (True, False))
    assert torch.equal(first_layer(wide), first_layer(narrow))


def test_nothing_is_packed_if_onednn_fails_its_check(monkeypatch):
    monkeypatch.setattr(packing.Packed, "forward", lambda layer, x: x.new_zeros(len(x), layer.weight.shape[0]))
    with capture_logs() as logs:
        model, running = load(monkeypatch, True)
    assert (running["linear layers"], running["experts"]) == ("plain", "plain")
    assert [record["job"] for record in logs] == ["linear layers"]
    assert torch.equal(first_layer(model), first_layer(load(monkeypatch, False)[0]))
