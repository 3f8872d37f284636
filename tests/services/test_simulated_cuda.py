"""The tests under tests/gpu, on simulated CUDA devices."""

import re
import subprocess
import sys

import pytest

from tests.support import simulated_cuda
from tests.support.cases import ROOT
from tests.support.simulated_cuda.operations import MISMATCH

# Before the modules that import the function by name.
WITHOUT_UPLOADS = "from baton_services.transfer import copies; copies.upload = lambda tensor, device: tensor"


def run_pytest(folder, *arguments, first=""):
    program = f"{first}\nimport pytest\nraise SystemExit(pytest.main())"
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp", folder]
    env = simulated_cuda.environment() | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", program, *options, *arguments]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=1800)


@pytest.mark.slow
def test_the_benchmark_of_offloading_runs():
    command = [sys.executable, "-m", "tests.benchmarks", "real_offload"]
    run = subprocess.run(command, cwd=ROOT, env=simulated_cuda.environment(), capture_output=True, text=True)
    assert run.stdout.count("the latents are equal") == 2, run.stderr


@pytest.mark.slow
def test_the_gpu_tests_pass(tmp_path):
    run = run_pytest(tmp_path, "tests/gpu")
    assert run.returncode == pytest.ExitCode.OK, run.stdout + run.stderr
    for skipped in re.findall(r"^SKIPPED .*", run.stdout, re.MULTILINE):
        assert "Inductor" in skipped  # any other has mistaken the simulation for a lesser device


def test_a_missing_upload_fails_them(tmp_path):
    run = run_pytest(tmp_path, "tests/gpu/test_device.py::test_case[direct-wide-unguided]", first=WITHOUT_UPLOADS)
    assert run.returncode == pytest.ExitCode.TESTS_FAILED, run.stdout + run.stderr
    assert MISMATCH in run.stdout
