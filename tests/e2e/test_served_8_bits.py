"""An int8 repo of HunyuanImage-3 through a real server."""

from baton import Client
from tests.support import cases
from tests.support.cases import psnr
from tests.support.eight_bits import LAYOUTS, save_in
from tests.support.in_process import InProcess
from tests.support.processes import running


def test_two_ranks_draw_the_picture_of_the_widened_weights(tmp_path):
    options, folder = cases.options_for("direct"), save_in(LAYOUTS["bitsandbytes"], tmp_path / "a", tmp_path / "wide")
    stack = InProcess(tmp_path / "wide")
    wanted = stack.draw(stack.dit_job(stack.work(**options)))
    flags = ["--device=cpu", "--dtype=float32", "--tensor-parallel=2"]
    with running("serve", folder, *flags) as served, Client(served.address) as client:
        picture = client.generate(**options).images[0].to_pil()
        assert served.wait_for_record("model loaded")["dtype"] == "float32+stored-int8"
    assert psnr(picture, wanted) >= 60
