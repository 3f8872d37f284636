"""Quantized and single-file checkpoints draw what their own libraries draw from them."""

import shutil
import sys
from functools import cache

import diffusers as d
import gguf
import numpy as np
import pytest
import torch
import transformers as t
from safetensors.torch import load_file
from structlog.testing import capture_logs

from baton.config.checkpoint import Checkpoint
from baton_services.backends.quantized import QuantizedWeight
from baton_services.models import load_model, loader_of
from baton_services.weights import bnb
from baton_services.weights.build import BuildConfig
from baton_services.weights.components import Components
from baton_services.weights.gguf_files import read_gguf
from tests.support import single_files as files
from tests.support.cases import edit_json, psnr, raises
from tests.support.causal_lms import tiny_causal_lm, tiny_config
from tests.support.in_process import InProcess, last_logits
from tests.support.pipelines import draw, save_lora
from tests.support.quantized_repos import BNB, quantized_copy
from tests.support.stock import pictures_of
from tests.support.zoo import unets

CAT = {"prompt": "a cat", "seed": 1, "size": "64x64", "steps": 3}
CPU = torch.device("cpu")
both_ways = pytest.mark.parametrize("way", [None, pytest.param("stock", marks=pytest.mark.slow)])


def picture(model, way=None, scales=None, **keys):
    stack = InProcess(model, way, **keys)
    if stack.is_stock:
        return pictures_of(stack, [CAT | {"scales": scales}])[0]
    return stack.draw(stack.dit_job(stack.work(**CAT), scales=scales))


def drawn(pipeline, **networks):
    """What diffusers draws with these networks in the pipeline."""
    changed = type(pipeline)(**pipeline.components | networks)
    changed.set_progress_bar_config(disable=True)
    return draw(changed, **CAT)


def from_single_file(pipeline, folder, file, part="transformer", **options):
    with files.flux_converter_for(32):
        file = file if isinstance(file, dict) else str(file)
        return type(getattr(pipeline, part)).from_single_file(file, config=str(folder), subfolder=part, **options)


def loaded(folder, kind="dit", stock=False, quantize=None, **components):
    checkpoint = Checkpoint(str(folder), replacements={name: str(file) for name, file in components.items()})
    checkpoint.family = "stock" if stock else None
    build = BuildConfig(kind, False, CPU, torch.float32, quantize)
    return loader_of(checkpoint).estimate(checkpoint, build), load_model(checkpoint, build), checkpoint


def held_bytes(network):
    parts = [(own.qdata, own.scale) if isinstance(own, QuantizedWeight) else (own,) for own in network.parameters()]
    return sum(part.untyped_storage().nbytes() for own in parts for part in own)


@pytest.fixture(scope="module")
def flux_gguf(pipelines, tmp_path_factory):
    file = tmp_path_factory.mktemp("gguf") / "flux-Q4_0.gguf"
    return files.save_gguf(files.original(pipelines("flux")[0].transformer), file, "flux", "Q4_0")


@pytest.fixture(scope="module")
def unet_pipelines(tmp_path_factory):
    @cache
    def make(name):
        torch.manual_seed(0)
        pipeline, folder = getattr(unets, name)(), tmp_path_factory.mktemp(name)
        pipeline.save_pretrained(folder)
        for weights in folder.rglob("*.safetensors"):  # a base needs none
            weights.unlink()
        return pipeline, folder

    return make


@pytest.mark.parametrize(
    ("name", "way", "kind"),
    [("flux", None, "Q4_0"), ("flux", "stock", "Q8_0"), ("z_image", None, "Q5_1"), ("qwen_image", None, "Q4_1")],
)
def test_a_gguf_transformer(pipelines, tmp_path, name, way, kind):
    pipeline, folder = pipelines(name)
    file = files.save_gguf(files.original(pipeline.transformer), tmp_path / "a.gguf", name, kind)
    settings = d.GGUFQuantizationConfig(compute_dtype=torch.float32)
    wanted = drawn(pipeline, transformer=from_single_file(pipeline, folder, file, quantization_config=settings))
    found = psnr(picture(folder, way, components={"transformer": file}), wanted)
    assert found >= 60
    assert found > psnr(drawn(pipeline), wanted) + 3  # so the file shows


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q5_0", "IQ4_NL", "IQ4_XS"])
def test_gguf_blocks_and_any_rows_of_them_widen_as_in_llama_cpp(tmp_path, kind):
    kind, random = gguf.GGMLQuantizationType[kind], np.random.default_rng(0)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (6, 512 // values * size), dtype=np.uint8)
    blocks[:, 1::2] &= 0x2F  # so that any two bytes are a small float16
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "flux")
    writer.add_array("comfy.gguf.orig_shape.kernel", [4, 48, 4, 4])
    for name in ("matrix", "kernel"):
        writer.add_tensor(name, blocks, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    stored, wanted = read_gguf(tmp_path / "a.gguf")[1], torch.from_numpy(gguf.dequantize(blocks, kind))
    rows, most = torch.tensor([4, 0, 4]), 2e-3 * wanted.abs().max()  # diffusers widens in float16
    assert (stored["matrix"].read().rows(rows).widened(torch.float32) - wanted[rows]).abs().max() < most
    assert (stored["kernel"].read() - wanted.view(4, 48, 4, 4)).abs().max() < most


@pytest.mark.parametrize(
    ("name", "way", "part", "architecture"),
    [
        ("flux", None, "text_encoder_2", "t5encoder"),
        ("z_image", None, "text_encoder", "qwen3"),
        ("qwen_image", None, "text_encoder", "qwen2vl"),
        ("qwen_image", "stock", "text_encoder", "qwen2vl"),  # which takes the vision tower from the base
    ],
)
def test_a_gguf_text_encoder(pipelines, tmp_path, name, way, part, architecture):
    pipeline, folder = pipelines(name)
    own = getattr(pipeline, part)
    file = files.save_gguf(
        files.llama_cpp(own), tmp_path / "a.gguf", architecture, "Q4_0", {f"{architecture}.block_count": 2}
    )
    if name == "qwen_image":  # transformers has no loader for it
        network, kind = type(own).from_pretrained(folder / part), gguf.GGMLQuantizationType.Q4_0
        for key, weight in network.named_parameters():
            if weight.ndim == 2 and "visual" not in key:
                weight.data = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.data.numpy(), kind), kind))
    else:
        network = type(own).from_pretrained(tmp_path, gguf_file=file.name, config=own.config)
    wanted = drawn(pipeline, **{part: network})
    found = psnr(picture(folder, way, components={part: file}), wanted)
    assert found >= 50  # transformers widens in float32, and Baton as diffusers does, in float16
    assert found > psnr(drawn(pipeline), wanted) + 3


@pytest.mark.parametrize(
    ("name", "way", "style"),
    [("flux", None, "plain"), ("flux", "stock", "old"), ("z_image", None, "new"), ("qwen_image", None, "old")],
)
def test_a_float8_file_of_comfyui(pipelines, tmp_path, name, way, style):
    """diffusers reads no scales, so it gets the values that they stand for."""
    pipeline, folder = pipelines(name)
    stored, values = files.in_float8(files.prefixed(files.DENOISER, files.original(pipeline.transformer)), style)
    file = files.save(stored, tmp_path / "A.SAFETENSORS" if style == "new" else tmp_path / "a.safetensors")
    values = {key.removeprefix(files.DENOISER): own for key, own in values.items()}
    wanted = drawn(pipeline, transformer=from_single_file(pipeline, folder, file if style == "plain" else values))
    found = psnr(picture(folder, way, components={"transformer": file}), wanted)
    assert found >= 70
    assert found > psnr(drawn(pipeline), wanted) + 3


@pytest.mark.parametrize(
    ("name", "way", "kind"),
    [
        ("flux", None, "nf4"),
        ("z_image", "stock", "nf4"),
        ("qwen_image", None, "fp4"),
        ("glm_image", None, "ao-int8"),
        ("flux", None, "int8"),
        ("z_image", None, "int8, weights only"),  # rounding its inputs too moves this one's picture by far more
        ("flux", None, "ao-int8"),
        ("z_image", None, "ao-fp8"),
    ],
)
def test_a_repo_that_a_library_quantized(pipelines, tmp_path, name, way, kind):
    networks = quantized_copy(*pipelines(name), kind, tmp_path)
    found = psnr(picture(tmp_path, way), drawn(pipelines(name)[0], **networks))
    assert found >= (45 if kind == "int8" else 70)  # bitsandbytes also rounds an 8-bit layer's input


def test_a_4_bit_single_file_with_fused_weights(pipelines, tmp_path):
    (pipeline, folder), library = pipelines("flux"), bnb.functional()
    stored, values = files.original(pipeline.transformer), files.original(pipeline.transformer)
    for name in [name for name, own in values.items() if own.ndim == 2]:
        stored[name], state = library.quantize_4bit(values[name], quant_type="nf4")
        values[name] = library.dequantize_4bit(stored[name], state)
        stored |= files.prefixed(f"{name}.", state.as_dict(packed=True))
    file = files.save(files.prefixed(files.DENOISER, stored), tmp_path / "a.safetensors")
    wanted = drawn(pipeline, transformer=from_single_file(pipeline, folder, values))
    assert psnr(picture(folder, components={"transformer": file}), wanted) >= 70


@pytest.mark.parametrize("kind", ["gguf", "nf4", "blocks"])
def test_a_quantized_language_model(tmp_path, kind):
    network, folder, replacements = tiny_causal_lm(tiny_config("llama", tie_word_embeddings=True)), tmp_path / "a", {}
    network.save_pretrained(folder)
    if kind == "gguf":
        sizes = {"block_count": 4, "attention.head_count": 4, "attention.head_count_kv": 2}
        file = files.save_gguf(
            files.llama_cpp(network), tmp_path / "a.gguf", "llama", keys=files.prefixed("llama.", sizes)
        )
        replacements = {"model": file}
        reference = type(network).from_pretrained(tmp_path, gguf_file=file.name, config=network.config)
    elif kind == "nf4":
        reference = type(network).from_pretrained(folder, quantization_config=t.BitsAndBytesConfig(**BNB[kind]))
        reference.save_pretrained(folder := tmp_path / "b")
        for layer in reference.modules():
            layer.support_avx512bf16_for_cpu = False
    else:
        state = load_file(folder / "model.safetensors")
        for name in [name for name in state if "_proj" in name]:
            scales = (1 + torch.rand(len(state[name]) // 16, state[name].shape[1] // 32)) / 500
            state[name] = (state[name] / torch.kron(scales, torch.ones(16, 32))).to(torch.float8_e4m3fn)
            state[f"{name}_scale_inv"] = scales
        files.save(state, folder / "model.safetensors", {"format": "pt"})
        edit_json(
            folder / "config.json", {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 32]}}
        )
        reference = type(network).from_pretrained(folder, dtype=torch.float32)
    ids = list(range(30, 50))
    wanted = reference(torch.tensor([ids])).logits[0, -1]
    estimate, model, _ = loaded(folder, "ar", **replacements)
    error = (last_logits(model.model, [ids])[0] - wanted).norm()
    assert error < 2e-3 * wanted.norm() < (network(torch.tensor([ids])).logits[0, -1] - wanted).norm()
    assert estimate.weight_bytes < 0.6 * held_bytes(network)


@pytest.mark.parametrize(("name", "marks"), [("sd15", ()), ("sdxl", ()), ("sdxl", ("v_pred", "ztsnr"))])
def test_a_whole_pipeline_in_one_file(unet_pipelines, tmp_path, name, marks):
    pipeline, base = unet_pipelines(name)
    state = {key: own.half() if own.is_floating_point() else own for key, own in files.whole_pipeline(pipeline).items()}
    file = files.save(state | dict.fromkeys(marks, torch.zeros(0)), tmp_path / "a.safetensors")
    # diffusers tells SDXL's two encoders apart by their widths, which are equal here.
    given = {"text_encoder_2": pipeline.text_encoder_2.half().float()} if name == "sdxl" else {}
    reference = type(pipeline).from_single_file(str(file), config=str(base), **given)
    if marks:
        settings = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}
        reference.scheduler = type(pipeline.scheduler).from_config(pipeline.scheduler.config, **settings)
    assert psnr(picture(base, components={"all": file}), drawn(reference)) >= 60


@both_ways
def test_all_of_flux_in_one_file_and_another_autoencoder(pipelines, tmp_path, way):
    pipeline, folder = pipelines("flux")
    base = shutil.copytree(folder, tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    state = {as_in_comfyui(key): own for key, own in files.whole_pipeline(pipeline).items()}
    whole = files.save(state, tmp_path / "whole.safetensors")
    assert psnr(picture(base, way, components={"all": whole}), drawn(pipeline)) >= 70
    vae = files.save(files.original(other := type(pipeline.vae).from_config(pipeline.vae.config)), tmp_path / "ae.sft")
    assert psnr(picture(base, way, components={"all": whole, "vae": vae}), drawn(pipeline, vae=other)) >= 70


def as_in_comfyui(name):
    return name.replace("_norm.scale", "_norm.weight")  # as ComfyUI saves FLUX's norms


@both_ways
def test_a_folder_brings_its_own_configuration(pipelines, tmp_path, way):
    pipeline, folder = pipelines("flux")
    edit_json(shutil.copytree(folder / "vae", tmp_path / "other/vae") / "config.json", {"scaling_factor": 0.3})
    wanted = drawn(pipeline, vae=d.AutoencoderKL.from_pretrained(tmp_path / "other/vae"))
    assert psnr(picture(folder, way, components={"vae": tmp_path / "other"}), wanted) >= 70
    before, after = (loaded(folder, stock=bool(way), **own)[1] for own in ({}, {"vae": tmp_path / "other/vae"}))
    assert before.stage_id != after.stage_id


@both_ways
def test_an_adapter_applies_on_top(pipelines, flux_gguf, tmp_path, way):
    save_lora("flux", tmp_path)
    pipeline, folder = pipelines("flux")
    settings = d.GGUFQuantizationConfig(compute_dtype=torch.float32)
    transformer = from_single_file(pipeline, folder, flux_gguf, quantization_config=settings)
    reference = type(pipeline).from_pretrained(folder, transformer=transformer)
    without = drawn(reference)
    reference.load_lora_weights(tmp_path / "lora")
    keys = {"components": {"transformer": flux_gguf}, "adapters": {"style": str(tmp_path / "lora")}}
    found = picture(folder, way, {"style": 1.0}, **keys)
    assert psnr(found, drawn(reference)) >= 60 > 45 > psnr(found, without)


@pytest.mark.parametrize(("stock", "kind"), [(False, "gguf"), (False, "plain"), (False, "new"), (True, "gguf")])
def test_the_weights_stay_small_and_the_estimate_knows(pipelines, flux_gguf, tmp_path, stock, kind):
    pipeline, folder = pipelines("flux")
    state = files.original(pipeline.transformer)
    file = flux_gguf if kind == "gguf" else files.save(files.in_float8(state, kind)[0], tmp_path / "a.safetensors")
    estimate, model, _ = loaded(folder, stock=stock, transformer=file)
    transformer = model.model.networks["transformer"] if stock else model.model.transformer
    assert held_bytes(transformer) < 0.4 * held_bytes(pipeline.transformer)
    assert estimate.weight_bytes == held_bytes(transformer) + held_bytes(pipeline.vae)


@pytest.mark.parametrize(
    ("stock", "kind", "part"),
    [
        (False, "dit", "transformer"),
        (True, "dit", "transformer"),
        (False, "encoder", "text_encoder_2"),
        (True, "encoder", "text_encoder_2"),
    ],
)
def test_the_weights_id_follows_the_file_and_the_fingerprint_does_not(pipelines, tmp_path, stock, kind, part):
    pipeline, folder = pipelines("flux")
    stored, _ = files.in_float8(getattr(pipeline, part).state_dict(), "new")
    scale = min(name for name in stored if name.endswith("_scale") and "block" in name)
    first, copy = (files.save(stored, tmp_path / f"{name}.safetensors") for name in "ab")
    other = files.save(stored | {scale: 2 * stored[scale]}, tmp_path / "c.safetensors")
    given = [{}, *({part: str(file)} for file in (first, other, copy))]
    checkpoints = [Checkpoint(str(folder), replacements=own) for own in given]
    if stock:  # loading would try the pipeline each time
        ids = [Components(own, {}).identity(part) for own in checkpoints]
    else:
        ids = [load_model(own, BuildConfig(kind, False, CPU, torch.float32)).stage_id for own in checkpoints]
    assert len(set(ids)) == 3
    assert ids[1] == ids[3]
    assert len({own.fingerprint for own in checkpoints}) == 1


@pytest.mark.parametrize("stock", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_quantize_applies_to_a_file_of_floats_and_says_that_it_leaves_a_quantized_one(
    pipelines, flux_gguf, tmp_path, stock
):
    pipeline, folder = pipelines("flux")
    file = files.save(files.original(pipeline.transformer), tmp_path / "a.safetensors")
    way = "stock" if stock else None
    wanted = picture(folder, way, quantize="int8")
    assert psnr(picture(folder, way, quantize="int8", components={"transformer": file}), wanted) >= 70
    with capture_logs() as logs:
        estimate = loaded(folder, stock=stock, quantize="int8", transformer=flux_gguf)[0]
    assert any("stored quantized" in record["event"] for record in logs)
    assert estimate.weight_bytes == loaded(folder, stock=stock, transformer=flux_gguf)[0].weight_bytes


LAYER = "double_blocks.0.img_attn.qkv."
FAULTS = {
    "FLUX.1-schnell": lambda state: {name: own for name, own in state.items() if "guidance" not in name},
    "no place for steering.weight": lambda state: state | {"steering.weight": torch.ones(2, 2)},
    "no place for .*pre_quant_scale": lambda state: state | {LAYER + "pre_quant_scale": torch.ones(32)},
    "x_embedder.weight has the shape": lambda state: state | {"img_in.weight": torch.ones(32, 64)},
    "has lost its scale": lambda state: state | {LAYER + "weight": torch.full((96, 32), 448.0).to(torch.float8_e4m3fn)},
    "fills the range": lambda state: state | {LAYER + "weight": (1 - 440 * torch.eye(96, 32)).to(torch.float8_e4m3fn)},
    "is stored as U8": lambda state: state | {LAYER + "weight": torch.ones(96, 16, dtype=torch.uint8)},
    "convrot": lambda state: (
        files.in_float8(state, "new")[0] | {LAYER + "comfy_quant": files.as_bytes({"convrot": True})}
    ),
    "holds other networks, and no transformer": lambda state: files.prefixed("vae.", state),
    "no place for extra": lambda state: files.prefixed(files.DENOISER, state) | {"extra": torch.ones(1)},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_file_that_does_not_fit_is_refused(pipelines, tmp_path, message):
    pipeline, folder = pipelines("flux")
    file = files.save(FAULTS[message](files.original(pipeline.transformer)), tmp_path / "a.safetensors")
    with raises("FAILED_PRECONDITION", message):
        loaded(folder, transformer=file)


def test_other_mistakes_are_named(pipelines, flux_gguf, tmp_path, monkeypatch):
    flux, z_image = pipelines("flux")[1], pipelines("z_image")[1]
    (cut := tmp_path / "cut.gguf").write_bytes(flux_gguf.read_bytes()[:-999])
    for folder, components, message in [
        (
            z_image,
            {"transformer": flux_gguf},
            "does not fit the transformer .* a file for black-forest-labs/FLUX.1-dev",
        ),
        (flux, {"vae": flux_gguf}, "does not fit the vae"),
        (flux, {"transformer": z_image}, "holds ZImageTransformer2DModel"),
        (flux, {"unet": flux_gguf}, "no network 'unet'; it has text_encoder, text_encoder_2, transformer, vae, all"),
        (flux, {"transformer": tmp_path / "a.ckpt"}, "is a pickle"),
        (flux, {"transformer": cut}, "truncated or damaged"),
    ]:
        with raises("FAILED_PRECONDITION", message):
            loaded(folder, **components)
    with raises("NOT_FOUND", "no such file"):
        loaded(flux, transformer=tmp_path / "absent.gguf")
    with raises("FAILED_PRECONDITION", "would do nothing"):
        loaded(Checkpoint(None).name, model=flux_gguf)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with raises("FAILED_PRECONDITION", r"pip install 'baton-serve\[gguf\]'"):
        loaded(flux, transformer=cut)
