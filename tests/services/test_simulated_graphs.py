"""The simulated devices' CUDA graphs, which must be as unforgiving as real ones."""

import subprocess
import sys

from tests.support import simulated_cuda
from tests.support.cases import ROOT

PROGRAM = """
__name__ = "tests.graphs"  # the devices hide from other modules
import pytest, torch

x, factor, graph = torch.ones(2, device="cuda"), 3, torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = (x * factor).add_(1)
assert y.isnan().all()
x[0], factor = 2, 100
x = torch.zeros(2, device="cuda")
graph.replay()
assert y.tolist() == [7, 4]

for forbidden in (
    lambda: x.sum().item(),
    lambda: torch.tensor([1], device="cuda"),
    lambda: torch.ones(2).to("cuda", non_blocking=True),
    lambda: x.copy_(torch.ones(2), non_blocking=True),
):
    with pytest.raises(RuntimeError, match="captur"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        forbidden()
"""


def test_a_replay_sees_only_the_captured_storages_and_a_capture_refuses_the_host():
    command = [sys.executable, "-c", PROGRAM]
    run = subprocess.run(command, cwd=ROOT, env=simulated_cuda.environment(), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
