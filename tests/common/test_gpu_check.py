"""`make gpu-check`'s report, time limits, metadata and wheels."""

import importlib.metadata
import os
import sys

import psutil
from packaging.requirements import Requirement

from tests.gpu_check.__main__ import all_parts
from tests.gpu_check.install import ROOT, read_pyproject, write_metadata
from tests.gpu_check.parts import Part, pytest_part, run_all
from tests.support.processes import alive, wait_for

# What docs/tested.md asks of the machine.
ON_THE_MACHINE = {"torch", "transformers", "huggingface-hub", "tokenizers", "safetensors", "numpy", "pillow"}
ON_THE_MACHINE |= {"fsspec", "jinja2", "matplotlib", "prometheus-client", "psutil", "pyyaml", "rich"}
ENV = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
SAMPLE_TESTS = """
import os, pytest
def test_good(): pass
def test_bad(): raise ValueError("the reason for it")
def test_left_out(): pytest.skip("needs two GPUs")
def test_crash(): os._exit(9)
def test_later(): pass
"""
HANGS_WITH_A_CHILD = """
import subprocess
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
print("child", child.pid, flush=True)
child.wait()
"""


def python_part(title, program):
    return Part(title, [sys.executable, "-c", program], share=1, prints_markdown=True)


def test_it_reports_every_outcome_and_goes_on_past_a_crash(tmp_path):
    (tmp_path / "test_sample.py").write_text(SAMPLE_TESTS)
    parts = [pytest_part("Sample", tmp_path / "test_sample.py", share=1), python_part("Figures", "print('| row |')")]
    report = tmp_path / "report.md"
    assert not run_all(parts, ENV, 240, report)
    text = report.read_text()
    assert "| Sample | **failed with status 9** |" in text
    assert "test_good` | passed" in text
    assert "test_bad` | **failed**" in text
    assert "ValueError: the reason for it" in text
    assert "test_left_out` | skipped: needs two GPUs" in text
    assert "test_crash` | **unfinished**" in text
    assert "test_later` | **not run**" in text
    assert "| row |" in text
    assert run_all(parts[1:], ENV, 240, report)


def test_a_hung_part_is_stopped_with_its_children_and_leaves_time_for_the_next(tmp_path):
    parts = [python_part("Hung", HANGS_WITH_A_CHILD), python_part("Next", "pass")]
    parts[1].share = 39
    report = tmp_path / "report.md"
    assert not run_all(parts, ENV, 120, report)
    text = report.read_text()
    assert "| Hung | **stopped at its limit of 3 s** |" in text
    assert "| Next | passed |" in text
    pid = int(text.partition("child ")[2].split()[0])
    wait_for(lambda: not any(process.pid == pid and alive(process) for process in psutil.process_iter()), 30)


def test_its_parts_cover_every_gpu_test_and_what_make_bench_gpu_runs(tmp_path):
    words = {str(word) for part in all_parts(tmp_path, tmp_path) for word in part.command}
    benchmarks = (ROOT / "Makefile").read_text().partition("bench-gpu:")[2].splitlines()[1].split()[3:]
    assert words >= {f"tests/gpu/{file.name}" for file in (ROOT / "tests/gpu").glob("test_*.py")}
    assert words >= set(benchmarks) >= {"real_pipelines"}


def test_the_metadata_has_the_version_and_every_group_of_entry_points(tmp_path):
    project = read_pyproject()["project"] | {"entry-points": {"baton.families": {"fox": "zoo.fox:FAMILY"}}}
    write_metadata(project, tmp_path)
    (found,) = importlib.metadata.distributions(name="baton-serve", path=[str(tmp_path)])
    assert found.version == project["version"]
    assert {(point.group, point.name, point.value) for point in found.entry_points} == {
        ("console_scripts", "baton", project["scripts"]["baton"]),
        ("baton.families", "fox", "zoo.fox:FAMILY"),
    }


def test_each_dependency_is_on_the_machine_or_among_the_wheels():
    lines = (ROOT / "tests/gpu_check/wheels.txt").read_text().splitlines()
    wheels = dict(line.split("==") for line in lines if not line.startswith("#"))
    for needed in map(Requirement, read_pyproject()["project"]["dependencies"]):
        if needed.name not in ON_THE_MACHINE:
            assert needed.name in wheels
            assert wheels[needed.name] in needed.specifier
