"""The choice of offloading, and the memory that it promises."""

import tempfile
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from structlog.testing import capture_logs

from baton.config.checkpoint import MINIATURE
from baton.config.settings import SharedTable, WorkerSettings
from baton_services.runtime import dry_run, memory_plan, memory_table
from baton_services.runtime.device_load import Demand, DeviceLoad, Visit
from baton_services.runtime.memory_demands import least_offloading
from tests.support.cases import raises
from tests.support.real_size import write_pipeline_configs

GB = 10**9
DEGREES = ["none", "components", "blocks"]


@pytest.fixture(scope="module")
def z_image(tmp_path_factory):
    return write_pipeline_configs(tmp_path_factory.mktemp("z"), "Z-Image-Turbo")


@pytest.fixture(autouse=True)
def _roomy_machine(monkeypatch):
    monkeypatch.setattr(memory_plan, "free_memory", lambda device: 80 * GB)
    monkeypatch.setattr(dry_run, "count_gpus", lambda: 0)


def worker(folder, kind="dit", device="cuda:0", host=64 * GB, **keys):
    return WorkerSettings(kind=kind, model=str(folder), device=device, device_capacity={"cpu": host}, **keys)


def plan_of(own):
    checkpoint = own.open()
    return memory_plan.check_fit(checkpoint, own, memory_plan.build_for(checkpoint, own, torch.device(own.device)))


@st.composite
def workers_on_a_device(draw):
    free, options = draw(st.integers(8, 60)) * GB, []
    for kind in draw(st.lists(st.sampled_from(["encoder", "dit"]), min_size=1, max_size=3)):
        weights, activations = draw(st.integers(1, 30)) * GB, draw(st.integers(1, 4)) * GB
        base = Demand("cuda:0", free, 0, kind=kind, is_lone=True, shares_spare=kind == "dit", host_free=2**60)
        own = [replace(base, weights=weights, activations=activations, least_activations=activations // 4)]
        for degree, size in (("components", weights), ("blocks", weights // 10)):
            own.append(replace(base, offload=degree, visits=[Visit(size, activations, activations // 4)]))
        options.append(own)
    return options


@settings(max_examples=200)
@given(workers_on_a_device())
def test_the_choice_is_the_least_that_fits_with_the_dit_workers_first(options):
    order = sorted(range(len(options)), key=lambda index: options[index][0].kind != "dit")
    fitting = [list(choice) for choice in product(*options) if DeviceLoad(list(choice)).fits]
    best = min(fitting, key=lambda own: [DEGREES.index(own[index].offload) for index in order], default=None)
    assert least_offloading(options) == (best or [own[-1] for own in options])


@settings(max_examples=200)
@given(workers_on_a_device())
def test_the_ceilings_hold_each_workers_plan_and_together_keep_within_the_device(options):
    load = DeviceLoad(least_offloading(options))
    if not load.fits_tightly:
        return
    for visiting in [own for own in load.demands if own.visits] or [None]:
        held = sum(own.total for own in load.demands if own.visits and own is not visiting)
        running = [own for own in load.demands if own is visiting or not own.visits]
        held += sum(load.ceiling_for(own) + own.context for own in running)
        held += load.default_state * sum(own.shares_spare for own in load.demands if own not in running)
        assert held <= load.free
    for own in load.demands:
        least = own.fullest.total - own.context if load.fits else own.fullest.weights
        assert load.ceiling_for(own) >= least


def test_workers_choose_what_the_dry_run_says_and_their_needs_add_up(z_image, monkeypatch, capsys):
    plans = {}
    with tempfile.TemporaryFile() as file:
        encoder, dit = (
            worker(z_image, kind, device_memory=14 * GB, memory_table=table)
            for slot, kind in enumerate(("encoder", "dit"))
            for table in [SharedTable(descriptor=file.fileno(), slot=slot, slots=2)]
        )
        monkeypatch.setattr(
            memory_table, "time", SimpleNamespace(sleep=lambda _: plans.update(encoder=plan_of(encoder)))
        )
        plans["dit"] = plan_of(dit)
    assert {kind: plan.offload for kind, plan in plans.items()} == {"encoder": "components", "dit": "blocks"}
    assert sum(plan.needs["cuda:0"] for plan in plans.values()) <= 14 * GB
    for plan in plans.values():
        assert plan.needs["cpu"] == pytest.approx(plan.estimate.weight_bytes, rel=0.01)
        assert plan.ceiling < 14 * GB

    without_a_device = [
        own.model_copy(update={"device": "auto", "first_gpu": n}) for n, own in enumerate([encoder, dit])
    ]
    dry_run.print_plan([("z", own.kind, own) for own in without_a_device], lambda alias, _: alias)
    printed = capsys.readouterr().out
    for kind, plan in plans.items():
        assert f"z: {kind}: --offload {plan.offload}, the least that fits," in printed
    assert "lacks cuda:0; the plan gives each 14 GB." in printed
    assert printed.endswith("It fits.\n")


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"offload": "none", "device_memory": 8 * GB}, "It would fit with --offload blocks$"),
        ({"compile": True, "device_memory": 8 * GB}, "with --offload blocks, and without --compile"),
        ({"device_memory": 8 * GB, "host": 8 * GB}, "offload: the host has 7.5 GiB free, and needs 11.6 GiB"),
        ({"offload": "blocks", "compile": True}, "offload: does not work with --compile"),
        ({"offload": "blocks", "guidance_parallel": 2, "device": "cuda"}, "offload: is for a worker of one rank"),
    ],
)
def test_a_worker_that_cannot_offload_says_why(z_image, keys, problem):
    with raises("FAILED_PRECONDITION", problem):
        plan_of(worker(z_image, **keys))


def test_other_models_refuse_the_flag_on_a_gpu_and_on_a_cpu_it_says_that_it_does_nothing():
    with raises("FAILED_PRECONDITION", "offload: is for diffusers' pipelines"):
        plan_of(worker(MINIATURE, offload="blocks"))
    with capture_logs() as records:
        assert plan_of(worker(MINIATURE, device="cpu", offload="blocks")).offload == "none"
    assert [record["log_level"] for record in records if "does nothing on a CPU" in record["event"]] == ["warning"]
