"""fp8 weights, against a rounding that is worked out from the format's definition."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs
from torch import nn

from baton.config.checkpoint import MINIATURE, Checkpoint
from baton_services.backends import fp8
from baton_services.backends.checked import Backends
from baton_services.models import load_model
from baton_services.weights.build import BuildConfig
from tests.support.adapters import HUNYUAN_LAYERS, linear_layers, with_adapter
from tests.support.cases import CHECKPOINT, checkpoint_copy, psnr
from tests.support.causal_lms import tiny_causal_lm, tiny_config
from tests.support.in_process import InProcess, last_logits

# 4 bits of exponent with a bias of 7, and 3 of fraction. The last code is NaN.
E4M3 = torch.tensor([(m / 8 + (e > 0)) * 2.0 ** (max(e, 1) - 7) for e in range(16) for m in range(8)][:-1])
TEXTS = [list(range(9)), list(range(40, 70))]


def rounded(matrix):
    scale = matrix.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    scaled = (matrix / scale).abs()
    below, above = (torch.bucketize(scaled, (E4M3[1:] + E4M3[:-1]) / 2, right=right) for right in (False, True))
    return E4M3[torch.where(below % 2 == 0, below, above)] * scale * matrix.sign()  # a tie goes to the even code


def layer_with_fp8_weight(inputs=48):
    torch.manual_seed(0)
    layer = nn.Linear(inputs, 32).requires_grad_(False)
    layer.weight[0] = 0
    layer.weight[1, 0] = 3000  # the rest of its row becomes subnormal
    exact, layer.weight = rounded(layer.weight), nn.Parameter(fp8.quantized(layer.weight), requires_grad=False)
    return layer, exact


def test_a_cpu_widens_the_weight_and_says_so():
    (layer, exact), backends = layer_with_fp8_weight(), Backends()
    with capture_logs() as logs:
        fp8.choose_products(layer, backends)
    torch.testing.assert_close(layer(torch.eye(48)), exact.T + layer.bias)
    assert backends.running == {"fp8 products": "plain"}
    assert ["only saves memory" in record["event"] for record in logs] == [True]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.parametrize(("inputs", "broken", "native"), [(48, False, True), (48, True, False), (40, False, False)])
def test_native_products_round_their_input_and_are_checked(monkeypatch, inputs, broken, native):
    monkeypatch.setattr(fp8, "has_products", lambda device: True)
    if broken:
        product = torch._scaled_mm
        monkeypatch.setattr(torch, "_scaled_mm", lambda a, b, s, *rest, **k: product(a, b, s.flip(0), *rest, **k))
    (layer, exact), backends = layer_with_fp8_weight(inputs), Backends()
    fp8.choose_products(layer, backends)
    assert backends.running == {"fp8 products": "scaled_mm" if native else "plain"}
    x = torch.randn(2, 50, inputs) * torch.rand(2, 50, 1)
    wanted = F.linear(rounded(x) if native else x, exact, layer.bias)
    torch.testing.assert_close(layer(x), wanted, rtol=2**-8, atol=1e-3)  # the result passes through bfloat16


def round_checkpoint(folder, is_in_a_block):
    for path in folder.glob("*.safetensors"):
        tensors = {
            name: rounded(w) if is_in_a_block(name) and w.ndim == 2 else w for name, w in load_file(path).items()
        }
        save_file(tensors, path, {"format": "pt"})


def test_hunyuan_image3_with_a_lora_equals_a_checkpoint_that_was_rounded_beforehand(tmp_path):
    folder = checkpoint_copy(tmp_path / "rounded")
    round_checkpoint(folder, lambda name: name.startswith("model.layers.") and ".wg." not in name)
    with_adapter(linear_layers(CHECKPOINT), tmp_path / "lora", 0, target_modules=HUNYUAN_LAYERS)
    adapters = {"ink": str(tmp_path / "lora")}
    small, wide = InProcess(CHECKPOINT, adapters=adapters, quantize="fp8"), InProcess(folder, adapters=adapters)
    work, states = wide.work("a cat", mode="direct", size="64x64", seed=0), []
    for scales in ({}, {"ink": 1.0}):
        states.append(small.write(work, scales=scales).state)
        torch.testing.assert_close(states[-1], wide.write(work, scales=scales).state, rtol=1e-4, atol=1e-4)
    assert (states[0] - states[1]).abs().max() > 0.01


def test_a_causal_lm_equals_its_own_pass_over_rounded_weights(tmp_path):
    (reference := tiny_causal_lm(tiny_config("qwen3")).requires_grad_(False)).save_pretrained(tmp_path)
    for weight in reference.model.layers.parameters():
        if weight.ndim == 2:
            weight.copy_(rounded(weight))
    build = BuildConfig("ar", False, torch.device("cpu"), torch.float32, "fp8")
    logits = last_logits(load_model(Checkpoint(str(tmp_path)), build).model, TEXTS)
    wanted = torch.stack([reference(torch.tensor([ids])).logits[0, -1] for ids in TEXTS])
    torch.testing.assert_close(logits, wanted, rtol=1e-4, atol=1e-4)


def test_the_miniature_draws_nearly_the_same_picture():
    fox = {"prompt": "a fox in the snow", "mode": "direct", "size": "64x64", "seed": 1, "steps": 6}
    stacks = InProcess(MINIATURE, quantize="fp8"), InProcess(MINIATURE)
    assert 30 <= psnr(*(stack.draw(stack.dit_job(stack.work(**fox))) for stack in stacks)) < 70
