"""HunyuanImage-3 in int4 and from 8-bit repos on $DEVICE, against the same weights on the CPU."""

import pytest
import torch

from baton_services.backends.checked import Backends
from tests.support.cases import CHECKPOINT
from tests.support.eight_bits import LAYOUTS, save_in
from tests.support.gpu import DEVICE
from tests.support.in_process import InProcess, prefix_state


@pytest.mark.parametrize("layout", ["int4", "per tensor", "blocks"])
def test_the_experts_are_fused_and_the_state_is_the_cpus(tmp_path, layout):
    folder, quantize = (CHECKPOINT, "int4") if layout == "int4" else (save_in(LAYOUTS[layout], tmp_path), None)
    model = InProcess(folder, quantize=quantize, device=DEVICE, backends=(backends := Backends())).ar
    state, wanted = (
        prefix_state(own, list(range(40))).cpu() for own in (model, InProcess(folder, quantize=quantize).ar)
    )
    assert backends.running["experts"] == ("triton" if torch.device(DEVICE).type == "cuda" else "plain")
    assert (state - wanted).norm() < 0.01 * wanted.norm()
