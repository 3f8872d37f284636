import pytest
import torch
from structlog.testing import capture_logs

from baton_services.backends.checked import Backends, merge_running
from baton_services.runtime.device_load import Demand, DeviceLoad

GIB = 1 << 30


def broken(x):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize("wrong", [broken, lambda x: x.roll(1), lambda x: x[1:], lambda x: x * torch.nan])
def test_the_first_fast_back_end_that_agrees_is_chosen(wrong):
    backends, fast = Backends(), {"wrong": wrong, "right": torch.clone}
    with capture_logs() as records:
        assert backends.choose("job", lambda run: run(torch.arange(4.0)), torch.abs, fast) is torch.clone
    assert (backends.running, [record["backend"] for record in records]) == ({"job": "right"}, ["wrong"])


def test_only_plain_tries_nothing():
    backends = Backends(only_plain=True)
    assert backends.choose("job", broken, torch.abs, {"right": torch.clone}) is torch.abs
    assert backends.running == {"job": "plain"}


def test_a_rank_that_falls_back_shows():
    fast = {"experts": "triton", "blocks": "compiled"}
    assert merge_running([fast, fast | {"experts": "plain"}, fast]) == fast | {"experts": "triton/plain"}


@pytest.mark.parametrize(("free", "verdict"), [(40, (True, True)), (23, (False, True)), (21.8, (False, False))])
def test_a_gpu_that_holds_only_the_smallest_passes_still_serves_with_some_state(free, verdict):
    sizes = {"weights": 20 * GIB, "activations": 6 * GIB, "least_activations": GIB}
    load = DeviceLoad([Demand("cuda:0", int(free * GIB), **sizes, shares_spare=True, is_lone=True)])
    assert (load.fits, load.fits_tightly) == verdict
    assert load.default_state >= GIB // 2
