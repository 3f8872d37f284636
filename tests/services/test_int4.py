"""int4 weights, against torchao's group-wise rounding and against models whose weights were rounded beforehand."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

from baton.config.checkpoint import MINIATURE, Checkpoint
from baton_services.backends import fp8, int4
from baton_services.models import load_model, loader_of
from baton_services.weights.build import BuildConfig
from baton_services.weights.pretrained import block_linears
from tests.support.adapters import HUNYUAN_LAYERS, linear_layers, with_adapter
from tests.support.cases import CHECKPOINT, checkpoint_copy, psnr
from tests.support.causal_lms import tiny_causal_lm, tiny_config
from tests.support.in_process import InProcess, last_logits
from tests.support.pipelines import draw, saved
from tests.support.stock import draw_stock, saved_stock

TEXTS = [list(range(9)), list(range(40, 70))]


def rounded(matrix):
    """Each value becomes the nearest of its group's 16 levels."""
    groups = []
    for group in matrix.float().split(64, dim=1):
        least = group.amin(1, keepdim=True).bfloat16().float()
        step = ((group.amax(1, keepdim=True) - least) / 15).clamp(min=1e-12).bfloat16().float()
        groups.append(least + step * ((group - least) / step).round().clamp(0, 15))
    return torch.cat(groups, dim=1)


def round_files(folder, is_rounded):
    for path in folder.glob("*.safetensors"):
        tensors = {name: rounded(w) if is_rounded(name) and w.ndim == 2 else w for name, w in load_file(path).items()}
        save_file({name: w.clone() for name, w in tensors.items()}, path, {"format": "pt"})


def held_bytes(network):
    parts = [[w.qdata, w.scale] if hasattr(w, "qdata") else [w] for w in network.parameters()]
    return sum(part.untyped_storage().nbytes() for own in parts for part in own)


@given(st.integers(1, 9), st.integers(1, 200), st.integers(-20, 10), st.integers(0, 99))
def test_any_width_is_rounded_to_the_nearest_level_in_the_bytes_that_are_counted(rows, width, exponent, seed):
    matrix = torch.randn(rows, width, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    matrix[0] = matrix[0].abs() + 2.0**exponent  # padding with zeros would widen this row's range
    weight = int4.quantized(matrix)
    torch.testing.assert_close(
        F.linear(torch.eye(width), weight).T, rounded(matrix), rtol=0, atol=2.0 ** (exponent - 18)
    )
    assert weight.qdata.nbytes + weight.scale.nbytes == int4.weight_bytes(matrix.shape)


def test_it_loses_no_more_than_torchaos_rounding_in_four_and_a_half_bits():
    from torchao.quantization.utils import get_groupwise_affine_qparams as qparams
    from torchao.quantization.utils import groupwise_affine_dequantize_tensor_from_qparams as dequantize
    from torchao.quantization.utils import groupwise_affine_quantize_tensor_from_qparams as quantize

    matrix = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    matrix[0] = 0
    scales = qparams(matrix, 4, 64, torch.float32)
    theirs, weight = dequantize(quantize(matrix, *scales, 4, 64), *scales, 4, 64), int4.quantized(matrix)
    assert (weight.widened(torch.float32) - matrix).norm() < 1.005 * (theirs - matrix).norm()
    assert (weight.widened(torch.float32) - theirs).abs().median() < 0.005  # a step is about 0.3
    assert 8 * (weight.qdata.nbytes + weight.scale.nbytes) == 4.5 * matrix.numel()


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("kind", [int4, fp8])
def test_a_layer_moves_to_another_device_and_stays_small(kind, inference):
    with torch.inference_mode(inference):
        layer = nn.Linear(100, 32).requires_grad_(False)
        layer.weight = nn.Parameter(kind.quantized(layer.weight), requires_grad=False)
        before, x = held_bytes(layer), torch.randn(3, 100)
        assert torch.equal(F.linear(x, layer.weight.to("cpu", copy=True), layer.bias), layer(x))
        layer.to("meta", non_blocking=True)
        assert (layer.weight.qdata.is_meta, layer.weight.scale.is_meta, held_bytes(layer)) == (True, True, before)
        assert layer(x.to("meta")).shape == (3, 32)


@pytest.mark.parametrize("made_in_inference_mode", [False, True])
def test_a_table_gives_its_rows_in_either_mode(made_in_inference_mode):
    table, ids = torch.randn(9, 70), torch.tensor([[8, 0, 8], [1, 2, 3]])
    with torch.inference_mode(made_in_inference_mode):
        weight = int4.quantized(table)
    with torch.inference_mode(not made_in_inference_mode):
        torch.testing.assert_close(F.embedding(ids, weight.detach()), rounded(table)[ids])


def test_hunyuan_image3_with_a_lora_equals_a_checkpoint_that_was_rounded_beforehand(tmp_path):
    folder = checkpoint_copy(tmp_path / "rounded")
    round_files(folder, lambda name: name.startswith("model.layers.") and ".wg." not in name)
    with_adapter(linear_layers(CHECKPOINT), tmp_path / "lora", 0, target_modules=HUNYUAN_LAYERS)
    adapters = {"ink": str(tmp_path / "lora")}
    small, wide = InProcess(CHECKPOINT, adapters=adapters, quantize="int4"), InProcess(folder, adapters=adapters)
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
    checkpoint, build = Checkpoint(str(tmp_path)), BuildConfig("ar", False, torch.device("cpu"), torch.float32, "int4")
    model = load_model(checkpoint, build).model
    wanted = torch.stack([reference(torch.tensor([ids])).logits[0, -1] for ids in TEXTS])
    torch.testing.assert_close(last_logits(model, TEXTS), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["z_image", "stock"])
def test_a_diffusers_model_equals_its_pipeline_with_rounded_weights_and_is_counted(tmp_path, name):
    pipeline = saved_stock(tmp_path) if name == "stock" else saved(name, tmp_path)
    stack, options = InProcess(tmp_path, quantize="int4"), {"seed": 1, "steps": 3}
    work = stack.work(**options) if name == "stock" else stack.work("a cat", size="64x64", **options)
    picture = stack.draw(stack.dit_job(work))
    draw_own = partial(draw_stock, pipeline) if name == "stock" else partial(draw, pipeline, "a cat", size="64x64")
    assert psnr(picture, draw_own(**options)) < 55
    if name == "stock":
        denoising = rounding = block_linears(pipeline.unet)
    else:
        denoising = block_linears(nn.ModuleList([*pipeline.transformer.noise_refiner, *pipeline.transformer.layers]))
        rounding = denoising + block_linears(pipeline.text_encoder)
    for layer in rounding:
        layer.weight.data = rounded(layer.weight.data)
    assert psnr(picture, draw_own(**options)) >= 60
    checkpoint = Checkpoint(str(tmp_path))
    builds = (BuildConfig("dit", False, torch.device("cpu"), torch.float32, own) for own in (None, "int4"))
    wide, small = (loader_of(checkpoint).estimate(checkpoint, build).weight_bytes for build in builds)
    groups = sum(layer.out_features * math.ceil(layer.in_features / 64) for layer in denoising)
    assert wide - small == sum(layer.weight.nbytes for layer in denoising) - 36 * groups


def test_its_products_compile():
    weight, x = int4.quantized(torch.randn(32, 100)), torch.randn(3, 100)
    compiled = torch.compile(lambda x, weight: F.linear(x, weight), backend="aot_eager", fullgraph=True)
    with torch.compiler.set_stance("default"):
        torch.testing.assert_close(compiled(x, weight), F.linear(x, weight))


def test_the_miniature_draws_nearly_the_same_picture():
    fox = {"prompt": "a fox in the snow", "mode": "direct", "size": "64x64", "seed": 1, "steps": 6}
    stacks = InProcess(MINIATURE, quantize="int4"), InProcess(MINIATURE)
    assert 28 <= psnr(*(stack.draw(stack.dit_job(stack.work(**fox))) for stack in stacks)) < 50
