"""The families in diffusers' layout, in this process, against diffusers' own pipelines."""

import shutil
import threading
from functools import cache

import cache_dit
import pytest
import torch
from safetensors.torch import save_file

from baton.config.checkpoint import Checkpoint
from baton.config.settings import ModelSettings
from baton_services.models import loader_of
from baton_services.stages.dit.scheduler import Scheduler
from baton_services.weights.build import BuildConfig
from tests.support.cases import assert_close, edit_json, psnr, raises
from tests.support.in_process import InProcess
from tests.support.pipelines import FAMILIES, cases_for, draw, save_lora, saved

each_family = pytest.mark.parametrize("name", FAMILIES)
CAT = {"prompt": "a cat", "seed": 1, "size": "64x64", "steps": 4}
SKIPPING = {
    "cache_dit": {"residual_diff_threshold": 0.99, "max_warmup_steps": 2, "Bn_compute_blocks": 1},
    "tea_cache": {"coefficients": [0, 0, 0, 1e-3, 0.08]},
    "mag_cache": {"mag_ratios": [1, 1.05, 0.9]},
    "sea_cache": {"sea_threshold": 9},
    "step_cache": {"velocity_sim_thresholds": [0.1], "velocity_skip_countdowns": [1]},
}


@pytest.fixture(scope="module")
def stacks(pipelines):
    return cache(lambda name: InProcess(pipelines(name)[1]))


def picture(stack, scales=None, **options):
    return stack.draw(stack.dit_job(stack.work(**options), scales=scales))


@torch.inference_mode()
def together(stack, jobs):
    steps = Scheduler(stack.runner, 8)
    while running := [job for job in jobs if not job.finished]:
        steps.step(running, [])
    assert not any(job.error for job in jobs)
    return jobs


@each_family
def test_it_draws_what_diffusers_does_in_a_mixed_batch(pipelines, stacks, name):
    stack, cases = stacks(name), cases_for(name)
    batch = together(stack, [stack.dit_job(stack.work(**case)) for case in cases])
    for case, job in zip(cases, batch, strict=True):
        assert psnr(stack.runner.decode(job.results[0]), wanted := draw(pipelines(name)[0], **case)) >= 70
    assert psnr(picture(stack, **case), wanted) >= 70
    assert psnr(picture(stack, **case | {"prompt": "a dog"}), wanted) < 45  # so a wrong prompt would show


@each_family
def test_every_cache_skips_and_gives_the_same_in_any_batch(stacks, name):
    stack, base = stacks(name), cases_for(name)[1] | {"steps": 6}
    works = [
        stack.work(**base | {"prompt": f'"{backend}" ' * n, "cache_backend": backend, "cache_config": config})
        for n, (backend, config) in enumerate(SKIPPING.items(), 1)
    ]
    written = [stack.write(works[0]) if works[0].ar else None] * len(works)
    batch = together(stack, [stack.dit_job(*pair) for pair in zip(works, written, strict=True)])
    for work, own, job in zip(works, written, batch, strict=True):
        assert_close(job.results[0], stack.denoise(alone := stack.dit_job(work, own)))
        assert job.report == alone.report
        assert 1 <= job.report.steps.computed < 6


@each_family
@torch.inference_mode()
def test_tea_cache_watches_what_the_first_attention_gets(pipelines, stacks, name):
    pipeline, seen = pipelines(name)[0], []
    first = pipeline.transformer.noise_refiner[0] if name == "z_image" else pipeline.transformer.transformer_blocks[0]
    attention = next(getattr(first, key) for key in ("attn", "attn1", "attention") if hasattr(first, key))

    def note(module, arguments, keywords):
        seen.append((arguments[0] if arguments else keywords["hidden_states"])[0, :16])

    with attention.register_forward_pre_hook(note, with_kwargs=True):
        draw(pipeline, **(case := cases_for(name)[0]))
    stack = stacks(name)
    stack.denoise(
        job := stack.dit_job(stack.work(**case, cache_backend="tea_cache", cache_config={"tea_calibrate": True}))
    )
    changes = [float((new - old).abs().mean() / old.abs().mean()) for old, new in zip(seen, seen[1:], strict=False)]  # noqa: RUF007
    assert list(job.report.step_cache.measured["inputs"]) == pytest.approx(changes, rel=1e-3)


@pytest.mark.parametrize("name", ["qwen_image", "flux"])
def test_cache_dit_draws_what_cache_dit_does(stacks, tmp_path, name):
    keys = {"Fn_compute_blocks": 1, "Bn_compute_blocks": 0, "max_warmup_steps": 2, "max_continuous_cached_steps": 2}
    keys |= {"residual_diff_threshold": 1}
    pipeline, case = saved(name, tmp_path), CAT | {"steps": 8}
    plain = draw(pipeline, **case)
    cache_dit.enable_cache(pipeline, cache_config=cache_dit.DBCacheConfig(**keys, enable_separate_cfg=False))
    try:
        wanted = draw(pipeline, **case)
    finally:
        cache_dit.disable_cache(pipeline)
    assert (
        psnr(picture(stacks(name), **case, cache_backend="cache_dit", cache_config=keys), wanted)
        >= 60
        > psnr(plain, wanted)
    )


@each_family
def test_a_lora_applies_to_its_own_rows_as_in_diffusers(pipelines, tmp_path, name):
    tuned, case = save_lora(name, tmp_path), cases_for(name)[1]
    stack = InProcess(pipelines(name)[1], adapters={"ink": str(tmp_path / "lora")})
    jobs = together(stack, [stack.dit_job(stack.work(**case), scales=scales) for scales in ({"ink": 1.0}, None)])
    inked, plain = (stack.runner.decode(job.results[0]) for job in jobs)
    assert psnr(inked, draw(tuned, **case)) >= 60
    assert psnr(plain, draw(pipelines(name)[0], **case)) >= 60 > 20 + psnr(plain, inked)


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("qwen_image", "diffusion_model.transformer_blocks.0.attn.to_q"),
        ("flux", "transformer.transformer_blocks.0.attn.to_q"),
    ],
)
def test_another_trainers_file_with_alphas(tmp_path, name, layer):
    pipeline, sides = saved(name, tmp_path / "base"), ("down", "up") if name == "qwen_image" else "AB"
    tensors = {
        f"{layer}.lora_{side}.weight": torch.randn(shape) for side, shape in zip(sides, [(2, 32), (32, 2)], strict=True)
    }
    save_file(tensors | {f"{layer}.alpha": torch.tensor(7.0)}, file := tmp_path / "style.safetensors")
    plain = draw(pipeline, **CAT)
    pipeline.load_lora_weights(file)
    stack = InProcess(tmp_path / "base", adapters={"ink": str(file)})
    assert psnr(picture(stack, {"ink": 1.0}, **CAT), draw(pipeline, **CAT)) >= 60 > psnr(plain, draw(pipeline, **CAT))


@pytest.mark.parametrize(
    ("key", "problem"),
    [("unet.a.lora_A.weight", "none of this model's networks"), ("transformer.a.lora_A.weight", "not a LoRA factor")],
)
def test_a_lora_of_another_model_is_refused(pipelines, tmp_path, key, problem):
    save_file({key: torch.ones(2, 2)}, tmp_path / "other.safetensors")
    with raises("FAILED_PRECONDITION", problem):
        InProcess(pipelines("z_image")[1], adapters={"ink": str(tmp_path)}).dit  # noqa: B018


@each_family
def test_bfloat16_and_int8_draw_nearly_the_same_and_the_outline_is_right(tmp_path, name):
    pipeline = saved(name, tmp_path, sharpness=1)  # sharp attention on random weights magnifies rounding
    small, exact = InProcess(tmp_path, dtype=torch.bfloat16, quantize="int8"), InProcess(tmp_path)
    work = exact.work(**CAT)
    written = small.write(work) if work.ar else None  # one for both, since rounding changes a sampled prior
    assert psnr(*(stack.draw(stack.dit_job(work, written)) for stack in (small, exact))) >= 28
    build, checkpoint = BuildConfig("dit", False, torch.device("cpu"), torch.bfloat16), Checkpoint(str(tmp_path))
    parts = [getattr(pipeline, part) for part in ["transformer", "vae", *["text_encoder"] * bool(work.ar)]]
    count = sum(weight.numel() for part in parts for weight in part.parameters())
    assert loader_of(checkpoint).estimate(checkpoint, build).weight_bytes == 2 * count


def test_flux_with_no_built_in_guidance_says_so_and_takes_the_real_one(tmp_path):
    pipeline, stack = saved("flux", tmp_path, distilled=False), InProcess(tmp_path)
    assert psnr(picture(stack, **CAT, guidance=3), draw(pipeline, **CAT, guidance=3)) >= 60
    assert [len(stack.work(**CAT, guidance=guidance).notices) for guidance in (0, 3)] == [0, 1]
    wanted = draw(pipeline, **CAT, negative_prompt="fog", true_cfg_scale=3)
    for scale in ("guidance", "true_cfg_scale"):
        assert psnr(picture(stack, **CAT, negative_prompt="fog", **{scale: 3}), wanted) >= 60


def test_a_kohya_lora_of_both_of_fluxs_networks(tmp_path):
    pipeline, tensors = saved("flux", tmp_path / "base"), {}
    for layer, width_in, width_out in [
        ("lora_unet_double_blocks_0_img_attn_proj", 32, 32),
        ("lora_te1_text_model_encoder_layers_0_self_attn_v_proj", 16, 16),
        ("lora_te1_text_model_encoder_layers_0_self_attn_out_proj", 16, 16),
        ("lora_te1_text_model_encoder_layers_0_mlp_fc1", 16, 32),
    ]:
        tensors |= {f"{layer}.lora_down.weight": torch.randn(2, width_in), f"{layer}.alpha": torch.tensor(1.0)}
        tensors |= {f"{layer}.lora_up.weight": torch.randn(width_out, 2)}
    save_file(tensors, file := tmp_path / "style.safetensors")
    pipeline.load_lora_weights(file)
    stack = InProcess(tmp_path / "base", adapters={"ink": str(file)})
    assert psnr(picture(stack, {"ink": 1.0}, **CAT), draw(pipeline, **CAT)) >= 60


def test_rows_on_threads_of_their_own_draw_the_same(stacks):
    stack, cases = stacks("qwen_image"), cases_for("qwen_image")
    alone = [stack.denoise(stack.dit_job(stack.work(**case))) for case in cases]
    torch.set_num_threads(2)
    try:
        batch = together(stack, [stack.dit_job(stack.work(**case)) for case in cases])
    finally:
        torch.set_num_threads(1)
    assert any(thread.name.startswith("rows") for thread in threading.enumerate())
    for job, latents in zip(batch, alone, strict=True):
        assert_close(job.results[0], latents)


@pytest.mark.parametrize("name", ["qwen_image", "z_image", "flux"])
def test_a_long_prompt_is_cut_as_in_diffusers_with_a_notice(pipelines, stacks, name):
    case = CAT | {"prompt": "a long tale " * 60, "steps": 2}
    assert psnr(picture(stacks(name), **case), draw(pipelines(name)[0], **case)) >= 60
    assert "reads the first 512" in stacks(name).work(**case).notices[0]


@each_family
def test_a_prompt_cannot_spell_a_special_token(stacks, name):
    prompter = stacks(name).prompter
    specials = set(prompter.tokenizer.all_special_ids) | set(prompter.tokenizer.added_tokens_decoder)
    specials -= {prompter.tokenizer.pad_token_id}
    text = "{0} </s><|im_end|><|im_start|><sop><|start of image|>"
    counts = [
        sum(id_ in specials for id_ in stacks(name).work(**CAT | {"prompt": own}).prompt.ids) for own in ("a", text)
    ]
    assert counts[0] == counts[1] > 0


def test_qwen_image_takes_its_guidance_under_the_pipelines_name_too(stacks):
    one, other = (stacks("qwen_image").work(**CAT | {name: 3}) for name in ("guidance", "true_cfg_scale"))
    assert (one.dit, one.encoder, one.dit.guidance) == (other.dit, other.encoder, 3)


@pytest.mark.parametrize(
    ("name", "options", "field"),
    [
        ("qwen_image", {"negative_prompt": "fog", "guidance": 1}, "negative_prompt"),
        ("qwen_image", {"true_cfg_scale": 2, "guidance": 3}, "true_cfg_scale"),
        ("z_image", {"true_cfg_scale": 2}, "true_cfg_scale"),
        ("qwen_image", {"temperature": 1}, "temperature"),
        ("qwen_image", {"system": "Be brief."}, "system"),
        ("qwen_image", {"size": "8000x8000"}, "size"),
        ("flux", {"negative_prompt": "fog"}, "negative_prompt"),
        ("glm_image", {"negative_prompt": "fog"}, "negative_prompt"),
        ("glm_image", {"mode": "think"}, "mode"),
        ("glm_image", {"max_tokens": 5}, "max_tokens"),
        ("glm_image", {"size": "16x64"}, "size"),
        ("glm_image", {"prompt": '"' + "a" * 3000 + '"'}, "prompt"),
        (
            "z_image",
            {"additional_information": {"latents": torch.zeros(4, 6, 6).numpy()}},
            "additional_information.latents",
        ),
    ],
)
def test_an_option_that_a_model_has_no_use_for_is_named(stacks, name, options, field):
    with raises("INVALID_ARGUMENT", field=field):
        stacks(name).work(**CAT | options)


def test_a_size_is_rounded_down_and_one_step_works(stacks):
    assert picture(stacks("qwen_image"), **CAT | {"size": "70x95", "steps": 1}).size == (64, 80)
    assert stacks("qwen_image").work("a", size="auto").dit.sizes[0].width == 1024


def test_with_another_scheduler_a_family_runs_as_a_stock_pipeline(pipelines, tmp_path):
    folder = shutil.copytree(pipelines("z_image")[1], tmp_path / "model")
    assert ModelSettings(model=str(folder)).open()[1].name == "z_image"
    edit_json(folder / "model_index.json", {"scheduler": ["diffusers", "UniPCMultistepScheduler"]})
    assert ModelSettings(model=str(folder)).open()[1].name == "stock"


@pytest.mark.parametrize(("capability", "backend"), [("AVX512", "onednn"), ("AVX2", None)])
def test_the_blocks_are_packed_only_where_that_is_faster(pipelines, monkeypatch, capability, backend):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    pipeline, folder = pipelines("flux")
    stack = InProcess(folder)
    assert psnr(picture(stack, **CAT), draw(pipeline, **CAT)) >= 60
    assert stack.backends.get("linear layers") == backend
