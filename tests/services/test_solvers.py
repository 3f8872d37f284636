"""Solvers for each request: against diffusers' schedulers, in shared batches, and the fitted one."""

import copy

import diffusers as d
import pytest
import torch

from baton.config.solvers import solver_name
from baton.errors import BatonError
from baton_services.models import flow
from baton_services.stages.dit.checks import check_work
from baton_services.stages.dit.solvers import SolverChoice
from baton_services.stages.dit.solvers.fitted import OTHER_SCHEDULE
from tests.support.cases import psnr
from tests.support.in_process import InProcess
from tests.support.solvers import euler_as_fitted
from tests.support.stock import draw_stock, job_for, pictures_of, run, saved_stock
from tests.support.zoo import ZOO, Reference, requests_for, table

FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
SPREAD = 0.3


def velocity(latents, sigma):
    """The true one for pictures that are Gaussian, with the deviation SPREAD."""
    return latents * (sigma - (1 - sigma) * SPREAD**2) / (sigma**2 + (1 - sigma) ** 2 * SPREAD**2)


def solve(name, sigmas, latents):
    choice = SolverChoice(name)
    levels = [*(sigmas[step] for step in choice.visits(len(sigmas) - 1)), 0]
    solver = choice.solver(levels)
    for index, sigma in enumerate(levels[:-1]):
        latents = solver.step(index, latents, velocity(latents, sigma))
    return latents


@pytest.mark.parametrize(
    ("name", "scheduler"),
    [
        ("euler", d.FlowMatchEulerDiscreteScheduler(shift=3)),
        ("heun", d.FlowMatchHeunDiscreteScheduler(shift=3)),
        ("dpmpp_2m", d.DPMSolverMultistepScheduler(flow_shift=3, **FLOW)),
        ("unipc", d.UniPCMultistepScheduler(flow_shift=3, **FLOW)),
    ],
)
def test_a_flow_solver_takes_the_steps_of_diffusers_scheduler(name, scheduler):
    noise = wanted = flow.noise((1, 2, 4, 4), 0)
    scheduler.set_timesteps(7)
    for timestep, sigma in zip(scheduler.timesteps, scheduler.sigmas, strict=False):
        wanted = scheduler.step(velocity(wanted, sigma), timestep, wanted).prev_sample
    torch.testing.assert_close(solve(name, list(dict.fromkeys(scheduler.sigmas.tolist())), noise[0]), wanted[0])


@pytest.mark.parametrize("name", ["heun", "dpmpp_2m", "unipc"])
def test_a_solver_of_the_second_order_ends_nearer_to_the_true_picture_than_euler(name):
    noise, sigmas = flow.noise((2, 4, 4), 0), flow.schedule(30, 1)
    errors = {own: (solve(own, sigmas, noise) - SPREAD * noise).norm() for own in (name, "euler")}
    assert errors[name] < errors["euler"] / 3


def test_names_are_read_as_other_tools_spell_them():
    spellings = {"DPM++ 2M Karras": "dpmpp_2m_karras", "DPM-Solver++": "dpmpp_2m", "Euler a": "euler_ancestral"}
    spellings |= {"uni_pc": "unipc", "DPMSolverMultistepScheduler": "dpmpp_2m", " DDIM": "ddim", "": "own"}
    assert {given: solver_name(given) for given in spellings} == spellings
    with pytest.raises(BatonError, match=r"solver: unknown solver 'rk4'; the solvers are own, euler"):
        solver_name("rk4")


def test_solvers_share_a_batch_of_hunyuan_image_3_and_each_draws_what_it_does_alone(tiny):
    fitted = {"solver": "fitted", "solver_config": euler_as_fitted(flow.schedule(6, 3), [0, 2, 5], directions=2)}
    changes = [{"solver": name} for name in ("own", "heun", "dpmpp_2m", "unipc")] + [fitted]
    shared = {"prompt": "a cat", "mode": "direct", "size": "64x64", "seed": 1, "steps": 6, "shift": 3, "guidance": 3}
    jobs = [job_for(tiny, **shared | change) for change in changes]
    run(tiny.runner, dict(zip(jobs, [0, 1, 0, 2, 1], strict=True)))
    for job, change in zip(jobs, changes, strict=True):
        torch.testing.assert_close(job.results[0], tiny.denoise(job_for(tiny, **shared | change)), atol=1e-4, rtol=0)
    assert min((a.results[0] - b.results[0]).abs().max() for a in jobs for b in jobs if a is not b) > 1e-3
    assert [(job.report.steps.total, job.report.steps.computed) for job in jobs] == [(6, 6)] * 4 + [(6, 3)]

    sigmas = {"sigmas": [flow.schedule(6, 3)[step] for step in (0, 2, 5)]}
    plain = job_for(tiny, **shared | {"steps": None, "shift": None, "additional_information": sigmas})
    torch.testing.assert_close(jobs[-1].results[0], tiny.denoise(plain), atol=1e-4, rtol=0)

    elsewhere = job_for(tiny, **shared | fitted | {"shift": 2})
    assert torch.equal(tiny.denoise(elsewhere), tiny.denoise(job_for(tiny, **shared | {"shift": 2})))
    assert (elsewhere.report.notices, elsewhere.report.steps.computed) == ([OTHER_SCHEDULE], 6)


def test_a_step_that_a_cache_answers_may_lie_between_heuns_two_passes(tiny):
    """Such a step has no pass, and running the model without its blocks would ruin the picture."""
    shared = {"prompt": "a cat", "mode": "direct", "size": "64x64", "seed": 1, "steps": 12, "solver": "heun"}
    keys = {"velocity_sim_thresholds": [-1], "velocity_skip_countdowns": [1]}
    job, passes = job_for(tiny, **shared, cache_backend="step_cache", cache_config=keys), []
    with pytest.MonkeyPatch.context() as patch:
        predict = tiny.runner.predict
        patch.setattr(tiny.runner, "predict", lambda states: passes.append(states[0].will_skip) or predict(states))
        tiny.denoise(job)
    assert passes == [False] * 12


@pytest.mark.parametrize("name", ["qwen_image", "z_image", "flux", "glm_image"])
def test_a_family_and_its_stock_pipeline_agree_on_each_solver(pipelines, name):
    by_hand, stock = (InProcess(pipelines(name)[1], pipeline) for pipeline in (None, "stock"))
    assert by_hand.runner.describe().solvers == stock.runner.describe().solvers
    request = {"prompt": "a cat", "size": "64x64", "seed": 3, "steps": 5, "guidance": 3}
    solvers = ["euler", "heun", "dpmpp_2m", "unipc"]
    drawn = pictures_of(stock, [request | {"solver": solver} for solver in solvers])
    for solver, picture in zip(solvers, drawn, strict=True):
        assert psnr(by_hand.draw(job_for(by_hand, **request, solver=solver)), picture) >= 50, solver
    assert max(psnr(drawn[0], other) for other in drawn[1:]) < 50


SWAPS = {
    "euler": (d.EulerDiscreteScheduler, {}),
    "euler_ancestral": (d.EulerAncestralDiscreteScheduler, {}),
    "heun": (d.HeunDiscreteScheduler, {}),
    "ddim": (d.DDIMScheduler, {"clip_sample": False}),
    "dpmpp_2m": (d.DPMSolverMultistepScheduler, {}),
    "dpmpp_2m_karras": (d.DPMSolverMultistepScheduler, {"use_karras_sigmas": True}),
    "dpmpp_2m_sde": (d.DPMSolverMultistepScheduler, {"algorithm_type": "sde-dpmsolver++"}),
    "unipc": (d.UniPCMultistepScheduler, {}),
    "deis": (d.DEISMultistepScheduler, {}),
}


def test_sdxl_draws_what_diffusers_does_with_each_scheduler_swapped_in(tmp_path):
    with table.served("sdxl", tmp_path / "sdxl") as stack:
        reference, entry = Reference("sdxl", tmp_path / "sdxl"), ZOO["sdxl"]
        own, requests, wanted = copy.deepcopy(reference.base.scheduler), [], []
        for case in entry.cases[:2]:  # from noise, and from a picture
            request = requests_for(entry, case)[1]
            for name, (kind, keys) in SWAPS.items():
                reference.base.scheduler = kind.from_config(own.config, **keys)
                wanted.append(reference.draw(case, **request))
                requests.append(request | {"solver": name})
        for request, drawn, picture in zip(requests, pictures_of(stack, requests), wanted, strict=True):
            assert psnr(drawn, picture) >= 50, request["solver"]

        own.set_timesteps(6)
        config = euler_as_fitted(own.sigmas.tolist(), range(6)) | {"levels": (own.timesteps / 1000).tolist()}
        request = requests[0] | {"steps": 6, "solver": "euler"}
        fitted, plain = pictures_of(stack, [request | {"solver": "fitted", "solver_config": config}, request])
        assert psnr(fitted, plain) >= 50


def test_a_pipeline_that_does_not_scale_its_latents_refuses_the_solvers_that_need_it(tmp_path):
    pipeline, stack = saved_stock(tmp_path), InProcess(tmp_path)
    with pytest.raises(BatonError, match="euler does not fit this model; its solvers are own, ddim, dpmpp_2m"):
        check_work(stack.work(solver="euler").dit, stack.runner)
    pipeline.scheduler = d.DPMSolverMultistepScheduler.from_config(pipeline.scheduler.config)
    assert psnr(pictures_of(stack, [{"solver": "dpm++", "steps": 4, "seed": 2}])[0], draw_stock(pipeline, 2, 4)) >= 50
    assert pictures_of(stack, [{"solver": "unipc", "steps": 4}])  # diffusers' own call fails on its generator
