"""The calls between a worker's ranks, on real gloo processes."""

import json
import math
import os
import socket
import subprocess
import sys

import pytest
import torch

from tests.support.cases import ROOT

X = torch.arange(8.0).view(2, 4)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    command = [sys.executable, "-m", "tests.support.grid_calls", tmp_path_factory.mktemp("ranks") / "rendezvous"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def test_a_failure_on_any_rank_at_any_point_of_a_step_raises_and_spoils_no_later_step(seen):
    by_rank = (X + torch.arange(8)[:, None, None]).view(2, 2, 2, 2, 4)  # guidance, sequence, tensor, part
    wanted = (2 * by_rank.transpose(1, 3).sum((0, 1, 2))).flatten().tolist()
    assert seen["steps"] == [["OutOfMemoryError", wanted]] * (2 * 8 * 4)


def test_a_collective_that_is_not_in_the_plan_is_an_error(seen):
    assert seen["off plan"] == "RuntimeError"


def test_a_pass_reports_the_failure_of_a_rank_and_not_the_models_own_nan(seen):
    assert seen["passes"] == [["OutOfMemoryError", (3 * 4 * X).flatten().tolist()]] * 4
    assert all(map(math.isnan, seen["nan"]))


def test_a_pass_makes_one_exchange_beside_its_layers_sums(seen):
    assert seen["calls"] == {"broadcast": 1, "all_reduce": 2}
