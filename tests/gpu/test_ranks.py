"""Guidance and sequence ranks in bfloat16 on two of $DEVICE, and the DiT's fast back ends on one."""

import pytest
import torch

from baton import Client
from baton_services.backends.checked import Backends
from baton_services.backends.dense_attention import choose_dense_attention
from baton_services.runtime.device import use
from tests.support import cases, simulated_cuda
from tests.support.cases import CHECKPOINT, psnr
from tests.support.gpu import DEVICE, LEAST_PSNR
from tests.support.in_process import InProcess
from tests.support.pipelines import cases_for, draw, saved
from tests.support.processes import running, use_fork_server

REAL_KERNELS = pytest.mark.skipif(simulated_cuda.is_installed(), reason="cuDNN and Inductor need a real device")


@pytest.mark.skipif(DEVICE != "cpu" and torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("axis", ["guidance", "sequence"])
def test_two_ranks_draw_the_reference_picture(axis):
    if simulated_cuda.is_installed():  # real CUDA does not survive a fork
        use_fork_server()
    flags = ["--device", DEVICE, "--dtype=bfloat16", f"--{axis}-parallel=2"]
    with running("serve", CHECKPOINT, *flags) as served, Client(served.address) as client:
        picture = client.generate(**cases.options_for("direct")).images[0].to_pil()
    assert psnr(picture, cases.picture_of("direct")) >= LEAST_PSNR


@REAL_KERNELS
@pytest.mark.skipif(DEVICE == "cpu" or torch.cuda.get_device_capability()[0] < 9, reason="needs Hopper or later")
@pytest.mark.parametrize(("heads", "kv_heads"), [(24, 24), (8, 2)])
def test_cudnn_attention_passes_its_check(heads, kv_heads):
    use(device := torch.device(DEVICE, 0))
    choose_dense_attention(backends := Backends(), heads, kv_heads, 128, device, torch.bfloat16)
    assert backends.running == {"dense attention": "cudnn"}


@REAL_KERNELS
def test_compiled_blocks_draw_as_diffusers_does_at_any_size(tmp_path, monkeypatch):
    use(torch.device(DEVICE, 0))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    pipeline = saved("qwen_image", tmp_path)
    stack = InProcess(tmp_path, device=DEVICE, compile=True, backends=(backends := Backends()))
    assert stack.dit.compiled, backends.running
    with torch.compiler.set_stance("fail_on_recompile"):
        for case in [*cases_for("qwen_image"), {"prompt": "a", "seed": 1, "steps": 2, "size": "1024x1280"}]:
            assert psnr(stack.draw(stack.dit_job(stack.work(**case))), draw(pipeline, **case)) >= 50
