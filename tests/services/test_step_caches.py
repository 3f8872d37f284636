"""The step caches on hand-worked sequences, and on the miniature."""

from types import SimpleNamespace

import pytest
import torch

from baton.config.checkpoint import MINIATURE
from baton.config.step_caches import parse_config
from baton_services.models import flow
from baton_services.stages.dit.caches import new_cache
from baton_services.stages.dit.caches.base import Step
from baton_services.stages.dit.checks import check_work
from baton_services.stages.dit.denoise_state import CacheGroup, DenoiseState, FamilyView, Prediction
from tests.support.cases import assert_close, raises
from tests.support.in_process import InProcess
from tests.support.step_caches import SKIPPING

NEVER_SKIPPING = {
    "cache_dit": {"residual_diff_threshold": 0, "Bn_compute_blocks": 1},
    "tea_cache": {"coefficients": [0, 0, 0, 0, 1]},
    "mag_cache": {"mag_ratios": [2]},
    "sea_cache": {"sea_threshold": 0},
    "step_cache": {"step_cache_dit_enabled": False},
}


@pytest.fixture(scope="module")
def miniature():
    return InProcess(MINIATURE)


def by_hand(backend, keys, predictions, cache_signal=None, guidance=1):
    """Feeds a cache that reuses predictions. Each is [rows, any], and its step's sigma is minus its index."""
    model = SimpleNamespace(
        cache_signal=cache_signal, signal_uses_latents=False, guide=flow.guide, times=list, solver="euler"
    )
    cache = new_cache(parse_config(backend, keys), FamilyView(model, [None]))
    sigmas = [-float(index) for index in range(len(predictions) + 1)]
    state = DenoiseState(
        torch.zeros(len(predictions[0][0]), 1, 1), sigmas, guidance, [CacheGroup([None], cache)], model
    )
    for prediction in predictions:
        if state.needs_model:
            state.advance([Prediction(torch.tensor(prediction, dtype=torch.float)[..., None, None], False, 1)])
        else:
            state.skip_step()
    return state


def test_tea_cache_adds_up_the_polynomial_of_each_steps_change():
    # The changes are 0.12, 0.3, 0.3, 0.12, 0.54, 0.12; the published quartic makes them 0.0485, 0.0846 and 0.4992.
    signals = torch.tensor([1, 1.12, 1.3, 1.3, 1.12, 1.54, 1.12]).cumprod(0)

    def model(latents, rows):
        return signals[int(-rows.step.sigma)].view(1, 1)

    keys = {"coefficients": [104.117826, -126.848482, 56.8168652, -10.4182570, 0.678098549]}
    state = by_hand("tea_cache", keys, [[[10**index]] for index in range(7)], model)
    assert state.computed == [1, 0, 0, 1, 0, 1, 0]
    assert state.latents.flatten().tolist() == [-(3 + 2_000 + 200_000)]

    negative = by_hand("tea_cache", {"coefficients": [0, 0, 0, -1, 0], "rel_l1_thresh": 0.4}, [[[1]]] * 7, model)
    assert negative.computed == [1, 0, 1, 0, 1, 1, 0]

    measured = by_hand("tea_cache", {"tea_calibrate": True}, [[[1], [2]], [[2], [1]], [[1], [1]]], model)
    assert measured.groups[0].cache.measured == {
        "inputs": pytest.approx([0.12, 0.3], abs=1e-6),
        "outputs": pytest.approx([0.75, 0.25]),
    }


def test_step_cache_takes_the_first_countdown_whose_cosine_is_passed():
    angles = [0, 10, 99, 99, 99, 99, 30, 99, 99, 70, 71, 99]  # cosines: 0.985, 0.940, 0.766, 1.000
    turned = torch.tensor(angles).deg2rad()
    predictions = torch.stack([turned.cos(), turned.sin()], dim=1)[:, None].tolist()
    assert by_hand("step_cache", {}, predictions).computed == [1, 1, 0, 0, 0, 0, 1, 0, 0, 1, 1, 0]
    patient = {"step_cache_dit_min_history": 3, "step_cache_dit_max_history": 3}
    assert by_hand("step_cache", patient, [[[1, 0]]] * 5).computed == [1, 1, 1, 0, 0]


def test_step_cache_watches_the_guided_prediction():
    predictions = [[[1, 0], [1, 0.1]], [[1, 0], [1, -0.1]], [[1, 0], [1, 0]]]
    assert by_hand("step_cache", {}, predictions, guidance=1.5).computed == [1, 1, 0]
    assert by_hand("step_cache", {}, predictions, guidance=9).computed == [1, 1, 1]


def test_sea_cache_extrapolates_a_polynomial_of_its_order_exactly():
    cache = new_cache(parse_config("sea_cache", {"sea_residual_order": 2}), None)
    for index, value in [(0, 99), (2, 4), (3, 9), (7, 49)]:
        cache.store(Step(index, 20, 1, 1, None, 0), torch.tensor(float(value)), None)
    assert cache.reuse(Step(10, 20, 1, 1, None, 0)).item() == pytest.approx(100)


def run(stack, **options):
    job = stack.dit_job(stack.work("a fox in the snow", **{"mode": "direct", "seed": 1, "steps": 12} | options))
    return stack.denoise(job), job.report


@pytest.mark.parametrize("backend", NEVER_SKIPPING)
def test_settings_that_never_skip_give_the_uncached_image(miniature, backend):
    latents, report = run(miniature, cache_backend=backend, cache_config=NEVER_SKIPPING[backend])
    assert report.steps.computed == 12
    assert torch.equal(latents, run(miniature)[0])


@pytest.mark.parametrize("backend", SKIPPING)
def test_the_steps_reported_are_the_blocks_that_ran(backend):
    stack, rows = InProcess(MINIATURE), []
    for layer in stack.dit.model.layers:
        layer.register_forward_hook(lambda module, inputs, hidden: rows.append(len(hidden) / (1 + 16)))
    _, report = run(stack, cache_backend=backend, cache_config=SKIPPING[backend], n=2)
    assert report.steps.computed == pytest.approx(sum(rows) / (5 * 2 * 2)) == sum(report.step_cache.computed)
    assert report.steps.computed < 10


@pytest.mark.parametrize("backend", SKIPPING)
@pytest.mark.parametrize("options", [{"steps": 1}, {"steps": 2}, {"steps": 3, "guidance": 1}], ids=str)
def test_the_shortest_schedules_work(miniature, backend, options):
    latents, report = run(miniature, cache_backend=backend, cache_config=SKIPPING[backend], **options)
    assert report.step_cache.computed[0] == 1
    assert latents.isfinite().all()
    if report.steps.computed == options["steps"]:
        assert_close(latents, run(miniature, **options)[0])


def test_branches_skip_together_unless_each_may_decide_alone(miniature):
    keys = {"residual_diff_threshold": 0.2, "max_continuous_cached_steps": -1}
    together, alone = (
        set(run(miniature, steps=30, cache_backend="cache_dit", cache_config=keys | more)[1].step_cache.computed)
        for more in ({}, {"independent_branches": True})
    )
    assert together == {1, 0.2}
    assert alone == {1, 0.6, 0.2}


def test_cache_dit_must_leave_a_block_to_skip(miniature):
    work = miniature.work("a cat", cache_backend="cache_dit", cache_config={"Bn_compute_blocks": 4})
    with raises("INVALID_ARGUMENT", "model's 5 blocks", "cache_config"):
        check_work(work.dit, miniature.runner)
