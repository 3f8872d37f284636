"""Step caches, compiled blocks, adapters and the memo of pictures, in stock pipelines."""

from functools import cache

import diffusers
import pytest
import torch
from safetensors.torch import save_file

from tests.services.test_compiled_families import compiled_stack
from tests.support.cases import psnr, raises
from tests.support.in_process import InProcess
from tests.support.pipelines import draw
from tests.support.stock import in_batons_terms, job_for, pictures_of, run
from tests.support.zoo import ZOO, Reference, picture, requests_for, save

CAT = {"prompt": "a cat", "seed": 1, "size": "64x64", "steps": 12}
CACHES = {
    "cache_dit": {"residual_diff_threshold": 0.5, "max_warmup_steps": 3, "enable_taylorseer": True},
    "tea_cache": {"coefficients": [0, 0, 0, 1, 0], "rel_l1_thresh": 0.4},
    "mag_cache": {"mag_ratios": [1, 1.02, 0.9, 1.05], "mag_threshold": 0.15},
    "sea_cache": {"sea_threshold": 100},  # the packed latents are filtered on another grid, so the cap must decide
    "step_cache": {"velocity_sim_thresholds": [0.9], "velocity_skip_countdowns": [2]},
}


@pytest.fixture(scope="module")
def both_ways(pipelines):
    return cache(lambda name: (InProcess(pipelines(name)[1]), InProcess(pipelines(name)[1], "stock")))


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    root = tmp_path_factory.mktemp("zoo")
    return cache(lambda name: save(name, root / name) or root / name)


def finished(stack, **request):
    run(stack.runner, {(job := job_for(stack, **request)): 0})
    assert job.error is None
    return stack.runner.decode(job.results[0]), job.report


@pytest.mark.parametrize("backend", CACHES)
def test_a_cache_skips_and_draws_as_in_the_hand_written_family(both_ways, backend):
    """Those are tested against cache-dit's and diffusers' own caches."""
    request = CAT | {"cache_backend": backend, "cache_config": CACHES[backend]}
    request |= {} if backend == "cache_dit" else {"guidance": 3, "negative_prompt": "dull and grey"}
    (wanted, theirs), (got, ours) = (finished(stack, **{"guidance": 1} | request) for stack in both_ways("qwen_image"))
    assert list(ours.step_cache.computed) == pytest.approx(list(theirs.step_cache.computed))
    assert ours.steps.computed < 11
    assert psnr(got, wanted) >= 60


def test_a_cache_over_two_lists_of_blocks_draws_as_in_the_hand_written_family(both_ways):
    request = CAT | {"cache_backend": "mag_cache", "cache_config": CACHES["mag_cache"]}
    (wanted, theirs), (got, ours) = (finished(stack, **request) for stack in both_ways("flux"))
    assert ours.steps.computed == theirs.steps.computed < 11
    assert psnr(got, wanted) >= 60 > psnr(got, finished(both_ways("flux")[1], **CAT)[0])


@pytest.mark.parametrize("backend", ["tea_cache", "mag_cache"])
def test_a_calibration_measures_what_the_hand_written_family_does(both_ways, backend):
    request = CAT | {"cache_backend": backend, "cache_config": {backend.replace("cache", "calibrate"): True}}
    theirs, ours = (finished(stack, **request)[1].step_cache.measured for stack in both_ways("flux"))
    for name in theirs:
        assert list(ours[name]) == pytest.approx(list(theirs[name]), rel=1e-3)


def test_a_skipped_block_does_not_run_and_images_with_caches_share_passes(both_ways):
    stack, rows = both_ways("flux")[1], []
    layer = stack.dit.networks["transformer"].single_transformer_blocks[0].proj_mlp
    hook = layer.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    request = CAT | {"cache_backend": "sea_cache", "cache_config": CACHES["sea_cache"]}
    pictures_of(stack, [request, request | {"seed": 2}])
    hook.remove()
    assert rows == [2] * 5  # steps 0, 3, 6, 9 and 11


def test_a_cache_that_the_network_does_not_allow_is_refused(both_ways, zoo):
    with raises("INVALID_ARGUMENT", "does not allow sea_cache", "cache_backend"):
        (stack := InProcess(zoo("sdxl"))).runner.check(stack.work(**CAT, cache_backend="sea_cache").dit)
    apart = {"cache_backend": "cache_dit", "cache_config": {"independent_branches": True}}
    with raises("INVALID_ARGUMENT", "independent_branches", "cache_config"):
        (stack := both_ways("flux")[1]).runner.check(stack.work(**CAT | apart).dit)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sd15-inpainting", "klein"])
def test_the_warm_ups_graphs_draw_any_batch_as_diffusers_does(monkeypatch, zoo, name):
    runs, case = [], ZOO[name].cases[0]

    def counting(graph, inputs):
        return lambda *arguments: runs.append(1) or graph(*arguments)

    stack, backends = compiled_stack(monkeypatch, zoo(name), counting)
    assert backends.running["blocks"] == "compiled"
    requests = requests_for(ZOO[name], case)
    with torch.compiler.set_stance("fail_on_recompile"):
        runs.clear()
        drawn = pictures_of(stack, [in_batons_terms(request) for request in requests])
    assert runs
    for got, request in zip(drawn, requests, strict=True):
        assert psnr(got, Reference(name, zoo(name)).draw(case, **request)) >= 50


def kohya_lora(unet):
    """Attention, 1 x 1 and 3 x 3 convolutions and a strided one, under the names of SDXL's original code."""
    layers = {
        "middle_block_1_transformer_blocks_0_attn2_to_v": "mid_block.attentions.0.transformer_blocks.0.attn2.to_v",
        "input_blocks_1_0_in_layers_2": "down_blocks.0.resnets.0.conv1",
        "input_blocks_2_0_op": "down_blocks.0.downsamplers.0.conv",
        "middle_block_1_proj_out": "mid_block.attentions.0.proj_out",
        "output_blocks_0_0_skip_connection": "up_blocks.0.resnets.0.conv_shortcut",
    }
    generator, tensors = torch.Generator().manual_seed(0), {}
    shapes = {f"lora_unet_{key}": unet.get_submodule(name).weight.shape for key, name in layers.items()}
    shapes["lora_te1_text_model_encoder_layers_0_mlp_fc1"] = (32, 16)
    for key, (width_out, *rest) in shapes.items():
        tensors[f"{key}.lora_down.weight"] = 0.3 * torch.randn(2, *rest, generator=generator)
        tensors[f"{key}.lora_up.weight"] = 0.3 * torch.randn(width_out, 2, *[1] * len(rest[1:]), generator=generator)
        tensors[f"{key}.alpha"] = torch.tensor(1.0)
    return tensors


def test_each_request_chooses_a_kohya_adapter_of_a_unet_and_its_text_encoder(zoo, tmp_path):
    pipeline, request = diffusers.DiffusionPipeline.from_pretrained(zoo("sdxl")), CAT | {"steps": 3}
    save_file(kohya_lora(pipeline.unet), tmp_path / "ink.safetensors")
    stack = InProcess(zoo("sdxl"), adapters={"ink": str(tmp_path / "ink.safetensors")})
    inked = request | {"scales": {"ink": 0.7}}
    got = pictures_of(stack, [inked, request, inked | {"seed": 2}])
    plain = draw(pipeline, **request)
    pipeline.load_lora_weights(tmp_path / "ink.safetensors", adapter_name="ink")
    pipeline.set_adapters("ink", 0.7)
    wanted = [draw(pipeline, **request), plain, draw(pipeline, **request | {"seed": 2})]
    assert min(map(psnr, got, wanted)) >= 50 > 10 + psnr(wanted[0], plain)


def test_a_second_edit_of_a_picture_does_not_encode_it_again(zoo):
    stack, encoded = InProcess(zoo("klein")), []
    stack.dit.networks["vae"].encoder.register_forward_hook(lambda *_: encoded.append(1))
    request = CAT | {"steps": 2, "images": [picture("64x64", 0)]}
    first = finished(stack, **request)[0]
    finished(stack, **request | {"prompt": "a dog"})
    assert (psnr(finished(stack, **request)[0], first) >= 70, len(encoded)) == (True, 1)
    finished(stack, **request | {"images": [picture("64x64", 1)]})
    finished(stack, **request | {"cache_salt": "another caller's"})
    assert len(encoded) == 3


def test_a_default_for_each_step_is_stretched_to_the_requests_steps(zoo):
    stack, reference = InProcess(zoo("ideogram4")), Reference("ideogram4", zoo("ideogram4"))
    request = CAT | {"steps": 16, "options": {"max_sequence_length": 48}}
    told = request | {"options": request["options"] | {"guidance_schedule": [7.0] * 15 + [3.0]}}
    assert psnr(finished(stack, **request)[0], reference.draw(ZOO["ideogram4"].cases[0], **told)) >= 50
