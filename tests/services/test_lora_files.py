"""Trainers' adapter files for the families in diffusers' layout, against diffusers' own pictures."""

import copy
import shutil

import peft
import pytest
import torch
from diffusers import FluxPipeline
from safetensors.torch import save_file

from baton.config.checkpoint import Checkpoint
from baton_services.models import flux, load_model
from baton_services.stages.dit.scheduler import Scheduler
from baton_services.weights.build import BuildConfig
from baton_services.weights.peft_files import Target
from tests.support.cases import CHECKPOINT, assert_close, psnr, raises
from tests.support.causal_lms import tiny_config
from tests.support.in_process import InProcess
from tests.support.pipelines import draw

CAT = {"prompt": 'a "cat"', "seed": 1, "size": "64x64", "steps": 2}
TO_V = {
    "qwen_image": "transformer_blocks.0.attn.to_v",
    "flux": "transformer_blocks.0.attn.to_v",
    "z_image": "layers.0.attention.to_v",
}
PEFT, KOHYA = ("lora_A.weight", "lora_B.weight"), ("lora_down.weight", "lora_up.weight")


def noise(*shape):
    return 0.5 * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def lora(layer, endings=PEFT, width_out=32, width_in=32, alpha=None):
    tensors = {f"{layer}.{endings[0]}": noise(2, width_in), f"{layer}.{endings[1]}": noise(width_out, 2).flip(0)}
    return tensors | ({} if alpha is None else {f"{layer}.alpha": torch.tensor(alpha)})


def saved_file(folder, tensors, name="style.safetensors"):
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / name)
    return folder / name


@torch.inference_mode()
def pictures(stack, *choices):
    """One for each choice of scales, from one batch."""
    jobs = [stack.dit_job(stack.work(**CAT), scales=scales) for scales in choices]
    steps = Scheduler(stack.runner, 8)
    while running := [job for job in jobs if not job.finished]:
        steps.step(running, [])
    return [stack.runner.decode(job.results[0]) for job in jobs]


def assert_draws_as(tuned, pipelines, name, source, scale=1.0):
    base, folder = pipelines(name)
    inked, plain = pictures(InProcess(folder, adapters={"ink": str(source)}), {"ink": scale}, None)
    assert psnr(inked, draw(tuned, **CAT)) >= 60
    assert psnr(plain, draw(base, **CAT)) >= 60 > 10 + psnr(plain, inked)


def loaded_by_diffusers(pipelines, name, tensors):
    pipeline = copy.deepcopy(pipelines(name)[0])
    pipeline.load_lora_weights(dict(tensors))
    return pipeline


@pytest.mark.parametrize("name", TO_V)
def test_every_spelling_of_a_layer_draws_what_diffusers_draws_from_its_own(pipelines, tmp_path, name):
    layer, flat = TO_V[name], TO_V[name].replace(".", "_")
    spellings = [
        lora(layer),
        lora(f"base_model.model.{layer}"),
        lora(f"diffusion_model.{layer}", KOHYA),
        lora(layer, ("lora_A.default.weight", "lora_B.default.weight")),
        lora(f"transformer.{layer}", ("lora.down.weight", "lora.up.weight")),
        lora(f"lora_unet_{flat}", KOHYA, alpha=2),
        lora(f"lora_transformer_{flat}", KOHYA, alpha=2.0) | {"diffusion_model.norm_out.diff_b": torch.zeros(3)},
    ]
    files = {f"s{n}": str(saved_file(tmp_path, own, f"{n}.safetensors")) for n, own in enumerate(spellings)}
    plain, *inked = pictures(InProcess(pipelines(name)[1], adapters=files), None, *({key: 1.0} for key in files))
    wanted = draw(loaded_by_diffusers(pipelines, name, lora(f"transformer.{layer}")), **CAT)
    assert min(psnr(own, wanted) for own in inked) >= 60 > 10 + psnr(plain, wanted)


FUSED = lora("lora_unet_double_blocks_0_img_attn_qkv", KOHYA, 96)
LOKR = {"lokr_w1": noise(4, 4), "lokr_w2": noise(8, 8), "alpha": torch.tensor(1e10)}
SPLIT_LOKR = {"lokr_w1": noise(4, 4), "lokr_w2_a": noise(8, 2), "lokr_w2_b": noise(2, 8), "alpha": torch.tensor(3.0)}
FLOAT8 = {key: own.to(torch.float8_e4m3fn) for key, own in lora(f"diffusion_model.{TO_V['qwen_image']}").items()}
FILES = {  # the family, the file, and the same in a form that diffusers applies, if it does not apply that one
    "kohya": ("flux", FUSED | {"lora_unet_double_blocks_0_img_attn_qkv.alpha": torch.tensor(3.0)}, None),
    "xlabs": ("flux", lora("double_blocks.0.processor.qkv_lora1", ("down.weight", "up.weight"), 96), None),
    "comfyui": ("flux", lora("diffusion_model.double_blocks.0.img_attn.qkv", PEFT, 96), FUSED),
    "fal": ("flux", lora("base_model.model.double_blocks.0.img_attn.qkv", PEFT, 96), FUSED),
    "musubi": ("z_image", lora("lora_unet_layers_0_attention_qkv", KOHYA, 96, alpha=3.0), None),
    "twice": (
        "z_image",
        lora("lora_unet_layers_0_attention_out", KOHYA) | lora("lora_unet_layers_0_attention_to_out_0", KOHYA),
        None,
    ),
    "float8": ("qwen_image", FLOAT8, {key: own.float() for key, own in FLOAT8.items()}),
    "lokr": ("z_image", {f"diffusion_model.{TO_V['z_image']}.{key}": own for key, own in LOKR.items()}, None),
    "split lokr": ("z_image", {f"diffusion_model.{TO_V['z_image']}.{k}": own for k, own in SPLIT_LOKR.items()}, None),
    "bias": (
        "flux",
        lora(f"transformer.{TO_V['flux']}") | {f"transformer.{TO_V['flux']}.lora_B.bias": 4 * noise(32)},
        None,
    ),
}


@pytest.mark.parametrize("case", FILES)
def test_a_trainers_file_draws_what_diffusers_draws(pipelines, tmp_path, case):
    name, tensors, same = FILES[case]
    assert_draws_as(
        loaded_by_diffusers(pipelines, name, same or tensors), pipelines, name, saved_file(tmp_path, tensors)
    )


@pytest.mark.parametrize("scale", [1.0, 0.4])
def test_dora_draws_what_diffusers_draws_at_any_scale(pipelines, tmp_path, scale):
    layer = f"transformer.{TO_V['qwen_image']}"
    tensors = lora(layer) | {f"{layer}.lora_magnitude_vector.weight": 1 + 2 * noise(32).abs()}
    tuned = loaded_by_diffusers(pipelines, "qwen_image", tensors)
    tuned.set_adapters("default_0", scale)
    assert_draws_as(tuned, pipelines, "qwen_image", saved_file(tmp_path, tensors), scale)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, lora_alpha=9, target_modules=["to_v"], init_lora_weights=False, use_dora=True),
        peft.LoKrConfig(r=2, alpha=30, target_modules=["to_v"], init_weights=False),
    ],
)
def test_a_folder_that_peft_saved_takes_its_alpha_from_its_settings(pipelines, tmp_path, config):
    tuned = copy.deepcopy(pipelines("z_image")[0])
    torch.manual_seed(0)
    peft.get_peft_model(tuned.transformer, config).save_pretrained(tmp_path)
    assert_draws_as(tuned, pipelines, "z_image", tmp_path)


@pytest.mark.parametrize(
    ("name", "part", "layer", "stored"),
    [
        (
            "qwen_image",
            "text_encoder",
            "model.language_model.layers.0.self_attn.o_proj",
            "text_encoder.model.layers.0.self_attn.o_proj",
        ),
        ("z_image", "text_encoder", "layers.0.self_attn.o_proj", "lora_te_model_layers_0_self_attn_o_proj"),
        (
            "flux",
            "text_encoder_2",
            "encoder.block.0.layer.0.SelfAttention.o",
            "lora_te3_encoder_block_0_layer_0_SelfAttention_o",
        ),
    ],
)
def test_a_text_encoders_layers_equal_the_merged_weights(pipelines, tmp_path, name, part, layer, stored):
    tuned, own = loaded_by_diffusers(pipelines, name, lora(f"transformer.{TO_V[name]}")), lora(stored)
    down, up = own.values()
    getattr(tuned, part).get_submodule(layer).weight.data += up @ down
    assert_draws_as(tuned, pipelines, name, saved_file(tmp_path, own | lora(f"transformer.{TO_V[name]}")))


def test_the_fused_layers_of_the_real_flux_are_split_as_diffusers_splits_them(tmp_path):
    tensors = lora("lora_unet_single_blocks_37_linear1", KOHYA, 7 * 3072, 8, alpha=3.0)
    tensors |= lora("lora_unet_final_layer_adaLN_modulation_1", KOHYA, 2 * 3072, 8)
    converted = FluxPipeline.lora_state_dict(dict(tensors))
    wanted = {
        "transformer." + key.removeprefix("transformer.").removesuffix(".lora_B.weight"): up
        @ converted[key.replace("_B", "_A")]
        for key, up in converted.items()
        if "lora_B" in key
    }
    targets = {name: Target(tuple(update.shape), torch.float32, None) for name, update in wanted.items()}
    updates, _ = flux.LOADER.read_adapter(str(saved_file(tmp_path, tensors)), targets)
    assert len(updates) == 5
    for name, (down, up) in updates.items():
        assert_close(up.T @ down, wanted[name])


@pytest.fixture(scope="module")
def without_weights(pipelines, tmp_path_factory):
    """Loads a model that has only its configuration, so that any refusal comes before its weights are read."""
    root, ignored = tmp_path_factory.mktemp("configs"), shutil.ignore_patterns("*.safetensors")
    shutil.copytree(pipelines("flux")[1], root / "flux", ignore=ignored)
    shutil.copytree(CHECKPOINT, root / "hunyuan", ignore=ignored)
    tiny_config("llama", architectures=["LlamaForCausalLM"]).save_pretrained(root / "llama")

    def load(name, kind, source):
        build = BuildConfig(kind, False, torch.device("cpu"), torch.float32)
        return load_model(Checkpoint(str(root / name)), build, {"ink": str(source)})

    return load


LAYER = f"transformer.{TO_V['flux']}"


@pytest.mark.parametrize(
    ("tensors", "problem"),
    [
        ({f"{LAYER}.dora_scale": torch.ones(32, 1)}, "dora_scale is LyCORIS's form of DoRA"),
        ({f"{LAYER}.hada_w1_a": torch.ones(32, 2)}, "hada_w1_a belongs to a LoHa"),
        ({f"{LAYER}.diff_b": torch.ones(32)}, "diff_b is not a LoRA factor"),
        ({f"{LAYER}.lora_A.weight_scale": torch.ones(())}, "weight_scale is not a LoRA factor"),
        ({f"{LAYER}.lora_A.weight": torch.ones(2, 32, dtype=torch.int8)}, "lora_A.weight is stored as torch.int8"),
        ({f"{LAYER}.lora_A.weight": torch.ones(2, 32) / 0}, "is not finite"),
        ({"transformer.x_embedder.alpha": torch.ones(())}, "x_embedder.alpha is not a LoRA factor with all its"),
        (lora(LAYER, width_in=48), r"updates a weight of \[32, 48\], and .*to_v has \[32, 32\]"),
        (lora(LAYER, KOHYA), "is in the file twice"),
        (FUSED, "img_attn_qkv.* updates .*to_v, and so does another"),
        (lora("lora_unet_double_blocks_7_img_attn_proj", KOHYA), "double_blocks_7.* is for no linear layer"),
        (lora("lora_unet_input_blocks_4_1_proj_in", KOHYA), "input_blocks_4_1_proj_in.* is for no linear layer"),
    ],
)
def test_one_tensor_that_cannot_be_applied_refuses_the_file(without_weights, tmp_path, tensors, problem):
    with raises("FAILED_PRECONDITION", problem):
        without_weights("flux", "dit", saved_file(tmp_path, lora(LAYER) | tensors))


@pytest.mark.parametrize(("name", "kind"), [("flux", "encoder"), ("hunyuan", "ar"), ("llama", "ar")])
def test_every_family_checks_its_adapters_before_its_weights(without_weights, tmp_path, name, kind):
    with raises("NOT_FOUND", "adapter .*absent.* no such"):
        without_weights(name, kind, tmp_path / "absent")
    saved_file(tmp_path, lora("text_encoder.layers.9.q_proj"), "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with raises("FAILED_PRECONDITION", "layers.9.q_proj"):
        without_weights(name, kind, tmp_path)


def test_a_source_that_is_not_one_safetensors_file_says_what_it_is(without_weights, tmp_path):
    (tmp_path / "a.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name in ("b.safetensors", "old.bin"):
        (tmp_path / name).touch()
    for name, problem in (("", "has 2 files, so name one"), ("a.safetensors", "Git LFS"), ("old.bin", "is a pickle")):
        with raises("FAILED_PRECONDITION", problem):
            without_weights("flux", "dit", tmp_path / name)
