"""The real model's configuration, in processes that could not allocate a hundredth of it."""

import re

import pytest

from baton.config.settings import read_stack
from tests.support import simulated_cuda
from tests.support.cases import ROOT
from tests.support.processes import baton
from tests.support.real_size import write_real_config

GIB = 2**30
BLOCKS = 32 * (4096 * (6144 + 4096) + 65 * 3 * 4096 * 3072)  # the weights that the ranks divide


@pytest.fixture
def capped(tmp_path):
    def run(*arguments):
        return baton(*arguments, address_space=12 * GIB, cwd=tmp_path)

    write_real_config(tmp_path / "real")
    return run


def rows_of(run):
    assert (run.returncode, run.stderr) == (0, "")
    headings, *rows = (re.split(" {2,}", line) for line in run.stdout.partition("\n\n")[0].splitlines())
    return [dict(zip(headings, row, strict=True)) for row in rows]


def gib(text):
    return float(text.split()[0])


def test_a_dry_run_of_the_example_stack_gives_each_rank_its_gpu_weights_activations_and_state(capped, tmp_path):
    example = ROOT / "deploy/hunyuan-image-3/one-machine.yaml"
    [model] = read_stack(example).models.values()
    (tmp_path / "stack.yaml").write_text(example.read_text().replace(model.model, "./real"))
    rows = rows_of(run := capped("serve", "--config", "stack.yaml", "--dry-run"))
    assert [(row["STAGE"], row["DEVICE"]) for row in rows] == [
        ("ar" if i < 4 else "dit", f"cuda:{i}") for i in range(8)
    ]
    assert [gib(rows[i]["WEIGHTS"]) for i in (1, 3, 5, 7)] == pytest.approx([2 * BLOCKS / 4 / GIB] * 4, abs=0.1)
    assert gib(rows[0]["WEIGHTS"]) > gib(rows[1]["WEIGHTS"]) + 2 * 2 * 133_120 * 4096 / GIB
    assert gib(rows[4]["ACTIVATIONS"]) == pytest.approx(gib(rows[5]["ACTIVATIONS"]) + 10, abs=0.15)  # the decoder's
    for leader in (rows[0], rows[4]):
        spare = 80e9 / GIB - gib(leader["WEIGHTS"]) - gib(leader["ACTIVATIONS"]) * 9 / 8 - 2
        assert gib(leader["KV BUDGET"]) == pytest.approx(spare / 2, abs=0.1)
    size, tokens = re.fullmatch(r"(.*) GiB, (.*) tokens", rows[0]["KV BUDGET"]).groups()
    assert int(tokens.replace(",", "")) == pytest.approx(float(size) * GIB / (128 * 1024 / 4), rel=0.01)
    assert run.stdout.endswith("the plan gives each 80 GB.\nIt fits.\n")


def test_a_dry_run_that_does_not_fit_says_what_would(capped):
    run = capped("serve", "real", "--dry-run", "--device=cuda", "--pipeline=hunyuan_image3_dit")
    assert len(rows_of(run)) == 1
    assert re.search(r"cuda:0 has 74.5 GiB free, and needs 15\d.\d GiB for weights", run.stdout)
    eight_bits = "--tensor-parallel 2 --quantize fp8 (int8 on a GPU older than Ada)"
    assert run.stdout.endswith(f"would fit with --tensor-parallel 4, or with {eight_bits}.\n")


def test_a_dry_run_counts_the_activations_beside_the_state_that_is_asked_for(capped):
    flags = ["--device=cuda", "--tensor-parallel=4", "--request-memory=25GiB", "--pipeline=hunyuan_image3_dit"]
    run = capped("serve", "real", "--dry-run", *flags)
    assert re.findall(r"^(\S+) has .* 25.0 GiB for state", run.stdout, re.MULTILINE) == ["cuda:0"]
    assert run.stdout.endswith("real: dit: Give the state less.\n")


def test_a_launcher_refuses_workers_that_do_not_fit_their_gpu_together():
    flags = ["--device=cuda:0", "--kv-size=600MiB", "--request-memory=600MiB"]  # a simulated GPU has 1 GiB
    run = baton("serve", "--port=0", "--log-level=error", *flags, env=simulated_cuda.environment(), fresh=True)
    assert run.returncode == 1
    assert re.search(r"worker and 1 more need .* 1.2 GiB for state .* cuda:0 has 1.0 GiB free", run.stderr)


def test_a_worker_refuses_before_it_looks_for_weights(capped):
    run = capped("worker", "dit", "real", "--port=0", "--dtype=bfloat16", "--log-level=error")
    assert run.returncode == 1
    assert re.fullmatch(
        r"error: the dit worker needs 15\d.\d GiB .* On GPUs of 80 GB .* --tensor-parallel 4.*\n", run.stderr
    )


def test_a_sequence_degree_must_divide_the_heads_that_a_tensor_rank_has(capped):
    run = capped("serve", "real", "--dry-run", "--tensor-parallel=8", "--sequence-parallel=8", "--log-level=error")
    problem = "sequence_parallel: 8 does not divide a rank's 4 heads, which take 1, 2, 4"
    assert (run.returncode, run.stderr) == (1, f"error: {problem} [FAILED_PRECONDITION]\n")


def test_a_degree_that_does_not_divide_is_refused_with_those_that_do(capped):
    run = capped("worker", "dit", "real", "--port=0", "--tensor-parallel=3", "--log-level=error")
    problem = "tensor_parallel: 3 does not divide model 'real', which takes 1, 2, 4, 8, 16, 32"
    assert (run.returncode, run.stderr) == (1, f"error: {problem} [FAILED_PRECONDITION]\n")
