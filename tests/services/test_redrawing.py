"""Redrawing and inpainting in the hand-written families, in this process, against diffusers' sibling pipelines."""

from functools import cache

import diffusers as d
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw

from baton.config.checkpoint import MINIATURE, Checkpoint
from baton.v1.gateway_pb2 import Progress
from baton_services.models import loader_of
from baton_services.runtime.activations import decode, peak_of
from baton_services.stages.dit.block_runner import BlockRunner
from baton_services.stages.dit.job import PreviewLatents
from baton_services.stages.dit.pictures import with_overlay
from baton_services.stages.dit.scheduler import Scheduler
from baton_services.stages.dit.tiles import encode_within_memory
from baton_services.weights.build import BuildConfig
from tests.support.cases import assert_close, psnr, raises
from tests.support.in_process import InProcess
from tests.support.pipelines import cases_for, draw
from tests.support.real_size import write_real_config

SIBLINGS = {
    "qwen_image": (d.QwenImageImg2ImgPipeline, d.QwenImageInpaintPipeline),
    "z_image": (d.ZImageImg2ImgPipeline, d.ZImageInpaintPipeline),
    "flux": (d.FluxImg2ImgPipeline, d.FluxInpaintPipeline),
}
each_family = pytest.mark.parametrize("name", SIBLINGS)


def photo(size=(64, 64), seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def mask(size=(64, 64)):
    """A white ellipse, with a light and a dark grey patch. No edge follows the latents'."""
    picture = Image.new("L", size)
    pen = ImageDraw.Draw(picture)
    pen.ellipse((11, 5, 45, 43), 255)
    pen.rectangle((3, 46, 20, 59), 150)
    pen.rectangle((37, 46, 58, 59), 100)
    return picture


CAT = {"prompt": "a cat", "seed": 1, "steps": 4, "images": [photo()], "strength": 0.5}


@pytest.fixture(scope="module")
def stacks(pipelines):
    return cache(lambda name: InProcess(MINIATURE if name == "miniature" else pipelines(name)[1]))


def finished(stack, **options):
    stack.denoise(job := stack.dit_job(stack.work(**options)))
    return job


def reference(pipeline, name, images=(), mask=None, keep_unmasked=None, **options):
    if not images:
        return draw(pipeline, **options)
    sibling = SIBLINGS[name][mask is not None](**pipeline.components)
    sibling.set_progress_bar_config(disable=True)
    if name == "qwen_image":
        options["true_cfg_scale"] = options.pop("guidance", 1)
    if name == "flux":
        options.setdefault("guidance", 3.5)
    return draw(sibling, image=images[0], **options, **({"mask_image": mask} if mask else {}))


@each_family
def test_it_equals_diffusers_alone_and_in_a_mixed_batch(pipelines, stacks, name, monkeypatch):
    stack, (unguided, guided, negative, plain) = stacks(name), cases_for(name)
    scaled = (96, 64) if name == "z_image" else (131, 77)  # Z-Image's pipelines cannot scale a picture
    cases = [
        plain,
        unguided | {"images": [photo()]},
        guided | {"images": [photo(seed=1)], "strength": 0.7},
        negative | {"images": [photo(scaled)], "strength": 1},
        plain | {"images": [photo()], "mask": mask(), "keep_unmasked": False},
        negative | {"images": [photo(scaled)], "mask": mask(scaled), "keep_unmasked": False, "strength": 0.5},
    ]
    jobs, widths, predict = [stack.dit_job(stack.work(**case)) for case in cases], [], stack.runner.predict
    monkeypatch.setattr(stack.runner, "predict", lambda states: widths.append(len(states)) or predict(states))
    with torch.inference_mode():
        while running := [job for job in jobs if not job.finished]:
            Scheduler(stack.runner, 8).step(running, [])
    assert widths[0] == 4
    for case, job in zip(cases, jobs, strict=True):
        wanted = reference(pipelines(name)[0], name, **case)
        assert psnr(stack.runner.decode(job.results[0]), wanted) >= 70
        assert_close(finished(stack, **case).results[0], job.results[0])
    other = finished(stack, **case | {"images": [photo(scaled, seed=2)]})
    assert psnr(stack.runner.decode(other.results[0]), wanted) < 50  # so a wrong picture would show


@each_family
def test_the_posterior_is_the_autoencoders(pipelines, stacks, name):
    """A random autoencoder's mean is small beside its deviation, so pictures say little about it."""
    vae, model, pixels = pipelines(name)[0].vae, stacks(name).dit, torch.randn(1, 3, 32, 48)
    with torch.inference_mode():
        found = vae.encode(pixels[:, :, None] if name == "qwen_image" else pixels).latent_dist
        mean, deviation = model.posterior(pixels).chunk(2, dim=1)
        for own, raw in ((mean, found.mean), (mean + deviation, found.mean + found.std)):
            assert_close(model.decode(own).flatten(), vae.decode(raw).sample.flatten())


@pytest.mark.parametrize("name", ["flux", "miniature"])
def test_a_second_edit_does_not_encode_the_picture_again(stacks, name):
    stack, calls = stacks(name), []
    first = CAT | {"images": [photo(seed=5)]}
    with stack.dit.vae.encoder.register_forward_hook(lambda *_: calls.append(1)):
        once = finished(stack, **first).results[0]
        finished(stack, **first | {"prompt": "a dog", "seed": 2, "n": 2, "strength": 0.9, "mask": mask()})
        assert finished(stack, **first).results[0].equal(once)
        assert len(calls) == 1
        finished(stack, **first | {"cache_salt": "another tenant"})
        finished(stack, **first | {"images": [photo(seed=6)]})
        assert len(calls) == 3


def test_each_of_several_images_is_that_of_its_own_seed(stacks):
    stack = stacks("flux")
    assert_close(finished(stack, **CAT, n=2).results[1], finished(stack, **CAT | {"seed": 2}).results[0])


def test_progress_and_previews_count_the_steps_that_run(stacks):
    job = finished(stacks("flux"), **CAT | {"steps": 10, "strength": 0.35}, previews=1, mask=mask())
    progress = [(event.step, event.total) for event in job.outbox if isinstance(event, Progress)]
    [preview] = [event for event in job.outbox if isinstance(event, PreviewLatents)]
    assert (job.report.steps.total, progress[-1], preview.step) == (4, (4, 4), 2)
    assert preview.latents[:, 0].equal(job.results[0][:, 0])  # outside the mask, both are the picture's


def test_a_strength_cuts_given_sigmas(stacks):
    stack, plain = stacks("flux"), CAT | {"steps": None}
    cut = finished(stack, **plain, additional_information={"sigmas": [1, 0.9, 0.6, 0.2]})
    whole = finished(stack, **plain | {"strength": 1}, additional_information={"sigmas": [0.6, 0.2]})
    assert cut.results[0].equal(whole.results[0])


def test_mag_cache_reads_its_table_where_the_steps_are_in_the_whole_schedule(stacks):
    config = {"mag_ratios": [9, 9, 9, 9, 9, 1, 9, 1]}
    job = finished(stacks("flux"), **CAT | {"steps": 8}, cache_backend="mag_cache", cache_config=config)
    assert list(job.report.step_cache.computed) == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("name", "own", "drawn"),
    [
        ("flux", (64, 96), (64, 96)),
        ("flux", (75, 50), (64, 48)),
        ("flux", (3000, 1500), (1536, 768)),
        ("miniature", (64, 64), (64, 64)),
        ("miniature", (201, 333), (64, 96)),
    ],
)
def test_the_size_follows_the_picture(stacks, name, own, drawn):
    options = CAT | {"prompt": "a cat in the snow", "images": [photo(own)]}
    work = stacks(name).work(**options)
    assert [(size.width, size.height) for size in work.dit.sizes] == [drawn]
    assert len(work.notices) == (own != drawn)
    assert all("is redrawn at {}x{}".format(*drawn) in notice for notice in work.notices)
    inpaint = stacks(name).work(**options, mask=mask(own))
    assert not inpaint.notices
    assert with_overlay(photo(drawn), inpaint.dit.overlay).size == own


def test_notices_tell_of_a_default_strength_and_of_a_mask_that_does_nothing(stacks):
    stack, speck = stacks("flux"), Image.new("L", (64, 64))
    assert "default strength, 0.6" in stack.work(**CAT | {"strength": None}).notices[0]
    speck.putpixel((20, 20), 255)
    assert "nothing was redrawn" in finished(stack, **CAT, mask=speck).report.notices[0]
    assert not finished(stacks("miniature"), **CAT, mask=speck).report.notices  # it redraws each latent under white


@pytest.mark.parametrize(
    ("name", "options", "field"),
    [
        ("flux", {"images": [photo()] * 2, "strength": None}, "images"),
        ("flux", {"strength": 1e-20}, "strength"),
        ("miniature", {"strength": 1e-20}, "strength"),
        ("miniature", {"mask": mask(), "size": "9000x9000"}, "size"),
        ("flux", {"additional_information": {"latents": np.zeros((4, 8, 8))}}, "additional_information.latents"),
    ],
)
def test_what_cannot_be_redrawn_is_refused_by_name(stacks, name, options, field):
    with raises("INVALID_ARGUMENT", field=field):
        stacks(name).work(**CAT | options)


def test_the_worker_refuses_a_picture_that_is_not_of_the_size(stacks):
    stack = stacks("flux")
    stack.runner.check(dit := stack.work(**CAT, mask=mask()).dit)
    dit.sizes[0].width = 96
    with raises("INVALID_ARGUMENT", field="redrawing.pixels"):
        stack.runner.check(dit)


def test_tiles_encode_what_the_whole_does_and_shrink_when_memory_runs_out():
    def encode(pixels):
        if pixels.shape[-1] > 256:
            raise torch.OutOfMemoryError
        return F.avg_pool2d(pixels, 8).repeat(1, 2, 1, 1)

    pixels = torch.randn(3, 400, 720)
    assert_close(encode_within_memory(encode, pixels, 128, 8), F.avg_pool2d(pixels, 8).repeat(2, 1, 1))


def test_the_encoder_has_the_decoders_tiles(stacks):
    stack, sides = stacks("flux"), []
    work = stack.work(**CAT | {"images": [photo((96, 96))]})
    job = stack.dit_job(work)
    job._runner = BlockRunner(stack.dit, vae_tile=64)
    with stack.dit.vae.encoder.register_forward_pre_hook(lambda _, inputs: sides.append(inputs[0].shape[2:])):
        stack.denoise(job)
    assert sides == [(64, 64)] * 4


@pytest.mark.parametrize("pipeline", [None, "hunyuan_image3_dit"])
def test_the_miniature_stays_closer_to_the_picture_at_a_lower_strength(stacks, pipeline):
    stack = InProcess(MINIATURE, pipeline) if pipeline else stacks("miniature")

    def picture(prompt, **options):
        return stack.draw(stack.dit_job(stack.work(prompt, size="64x64", steps=10, **options)))

    cat, dog = picture("a cat in the snow", seed=1), picture("a dog at night", seed=2)
    redrawn = [picture("a dog at night", seed=2, images=[cat], strength=strength) for strength in (0.1, 0.3, 1)]
    assert psnr(redrawn[0], cat) > psnr(redrawn[1], cat) + 3
    assert redrawn[2] == dog


def test_a_uuid_means_the_latest_picture_in_every_task(stacks):
    stack, by_name = stacks("miniature"), {"images": [{"uuid": "mine"}]}
    stack.work(**CAT | {"images": [{"uuid": "mine", "data": photo()}]})
    assert stack.work("make it night", **by_name).prompt == stack.work("make it night", images=[photo()]).prompt
    stack.work("make it night", images=[{"uuid": "mine", "data": photo(seed=1)}])
    assert stack.work(**CAT | by_name).dit == stack.work(**CAT | {"images": [photo(seed=1)]}).dit


@pytest.mark.parametrize("prompt", ["make it night", "a dog", ""])
def test_the_miniature_asks_for_the_whole_result_in_the_prompt(stacks, prompt):
    [hint] = stacks("miniature").work(**CAT | {"prompt": prompt}, mask=mask()).notices
    assert "describe the whole result" in hint


def test_the_real_encoder_fits_in_the_room_that_is_kept_for_the_decoder(tmp_path):
    write_real_config(tmp_path)
    build = BuildConfig("dit", False, torch.device("cuda"), torch.bfloat16)
    checkpoint = Checkpoint(str(tmp_path))
    model = loader_of(checkpoint).estimate(checkpoint, build).meta_model()
    with torch.inference_mode():
        encode = peak_of(lambda: model.posterior(torch.zeros(1, 3, model.tile, model.tile, device=model.device)))
        assert 0 < encode < peak_of(lambda: decode(model, model.tile))
