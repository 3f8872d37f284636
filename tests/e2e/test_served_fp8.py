"""`--quantize fp8` through a real server."""

from baton import Client
from tests.support import cases
from tests.support.cases import CHECKPOINT, psnr
from tests.support.gpu import LEAST_PSNR
from tests.support.in_process import InProcess
from tests.support.processes import running


def test_two_ranks_draw_nearly_as_one_process_does_and_say_that_a_cpu_only_saves_memory():
    options = cases.options_for("direct")
    stack = InProcess(CHECKPOINT, quantize="fp8")
    wanted = stack.draw(stack.dit_job(stack.work(**options)))
    flags = ["--device=cpu", "--dtype=float32", "--quantize=fp8", "--tensor-parallel=2"]
    with running("serve", CHECKPOINT, *flags) as served, Client(served.address) as client:
        picture = client.generate(**options).images[0].to_pil()
        served.wait_for_record("fp8 only saves memory here, since each product widens its weight")
    assert psnr(picture, wanted) >= LEAST_PSNR  # each rank's slice of a row has a scale of its own
