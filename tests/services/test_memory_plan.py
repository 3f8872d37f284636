"""What workers that share a device plan, before any of them loads."""

import re
import tempfile
from types import SimpleNamespace

import pytest
import torch

from baton.config.checkpoint import MINIATURE, Checkpoint
from baton.config.settings import SharedTable, WorkerSettings
from baton_services.runtime import dry_run, memory_plan, memory_table
from baton_services.runtime.device_load import format_bytes
from baton_services.runtime.memory import state_budget
from tests.support.cases import raises

MIB = 2**20
FREE = 400 * MIB


@pytest.fixture
def device(monkeypatch):
    """A device of which the first worker to plan takes half, and the table of a launcher with two workers."""
    with tempfile.TemporaryFile() as file:
        shared = SimpleNamespace(free=FREE, table=file.fileno())
        monkeypatch.setattr(memory_plan, "free_memory", lambda device: shared.free)
        yield shared


def worker(kind, table=None, device="cuda:0", **keys):
    shared = table and SharedTable(descriptor=table, slot=["ar", "dit"].index(kind), slots=2)
    return WorkerSettings(kind=kind, model=str(MINIATURE), device=device, memory_table=shared, **keys)


def budget_of(settings):
    checkpoint, device = Checkpoint(settings.model), torch.device(settings.device)
    plan = memory_plan.check_fit(checkpoint, settings, memory_plan.build_for(checkpoint, settings, device))
    return state_budget(settings, device, plan, FREE)


def plan_together(monkeypatch, first, second):
    """The second starts while the first waits for it."""
    budgets = {}
    clock = SimpleNamespace(sleep=lambda _: budgets.update({second.kind: budget_of(second)}))
    monkeypatch.setattr(memory_table, "time", clock)
    budgets[first.kind] = budget_of(first)
    return budgets


@pytest.mark.parametrize("order", [("ar", "dit"), ("dit", "ar")])
def test_budgets_are_those_of_the_dry_run_in_any_order_and_after_a_restart(monkeypatch, capsys, device, order):
    budgets = plan_together(monkeypatch, *(worker(kind, device.table) for kind in order))
    assert budgets["ar"] == budgets["dit"] < budget_of(worker("dit")) / 2
    device.free //= 2
    assert budget_of(worker("dit", device.table)) == budgets["dit"]

    monkeypatch.setattr(dry_run, "LARGE_GPU", FREE)
    monkeypatch.setattr(dry_run, "count_gpus", lambda: 0)
    dry_run.print_plan([("m", kind, worker(kind)) for kind in ("ar", "dit")], lambda alias, _: alias)
    assert re.findall(r"  (\S+ MiB)(?:,| for requests)", capsys.readouterr().out) == [format_bytes(budgets["ar"])] * 2


def test_a_size_that_one_worker_is_given_comes_out_of_the_others_default(monkeypatch, device):
    given = 200 * MIB
    budgets = plan_together(monkeypatch, worker("ar", device.table, kv_size=given), worker("dit", device.table))
    assert budgets["ar"] == given
    assert 0 < budgets["dit"] < (FREE - given) / 2


def test_workers_that_fit_only_apart_are_refused(monkeypatch, device):
    sizes = {"ar": {"kv_size": 200 * MIB}, "dit": {"request_memory": 200 * MIB}}
    assert [budget_of(worker(kind, **keys)) for kind, keys in sizes.items()] == [200 * MIB] * 2
    with raises("FAILED_PRECONDITION", "the dit worker and 1 more need .* 400.0 MiB for state.* Give the state less"):
        plan_together(monkeypatch, *(worker(kind, device.table, **keys) for kind, keys in sizes.items()))


def test_on_a_cpu_no_worker_waits_and_the_last_checks_all_the_weights(monkeypatch, device):
    monkeypatch.setattr(memory_table, "time", None)
    monkeypatch.setattr(memory_plan, "count_activations", None)
    checkpoint, alone = Checkpoint(str(MINIATURE)), worker("dit", device="cpu")
    plan = memory_plan.check_fit(checkpoint, alone, memory_plan.build_for(checkpoint, alone, torch.device("cpu")))
    device.free = plan.estimate.weight_bytes * 3 // 2
    assert budget_of(worker("ar", device.table, "cpu")) > 0
    with raises("FAILED_PRECONDITION", "the dit worker and 1 more need"):
        budget_of(worker("dit", device.table, "cpu"))


def plan_of(settings):
    checkpoint = Checkpoint(settings.model)
    build = memory_plan.build_for(checkpoint, settings, torch.device(settings.device))
    return memory_plan.check_fit(checkpoint, settings, build)


@pytest.mark.parametrize("name", ["cpu", "cuda:0"])
def test_a_worker_plans_with_the_launchers_capacity_and_within_device_memory(device, name):
    device.free = MIB
    keys = {"device": name, "device_capacity": {name: FREE}, "request_memory": 20 * MIB}
    assert plan_of(worker("dit", **keys)).free == {name: FREE}
    plan = plan_of(worker("dit", device_memory=FREE // 2, **keys))
    assert plan.free == {name: FREE // 2}
    assert plan.estimate.weight_bytes + 20 * MIB < plan.needs[name] < FREE // 2
    with raises("FAILED_PRECONDITION", f"{name} has 20.0 MiB"):
        plan_of(worker("dit", device_memory=20 * MIB, **keys))


def test_a_worker_that_takes_turns_leaves_the_spare_memory_to_other_models(device):
    device.free = 80 << 30
    assert plan_of(worker("dit", wait_for_room=True)).needs["cuda:0"] < 2 << 30 < plan_of(worker("dit")).needs["cuda:0"]
