"""HunyuanImage-3 from float8 and int8 repos, against float checkpoints of the same values."""

import shutil
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from baton.config.checkpoint import Checkpoint
from baton_services.backends import fp8
from baton_services.backends.packed_experts import PackedExperts
from baton_services.models import hunyuan_image3, load_model
from baton_services.models.hunyuan_image3 import backbone
from baton_services.parallel.ranks import Ranks
from baton_services.weights.build import BuildConfig
from baton_services.weights.scaled import find_scaled
from baton_services.weights.slices import Shard
from tests.support.adapters import HUNYUAN_LAYERS, linear_layers, with_adapter
from tests.support.cases import CHECKPOINT, edit_json, psnr, raises
from tests.support.eight_bits import E4M3, LAYOUTS, read_shards, save_in, write_shards
from tests.support.in_process import InProcess, prefix_state

LAYER = "model.layers.1.mlp.experts.2.down_proj."
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a layout's folder, and that of the same values as floats."""

    @cache
    def folders(layout):
        folder = tmp_path_factory.mktemp("stored")
        return save_in(LAYOUTS[layout], folder / "narrow", folder / "wide"), folder / "wide"

    return folders


def build(kind="ar", **keys):
    return BuildConfig(kind, False, torch.device("cpu"), torch.float32, **keys)


def load(folder, config=None):
    return load_model(Checkpoint(str(folder)), config or build())


def held_bytes(model):
    return sum(w.qdata.nbytes + w.scale.nbytes if hasattr(w, "qdata") else w.nbytes for w in model.parameters())


def changed(source, folder, change):
    """A copy in which the shard of `LAYER` has these tensors, or lacks those that are None."""
    shards = read_shards(shutil.copytree(source, folder, dirs_exist_ok=True))
    filename = next(filename for filename, tensors in shards.items() if LAYER + "weight" in tensors)
    tensors = shards[filename] | {LAYER + last: tensor for last, tensor in change.items()}
    write_shards(folder, shards | {filename: {name: own for name, own in tensors.items() if own is not None}})
    return folder


@each_layout
def test_it_draws_the_picture_of_its_widened_weights(saved, layout):
    small, wide = map(InProcess, saved(layout))
    work = wide.work("a cat", mode="direct", size="64x64", seed=0, steps=1)
    assert psnr(*(stack.draw(stack.dit_job(work)) for stack in (small, wide))) >= 60


@each_layout
def test_a_rank_keeps_its_slice_in_8_bits_as_the_estimate_says(saved, layout):
    narrow, wide = saved(layout)
    for ranks in (Ranks(0, 1), Ranks(1, 2), Ranks(2, 4)):
        loading, estimating = build(ranks=ranks), build(ranks=ranks)
        model, floats = load(narrow, loading).model, load(wide, build(ranks=ranks)).model.state_dict()
        for name, weight in model.state_dict().items():
            is_kept = name.startswith("model.layers.") and weight.ndim == 2 and ".wg." not in name
            assert hasattr(weight, "qdata") == (is_kept and LAYOUTS[layout].takes(name, weight))
            if hasattr(weight, "qdata"):
                assert weight.qdata.itemsize == 1
                weight = weight.widened(torch.float32)
            torch.testing.assert_close(weight, floats[name], rtol=1e-6, atol=0)
        assert hunyuan_image3.estimate(Checkpoint(str(narrow)), estimating).weight_bytes == held_bytes(model)
        kind = "int8" if layout.startswith(("int8", "bits")) else "fp8"
        assert loading.precision == estimating.precision == f"float32+stored-{kind}"


@given(st.data())
def test_any_slice_of_any_blocks_has_its_own_scales(data):
    rows, columns, height, width = (data.draw(st.integers(1, most)) for most in (12, 24, 13, 25))
    dim = data.draw(st.integers(0, 1))
    edges = data.draw(st.lists(st.integers(0, (rows, columns)[dim]), min_size=2, max_size=4, unique=True).map(sorted))
    shard = Shard((rows, columns), dim, tuple(map(range, edges[::2], edges[1::2])))
    counts = [-(-rows // height), -(-columns // width)]
    scales = torch.arange(1.0, counts[0] * counts[1] + 1).view(counts)
    header = {"a.weight": ("I8", [rows, columns]), "a.weight_scale_inv": ("F32", counts)}
    scaled = find_scaled(header, {"weight_block_size": [height, width]})["a.weight"]
    weight = scaled.weight(torch.ones(shard.own_shape, dtype=torch.int8), lambda _: scales, torch.float32, shard)
    whole = torch.kron(scales, torch.ones(height, width))[:rows, :columns]
    assert torch.equal(weight.widened(torch.float32), shard.take(whole))
    assert weight.scale.shape[1] == scaled.groups(shard)


def test_blocks_equal_transformers_dequantization():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    generator = torch.Generator().manual_seed(0)
    values, scales = torch.randn(256, 384, generator=generator).to(E4M3), torch.rand(2, 3, generator=generator)
    header = {"a.weight": ("F8_E4M3", [256, 384]), "a.weight_scale_inv": ("F32", [2, 3])}
    weight = find_scaled(header, {"quant_method": "fp8"})["a.weight"].weight(values, lambda _: scales, torch.float32)
    wanted = Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)
    assert torch.equal(weight.widened(torch.float32), wanted)


def test_an_adapter_applies_on_top(saved, tmp_path):
    with_adapter(linear_layers(CHECKPOINT), tmp_path, 0, target_modules=HUNYUAN_LAYERS)
    small, wide = (InProcess(folder, adapters={"ink": str(tmp_path)}) for folder in saved("bitsandbytes"))
    work = wide.work("a cat", mode="direct", size="64x64", seed=0)
    adapted = small.write(work, scales={"ink": 1.0}).state
    torch.testing.assert_close(adapted, wide.write(work, scales={"ink": 1.0}).state, rtol=1e-4, atol=1e-4)
    assert (adapted - small.write(work).state).abs().max() > 0.01


def test_float_attention_is_packed_beside_8_bit_experts(saved, monkeypatch):
    monkeypatch.setattr(backbone, "_LEAST_PACKED_WIDTH", 1)
    small, wide = (load(folder, build("dit")).model.model.layers[0] for folder in saved("bitsandbytes"))
    assert type(small.self_attn.o_proj) is type(wide.self_attn.o_proj) is not torch.nn.Linear
    assert isinstance(wide.mlp.experts, PackedExperts)
    assert small.mlp.experts.down_proj.qdata.dtype == torch.int8


def test_the_identity_has_the_scales_and_is_the_same_in_both_stages(saved, tmp_path):
    narrow, wide = saved("per tensor")
    other = changed(narrow, tmp_path, {"weight_scale": torch.tensor(0.5)})
    assert len({load(folder).shared_id for folder in (narrow, wide, other, CHECKPOINT)}) == 4
    assert load(narrow).shared_id == load(narrow, build("dit")).shared_id


def test_quantize_rounds_only_what_is_stored_as_floats_and_says_so(saved):
    config = build(quantize="int4")
    with capture_logs() as logs:
        layer = load(saved("bitsandbytes")[0], config).model.model.layers[0]
    assert (layer.self_attn.o_proj.weight.qdata.dtype, layer.mlp.experts.down_proj.qdata.dtype) == (
        torch.uint8,
        torch.int8,
    )
    assert config.precision == "float32+int4+stored-int8"
    assert ["its 8-bit ones stay" in record["event"] for record in logs] == [True]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.parametrize(
    ("layout", "quantize", "native"), [("per row", None, False), ("per row", "fp8", True), ("blocks", "fp8", False)]
)
def test_products_are_in_fp8_only_when_asked_for(saved, monkeypatch, layout, quantize, native):
    monkeypatch.setattr(fp8, "has_products", lambda device: True)
    model = load(saved(layout)[0], build(quantize=quantize)).model
    assert model.model.layers[0].self_attn.o_proj.weight.native == native


def test_a_scale_in_another_shard_and_one_expert_in_floats(saved, tmp_path):
    narrow, wide = saved("per tensor")
    floats = load(wide).model
    as_floats = {"weight": floats.state_dict()[LAYER + "weight"], "weight_scale": None, "input_scale": None}
    shards = read_shards(changed(narrow, tmp_path, as_floats))
    names = [(filename, name) for filename, own in shards.items() for name in own if name.endswith("_scale")]
    shards["scales.safetensors"] = {name: shards[filename].pop(name) for filename, name in names}
    shards["scales.safetensors"]["model.layers.0.self_attn.k_scale"] = torch.ones(())
    write_shards(tmp_path, shards)
    model, ids = load(tmp_path).model, list(range(20))
    torch.testing.assert_close(prefix_state(model, ids), prefix_state(floats, ids), rtol=1e-4, atol=1e-4)
    assert hunyuan_image3.estimate(Checkpoint(str(tmp_path)), build()).weight_bytes == held_bytes(model)


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("per tensor", {"weight_scale": None}, "weight has no scale, though quantization_config"),
        ("per tensor", {"weight_scale": torch.ones(2)}, r"weight_scale has the shape \[2\]"),
        ("per tensor", {"weight_scale": torch.tensor(torch.nan)}, "weight_scale holds a scale that is not a finite"),
        ("per tensor", {"weight_scale": torch.ones((), dtype=torch.uint8)}, "weight_scale is stored as U8"),
        ("per tensor", {"SCB": torch.ones(64)}, "weight has two scales"),
        ("per tensor", {"weight": torch.ones(64, 48)}, "input_scale belongs to quantized weights, but"),
        ("per tensor", {"pre_quant_scale": torch.ones(48)}, "pre_quant_scale"),
        ("per tensor", {"comfy_quant": torch.ones(9, dtype=torch.uint8)}, "comfy_quant"),
        ("e4m3", {"weight": torch.full((64, 48), -448.0).to(E4M3)}, "weight fills the range of float8"),
        ("int8", {"weight_zero_point": torch.ones(64, 1, dtype=torch.int8)}, "weight_zero_point is not zero"),
        ("int8", {"weight_g_idx": torch.ones(48, dtype=torch.int32)}, "weight_g_idx"),
        ("bitsandbytes", {"weight_format": torch.tensor(2, dtype=torch.uint8)}, "weight_format is not zero"),
        ("bitsandbytes", {"SCB": None}, "weight is stored as I8"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_refused_by_its_name(saved, tmp_path, layout, change, message):
    with raises("FAILED_PRECONDITION", LAYER + message):
        load(changed(saved(layout)[0], tmp_path, change))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "quark"}, "and not 'quark'"),
        ({"quant_method": "fp8", "transform_config": {"config_groups": {}}}, "transform_config rotates"),
        ({"quant_method": "fp8"}, "a block of 128 x 128"),
        ({"quant_method": "fp8", "weight_block_size": [0, 24]}, "quantization_config: weight_block_size"),
    ],
)
def test_a_configuration_that_cannot_be_applied_is_refused_before_loading(saved, tmp_path, config, message):
    shutil.copytree(saved("blocks")[0], tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", {"quantization_config": config})
    with raises("FAILED_PRECONDITION", message):
        hunyuan_image3.estimate(Checkpoint(str(tmp_path)), build())
