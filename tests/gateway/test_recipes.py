"""Distilled checkpoints' defaults, `shift` and an empty negative prompt, against diffusers."""

import copy
import json
import shutil

import diffusers
import pytest
import torch

from tests.support.cases import CHECKPOINT, psnr, raises
from tests.support.in_process import InProcess
from tests.support.pipelines import draw, saved

CAT = {"prompt": "a cat", "seed": 1, "size": "64x64"}


def picture(stack, **options):
    return stack.draw(stack.dit_job(stack.work(**CAT, **options)))


def with_fixed_shift(pipeline, shift):
    pipeline = copy.copy(pipeline)
    pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
    return pipeline


def test_z_image_turbo_takes_nine_steps_with_no_guidance(pipelines, tmp_path):
    base, folder = pipelines("z_image")
    path = shutil.copytree(folder, tmp_path / "turbo") / "scheduler/scheduler_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"shift": 3.0}))
    turbo = InProcess(tmp_path / "turbo")
    assert psnr(picture(turbo), draw(with_fixed_shift(base, 3), **CAT, steps=9, guidance=0)) >= 60
    assert "negative_prompt has no effect" in turbo.work(**CAT, negative_prompt="dull").notices[0]
    for work in (turbo.work(**CAT, steps=50, guidance=5), InProcess(folder).work(**CAT)):
        assert (work.dit.steps, work.dit.guidance) == (50, 6)


def test_flux_schnell_takes_four_steps(pipelines, tmp_path):
    schnell = saved("flux", tmp_path, distilled=False)
    assert psnr(picture(InProcess(tmp_path)), draw(schnell, **CAT, steps=4)) >= 60
    assert InProcess(pipelines("flux")[1]).work(**CAT).dit.steps == 28


@pytest.mark.parametrize("name", ["qwen_image", "z_image", "flux"])
def test_shift_draws_as_a_scheduler_with_that_fixed_shift(pipelines, name):
    pipeline, folder = pipelines(name)
    shifted = picture(stack := InProcess(folder), steps=4, shift=3)
    assert psnr(shifted, draw(with_fixed_shift(pipeline, 3), **CAT, steps=4)) >= 60
    assert psnr(shifted, picture(stack, steps=4)) < 50


def test_shift_gives_hunyuan_those_sigmas_and_cannot_go_with_others(tiny):
    given = {"additional_information": {"sigmas": [1, 0.5]}}
    options = {"prompt": "a", "mode": "direct", "seed": 1, "size": "256x256"}
    latents = [tiny.denoise(tiny.dit_job(tiny.work(**options, **own))) for own in ({"steps": 2, "shift": 1}, given)]
    assert torch.equal(*latents)
    with raises("INVALID_ARGUMENT", field="shift"):
        InProcess(CHECKPOINT).work(**options, shift=2, **given)


@pytest.mark.parametrize("guidance", [None, 3])
def test_qwen_image_tells_an_empty_negative_prompt_from_none(pipelines, guidance):
    pipeline, folder = pipelines("qwen_image")
    options = {"steps": 3, "guidance": guidance}
    empty = picture(stack := InProcess(folder), negative_prompt="", **options)
    assert psnr(empty, draw(pipeline, **CAT, negative_prompt="", **options)) >= 60
    assert psnr(empty, picture(stack, **options)) < 50


def test_an_empty_negative_prompt_is_nothing_to_a_text_model():
    assert InProcess(CHECKPOINT, "hunyuan_image3_ar").work("a", negative_prompt="").ar
