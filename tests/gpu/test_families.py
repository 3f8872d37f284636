"""The families in diffusers' layout on $DEVICE, against diffusers' own pipelines in float32 on the CPU."""

import pytest
import torch

from baton_services.runtime.device import use
from tests.support.cases import psnr
from tests.support.gpu import DEVICE
from tests.support.in_process import InProcess
from tests.support.pipelines import FAMILIES, cases_for, draw, save_lora, saved


@pytest.fixture(autouse=True)
def _true_float32(monkeypatch):
    use(torch.device(DEVICE, 0))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # or a convolution keeps only 10 bits


@pytest.mark.parametrize("name", FAMILIES)
def test_float32_draws_as_diffusers_does_with_a_lora(tmp_path, name):
    tuned = save_lora(name, tmp_path)
    case = cases_for(name)[1] | {"steps": 2}
    stack = InProcess(tmp_path / "base", device=DEVICE, adapters={"ink": str(tmp_path / "lora")})
    work = stack.work(**case)
    written = stack.write(work) if work.ar else None
    inked = stack.draw(stack.dit_job(work, written, scales={"ink": 1.0}))
    plain = stack.draw(stack.dit_job(work, written))
    assert psnr(inked, draw(tuned, **case)) >= 60
    assert psnr(inked, plain) < 40  # so an adapter that did nothing would show


@pytest.mark.parametrize("weights", ["bfloat16", "int8", "fp8"])
@pytest.mark.parametrize("name", FAMILIES)
def test_narrow_weights_draw_nearly_as_float32_does(tmp_path, name, weights):
    saved(name, tmp_path, sharpness=1)  # sharp attention on random weights magnifies rounding
    exact = InProcess(tmp_path)
    narrow = InProcess(
        tmp_path, dtype=torch.bfloat16, device=DEVICE, quantize=None if weights == "bfloat16" else weights
    )
    work = exact.work("a cat", seed=1, size="64x64", steps=4)
    written = narrow.write(work) if work.ar else None  # one for both, since rounding changes a sampled prior
    assert psnr(narrow.draw(narrow.dit_job(work, written)), exact.draw(exact.dit_job(work, written))) >= 28
