"""A second job that gets the first's journal goes on where that one was lost."""

import pytest
import torch

from baton.v1.stage_pb2 import JournalChunk
from baton_services.models import flow
from baton_services.stages.dit.job import PreviewLatents
from baton_services.stages.dit.scheduler import Scheduler
from baton_services.stock import record
from tests.support.in_process import InProcess
from tests.support.solvers import euler_as_fitted
from tests.support.stock import in_batons_terms, paused_threads, saved_stock
from tests.support.zoo import ZOO, requests_for, table

SKIPPING = {"velocity_sim_thresholds": [-1], "velocity_skip_countdowns": [1]}
RESIDUAL = {"residual_diff_threshold": 1, "max_warmup_steps": 2, "max_continuous_cached_steps": 1}
STOCK_CACHES = {
    "step_cache": SKIPPING,
    "cache_dit": RESIDUAL,
    "sea_cache": {"sea_threshold": 99},
    "tea_cache": {"coefficients": [0, 0, 0, 0, 0.11]},
}


@torch.inference_mode()
def attempt(stack, request, journal, passes=None):
    """Runs a job for so many passes, or to its end. Returns it and its passes, and adds to the journal."""
    work, model = stack.work(**request), stack.runner.model
    work.dit.sends_journal = True
    work.dit.journal.extend(journal)
    job, scheduler, count = stack.dit_job(work), Scheduler(stack.runner, 8), 0
    while not job.finished and count != passes:
        scheduler.step([job], [])
        count += 1
    for part in (part for event in job.outbox if isinstance(event, list) for part in event):
        journal.append(JournalChunk(index=part.index, data=record.to_bytes(part.entries, model.device, model.dtype)))
    job.release()
    assert not job.error
    return job, count


def resumed(stack, request, losses):
    """The job that ends the request, the one of a quiet run, and the passes that the losses cost."""
    quiet, needed = attempt(stack, request, [])
    journal, passes = [], 0
    for before_loss in (*losses, None):
        job, count = attempt(stack, request, journal, before_loss)
        passes += count
    assert sum(losses) < needed
    return job, quiet, passes - needed


@pytest.mark.parametrize(
    "change",
    [
        {"n": 2},
        {"solver": "heun"},
        {"solver": "unipc"},
        {"solver": "fitted", "solver_config": euler_as_fitted(flow.schedule(12, 3), [0, 1, 3, 5, 7, 9, 11], 2)},
        {"cache_backend": "step_cache", "cache_config": SKIPPING},
        {"cache_backend": "tea_cache", "cache_config": {"coefficients": [0, 0, 0, 0, 0.11]}},
    ],
    ids=lambda change: "-".join(value for value in change.values() if isinstance(value, str)),
)
def test_a_family_draws_the_same_latents_with_no_pass_more(tiny, change):
    request = {"prompt": "a cat", "mode": "direct", "size": "64x64", "seed": 1, "steps": 12, "shift": 3} | change
    job, quiet, extra = resumed(tiny, request, [3, 2])
    assert extra == 0
    assert all(map(torch.equal, job.results, quiet.results))
    assert job.report.steps == quiet.report.steps


RESIDUAL_CACHES = {  # each with the steps that its residuals come from
    "cache_dit": ("cache_dit", RESIDUAL, 1),
    "taylorseer": ("cache_dit", RESIDUAL | {"enable_taylorseer": True, "taylorseer_order": 2}, 3),
    "capped": ("cache_dit", RESIDUAL | {"max_cached_steps": 2}, 1),
    "by its probe": ("cache_dit", {"residual_diff_threshold": 0.5, "independent_branches": True}, None),
    "sea_cache": ("sea_cache", {"sea_threshold": 0.5}, 2),
    "mag_cache": ("mag_cache", {"mag_ratios": [0.9]}, 1),
}


@pytest.mark.parametrize("name", RESIDUAL_CACHES)
@pytest.mark.parametrize("losses", [[5], [8], [11], [6, 4]], ids=str)
def test_a_residual_cache_comes_to_its_old_state(tiny, name, losses):
    backend, keys, refills = RESIDUAL_CACHES[name]
    request = {"prompt": "a cat", "mode": "direct", "size": "64x64", "seed": 1, "steps": 12}
    job, quiet, extra = resumed(tiny, request | {"cache_backend": backend, "cache_config": keys}, losses)
    assert quiet.report.steps.computed < 12
    assert job.report.step_cache == quiet.report.step_cache
    assert torch.equal(job.results[0], quiet.results[0])
    if refills:
        assert (job.report.steps.redone, extra) == (refills, refills * len(losses))


def test_a_cache_that_measures_sees_every_step_again(tiny):
    request = {"prompt": "a cat", "mode": "direct", "size": "64x64", "seed": 1, "steps": 6}
    job, quiet, _ = resumed(
        tiny, request | {"cache_backend": "mag_cache", "cache_config": {"mag_calibrate": True}}, [4]
    )
    assert job.report.step_cache.measured == quiet.report.step_cache.measured


def test_a_step_that_runs_again_has_no_preview(tiny):
    request = {"prompt": "a cat", "mode": "direct", "size": "64x64", "seed": 1, "steps": 12, "previews": 2}
    job, *_ = resumed(tiny, request | {"cache_backend": "cache_dit", "cache_config": RESIDUAL}, [5])
    assert [event.step for event in job.outbox if isinstance(event, PreviewLatents)] == [8]


def test_a_journal_that_has_every_step_needs_no_pass(tiny):
    request, journal = {"prompt": "a cat", "mode": "direct", "size": "64x64", "seed": 1, "steps": 3}, []
    whole, _ = attempt(tiny, request, journal)
    again, _ = attempt(tiny, request, journal, passes=1)
    assert torch.equal(again.results[0], whole.results[0])


@pytest.mark.parametrize("solver", ["own", "dpmpp_2m_sde", "unipc"])
def test_a_pipeline_that_draws_noise_in_each_step_draws_the_same_again(tmp_path, solver):
    saved_stock(tmp_path)
    job, quiet, extra = resumed(InProcess(tmp_path), {"steps": 9, "seed": 4, "solver": solver, "n": 2}, [4, 3])
    assert (job.results, extra) == (quiet.results, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_every_stock_pipeline_resumes_to_the_same_picture(name, tmp_path):
    entry = ZOO[name]
    with table.served(name, tmp_path / name) as stack:
        for case in dict.fromkeys([entry.cases[0], entry.cases[-1]]):
            request = in_batons_terms(requests_for(entry, case)[2]) | {"steps": 10}
            passes = attempt(stack, request, [])[1]
            job, quiet, extra = resumed(stack, request, [passes - 3])
            assert job.results == quiet.results, case
            assert extra <= 2 * passes / job.report.steps.total, case  # the step under way, and one that fills a cache

        for backend, keys in STOCK_CACHES.items():
            if backend in stack.runner.describe().features:
                job, quiet, _ = resumed(
                    stack, request | {"cache_backend": backend, "cache_config": keys}, [passes // 2]
                )
                assert (job.results, job.report.step_cache) == (quiet.results, quiet.report.step_cache), backend
        assert not paused_threads()
