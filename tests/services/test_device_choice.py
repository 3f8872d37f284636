"""What a worker says on a machine whose GPUs torch cannot use."""

import pytest
import torch
from structlog.testing import capture_logs

from baton.config.settings import WorkerSettings
from baton_services.runtime import device
from tests.support.cases import raises

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def make(cuda="13.0", error=OLD_DRIVER, gpus=1):
        def init():
            raise RuntimeError(error)

        for index in range(gpus):
            (tmp_path / f"nvidia{index}").touch()
        monkeypatch.setattr(device, "_DEVICE_FILES", tmp_path)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return make


def warnings_for(name):
    with capture_logs() as logs:
        assert device.pick_device(WorkerSettings(kind="dit", device=name)) == device.CPU
    return [line["cause"] for line in logs]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({}, "the NVIDIA driver is too old for torch's CUDA 13.0; update the driver"),
        ({"cuda": None}, "is built without CUDA; install a CUDA build"),
        ({"error": "Error 802: system not yet initialized"}, "Error 802: system not yet initialized"),
    ],
)
def test_auto_warns_and_cuda_fails_with_the_cause(machine, keys, cause):
    machine(**keys)
    [warning] = warnings_for("auto")
    assert cause in warning
    assert warnings_for("cpu") == []
    with raises("FAILED_PRECONDITION", f"torch finds 0 CUDA devices: .*{cause}"):
        device.pick_device(WorkerSettings(kind="dit", device="cuda"))


def test_a_machine_with_no_gpu_or_with_hidden_ones_gets_no_warning(machine, monkeypatch):
    machine(gpus=0)
    assert warnings_for("auto") == []
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert warnings_for("auto") == []
