"""Every checkpoint of the zoo, as a stock pipeline in process, against diffusers."""

import pytest

from tests.support.cases import psnr
from tests.support.stock import in_batons_terms, job_for, paused_threads, pictures_of, run
from tests.support.zoo import ZOO, Reference, requests_for, table

pytestmark = pytest.mark.slow


def check_step_caches(stack, requests, uncached):
    """One that records and skips nothing changes nothing. One that skips draws the same alone and among others."""
    idle, eager = {"step_cache_dit_enabled": False}, {"velocity_sim_thresholds": [-1], "velocity_skip_countdowns": [1]}
    backend = "step_cache"
    if "cache_dit" in stack.runner.describe().features:
        backend, idle = "cache_dit", {"residual_diff_threshold": 0, "max_warmup_steps": 0}
        eager = {"residual_diff_threshold": 1, "max_warmup_steps": 2, "max_continuous_cached_steps": 1}
    drawn = pictures_of(stack, [request | {"cache_backend": backend, "cache_config": idle} for request in requests])
    assert min(map(psnr, drawn, uncached)) >= 50
    cached = [request | {"cache_backend": backend, "cache_config": eager, "steps": 7} for request in requests[:2]]
    jobs = [job_for(stack, **request) for request in (*cached, cached[1] | {"seed": 1})]
    run(stack.runner, dict.fromkeys(jobs, 0))
    assert [job.error for job in jobs] == [None] * 3
    assert jobs[1].report.steps.computed < jobs[1].report.steps.total
    assert psnr(pictures_of(stack, cached[1:])[0], jobs[1].results[0]) >= 50


@pytest.mark.parametrize("name", ZOO)
def test_each_task_draws_diffusers_picture_alone_and_in_a_mixed_batch(name, tmp_path):
    entry = ZOO[name]
    with table.served(name, tmp_path / name) as stack:
        reference = Reference(name, tmp_path / name)
        requests, wanted = [], []
        for case in entry.cases:
            own = requests_for(entry, case)
            drawn = [reference.draw(case, **request) for request in own]
            own = [in_batons_terms(request) for request in own]
            assert stack.work(**own[2]).dit.call.pipeline == case.pipeline
            assert psnr(pictures_of(stack, own[2:])[0], drawn[2]) >= 50, f"{case}, alone"
            assert psnr(drawn[0], drawn[1]) < 35  # or any picture would pass
            requests += own
            wanted += [(case, picture) for picture in drawn]
        mixed = pictures_of(stack, requests, arrivals=[number % 2 for number in range(len(requests))])
        for picture, (case, drawn) in zip(mixed, wanted, strict=True):
            assert psnr(picture, drawn) >= 50, f"{case}, in the batch"
        assert not paused_threads()
        assert table.row(name, stack) in table.PAGE.read_text(), "run python -m tests.support.zoo.table"
        check_step_caches(stack, requests[:3], [picture for _, picture in wanted[:3]])
        expected, found = table.expected_info(stack), stack.runner.describe()
        assert {(own.name, own.controlnet) for own in expected.tasks} == {(o.name, o.controlnet) for o in found.tasks}
        assert set(expected.features) - {"batching"} == set(found.features) - {"batching"}


def test_the_zoo_is_as_large_as_the_docs_say():
    classes = {case.pipeline for entry in ZOO.values() for case in entry.cases}
    families = {entry.family for entry in ZOO.values()}
    assert f"{len(classes)} classes in {len(families)} families" in table.PAGE.read_text()
