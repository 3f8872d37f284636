"""The runner for stock pipelines, in process, against the pipelines themselves."""

import gc
import time
import weakref

import diffusers
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_services.stages.dit.job import PreviewLatents
from baton_services.stages.dit.scheduler import Scheduler
from baton_services.stock.paused_call import PausedCall
from tests.support.cases import edit_json, psnr, raises
from tests.support.in_process import InProcess
from tests.support.stock import draw_stock, job_for, paused_threads, run, saved_stock

KINDS = {
    "ddpm": {},
    "ddim": {"pipeline": "DDIMPipeline", "scheduler": "DDIMScheduler"},
    "grey and wide": {"channels": 1, "size": (16, 24)},
    "multistep": {"scheduler": "DPMSolverMultistepScheduler"},
    "consistency": {"pipeline": "ConsistencyModelPipeline", "scheduler": "CMStochasticIterativeScheduler"},
}


@pytest.fixture(scope="module")
def ddpm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddpm")
    return saved_stock(folder), InProcess(folder)


def watch_rows(stack):
    rows = []
    hook = stack.dit.networks["unet"].conv_in.register_forward_hook(lambda _, inputs, y: rows.append(len(y)))
    return rows, hook


@pytest.mark.parametrize("kind", KINDS)
def test_it_draws_the_pipelines_own_picture_alone_and_in_a_mixed_batch(tmp_path, kind):
    pipeline, stack = saved_stock(tmp_path, **KINDS[kind]), InProcess(tmp_path)
    alone = job_for(stack, seed=1, steps=5)
    run(stack.runner, {alone: 0})
    assert psnr(alone.results[0], draw_stock(pipeline, 1, 5)) >= 70
    jobs = [job_for(stack, seed=2, steps=6), job_for(stack, seed=3, steps=4, n=2)]
    rows, _ = watch_rows(stack)
    run(stack.runner, {jobs[0]: 0, jobs[1]: 1})
    assert rows == [1, 3, 3, 3, 3, 1]
    for picture, (seed, steps) in zip(jobs[0].results + jobs[1].results, [(2, 6), (3, 4), (4, 4)], strict=True):
        assert psnr(picture, draw_stock(pipeline, seed, steps)) >= 60
    assert psnr(*jobs[1].results) < 30
    assert [(job.report.steps.total, job.report.steps.computed) for job in jobs] == [(6, 6), (4, 4)]


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 4)), min_size=2, max_size=5), st.integers(1, 4))
def test_a_picture_does_not_depend_on_its_batch_mates(ddpm, requests, max_batch):
    pipeline, stack = ddpm
    jobs = {job_for(stack, seed=seed, steps=steps): arrival for seed, (steps, arrival) in enumerate(requests)}
    run(stack.runner, jobs, max_batch)
    for seed, (job, (steps, _)) in enumerate(zip(jobs, requests, strict=True)):
        assert psnr(job.results[0], draw_stock(pipeline, seed, steps)) >= 60


def test_two_threads_each_take_half_of_a_pass(ddpm):
    pipeline, stack = ddpm
    jobs = [job_for(stack, seed=seed, steps=2) for seed in range(4)]
    rows, hook = watch_rows(stack)
    torch.set_num_threads(2)
    try:
        run(stack.runner, dict.fromkeys(jobs, 0))
    finally:
        torch.set_num_threads(1)
        hook.remove()
    assert rows == [2] * 4
    assert all(psnr(job.results[0], draw_stock(pipeline, seed, 2)) >= 60 for seed, job in enumerate(jobs))


def test_a_seed_draws_the_same_noise_in_bfloat16(tmp_path):
    pipeline, stack = saved_stock(tmp_path), InProcess(tmp_path, dtype=torch.bfloat16)
    assert stack.dit.networks["unet"].conv_in.weight.dtype == torch.bfloat16
    assert 25 < psnr(stack.draw(job_for(stack, seed=1, steps=4)), draw_stock(pipeline, 1, 4)) < 70


def test_previews_are_the_schedulers_guesses(ddpm):
    _, stack = ddpm
    run(stack.runner, {(job := job_for(stack, seed=1, steps=30, previews=2)): 0})
    previews = [event for event in job.outbox if isinstance(event, PreviewLatents)]
    assert [preview.step for preview in previews] == [10, 20]
    early, late = (psnr(stack.runner.decode(preview.latents), job.results[0]) for preview in previews)
    assert early < late


@torch.inference_mode()
def test_a_cancelled_request_leaves_no_thread_and_no_state_behind(ddpm):
    _, stack = ddpm
    Scheduler(stack.runner, 8).step([job := job_for(stack, steps=50, n=3)], [])
    assert len(paused_threads()) == 3
    sample = weakref.ref(job.states[0].request.args[0])
    job.release()
    gc.collect()
    assert (paused_threads(), sample()) == ([], None)


@pytest.mark.parametrize("fault", ["not finite", "raises"])
def test_a_call_that_goes_wrong_fails_alone(ddpm, monkeypatch, fault):
    pipeline, stack = ddpm
    real, jobs = diffusers.DDPMScheduler.step, [job_for(stack, seed=seed, steps=4) for seed in range(3)]

    def step(self, output, timestep, sample, generator):
        if generator.initial_seed() == 1:
            output = output * torch.nan if fault == "not finite" else output[:, :2]
        return real(self, output, timestep, sample, generator)

    monkeypatch.setattr(diffusers.DDPMScheduler, "step", step)
    run(stack.runner, dict.fromkeys(jobs, 0))
    assert ("not finite" if fault == "not finite" else "a step failed") in str(jobs[1].error)
    assert all(psnr(jobs[seed].results[0], draw_stock(pipeline, seed, 4)) >= 60 for seed in (0, 2))
    assert not paused_threads()


def test_steps_that_the_scheduler_refuses_are_named(tmp_path):
    saved_stock(tmp_path, keys={"num_train_timesteps": 20})
    stack = InProcess(tmp_path)
    with raises("INVALID_ARGUMENT", "cannot be larger", "steps"):
        stack.draw(job_for(stack, steps=21, n=2))
    assert not paused_threads()


def test_a_pipeline_that_hangs_fails_alone_and_holds_nobody_up(ddpm, monkeypatch):
    pipeline, stack = ddpm
    real, jobs = diffusers.DDPMScheduler.step, [job_for(stack, seed=seed, steps=4) for seed in range(2)]

    def step(self, output, timestep, sample, generator):
        while generator.initial_seed() == 1:
            time.sleep(0.01)
        return real(self, output, timestep, sample, generator)

    monkeypatch.setattr(diffusers.DDPMScheduler, "step", step)
    monkeypatch.setattr(stack.runner, "_hang_seconds", 3)
    with torch.inference_mode():
        while not jobs[0].finished:
            Scheduler(stack.runner, 8).step(jobs, [])
    assert not jobs[1].finished
    run(stack.runner, dict.fromkeys(jobs, 0))
    assert "own code hung for 3 s" in str(jobs[1].error)
    assert psnr(jobs[0].results[0], draw_stock(pipeline, 0, 4)) >= 60
    assert not paused_threads()


def test_a_denoiser_that_mixes_its_rows_takes_turns(tmp_path, monkeypatch):
    real = diffusers.UNet2DModel.forward

    def mixing(self, sample, timestep):
        output = real(self, sample, timestep)
        return type(output)(sample=output.sample - 0.5 * output.sample.mean(0))

    monkeypatch.setattr(diffusers.UNet2DModel, "forward", mixing)
    pipeline, stack = saved_stock(tmp_path), InProcess(tmp_path)
    assert "batching" not in stack.runner.describe().features
    jobs = [job_for(stack, seed=seed, steps=3) for seed in range(2)]
    rows, _ = watch_rows(stack)
    run(stack.runner, dict.fromkeys(jobs, 0))
    assert rows == [1] * 6
    assert all(psnr(job.results[0], draw_stock(pipeline, seed, 3)) >= 70 for seed, job in enumerate(jobs))


def test_a_pipeline_that_ignores_its_generator_still_draws_its_seeds_picture(ddpm, monkeypatch):
    real, (_, stack) = diffusers.DDPMScheduler.step, ddpm
    monkeypatch.setattr(diffusers.DDPMScheduler, "step", lambda self, y, t, x, generator: real(self, y, t, x))
    alone = stack.draw(job_for(stack, seed=1, steps=4))
    run(stack.runner, dict.fromkeys(jobs := [job_for(stack, seed=seed, steps=4) for seed in range(3)], 0))
    assert psnr(jobs[1].results[0], alone) >= 60


def test_a_checkpoints_own_code_is_refused_and_never_run(tmp_path):
    saved_stock(tmp_path)
    (tmp_path / "unet" / "my_module.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(tmp_path / "model_index.json", {"unet": ["my_module", "MyUNet"]})
    with raises("FAILED_PRECONDITION", "runs no code from a checkpoint"):
        _ = InProcess(tmp_path).runner
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"_class_name": "MyPipeline"}, "diffusers has no DiffusionPipeline named MyPipeline"),
        ({"unet": ["diffusers", "randn"]}, "randn"),
        ({"scheduler": ["diffusers", "PNDMScheduler"]}, "a trial of 4 steps failed.*generator"),
    ],
)
def test_what_cannot_be_loaded_or_run_is_refused_with_the_reason(tmp_path, change, reason):
    saved_stock(tmp_path)
    edit_json(tmp_path / "model_index.json", change)
    with raises("FAILED_PRECONDITION", reason):
        _ = InProcess(tmp_path).runner


def test_pickled_weights_are_not_opened(tmp_path):
    saved_stock(tmp_path / "safe").save_pretrained(tmp_path / "pickled", safe_serialization=False)
    with raises("FAILED_PRECONDITION", "safetensors"):
        _ = InProcess(tmp_path / "pickled").dit


def test_a_call_that_raises_while_it_is_cancelled_harms_nobody():
    def function(pause):
        try:
            pause("waiting")
        finally:
            raise ValueError("its clean-up failed")

    call = PausedCall(function, torch.device("cpu"))
    assert call.wait(10)
    call.close()
    assert not paused_threads()
