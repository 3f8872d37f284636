"""`baton serve` in bfloat16 on $DEVICE, against the reference picture and against float32 on the CPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton import Client
from baton.config.checkpoint import MINIATURE
from tests.support import cases, simulated_cuda
from tests.support.cases import CHECKPOINT, psnr
from tests.support.gpu import DEVICE, LEAST_PSNR
from tests.support.in_process import InProcess
from tests.support.processes import running, use_fork_server

FOX = {"prompt": "a fox in the snow", "mode": "recaption", "temperature": 0, "size": "64x64", "seed": 1}
REAL_KERNELS = pytest.mark.skipif(simulated_cuda.is_installed(), reason="Inductor builds kernels for a real device")


@pytest.fixture(scope="module", autouse=True)
def _forks_on_the_simulation():
    if simulated_cuda.is_installed():  # real CUDA does not survive a fork
        use_fork_server()


@pytest.mark.parametrize(
    "flags", [[], pytest.param(["--compile"], marks=REAL_KERNELS), ["--quantize=int8"], ["--quantize=fp8"]], ids=str
)
def test_the_served_miniature_draws_as_in_float32_and_reuses_its_state(flags):
    exact = InProcess(MINIATURE)
    written = exact.write(work := exact.work(**FOX))
    wanted = exact.draw(exact.dit_job(work, written))
    with running("serve", "--device", DEVICE, "--dtype=bfloat16", *flags) as served:
        served.wait_for_record("ready", seconds=1200)
        with Client(served.address) as client, ThreadPoolExecutor(4) as pool:
            results = [client.generate(**FOX), *pool.map(lambda _: client.generate(**FOX), range(4))]
    for result in results:
        assert result.token_ids == written.token_ids
        assert psnr(result.images[0].to_pil(), wanted) >= 35
    assert all(result.usage.cached_tokens for result in results[1:])


@pytest.mark.skipif(DEVICE != "cpu" and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_draw_the_reference_picture():
    flags = ["--device", DEVICE, "--dtype=bfloat16", "--tensor-parallel=2"]
    with running("serve", CHECKPOINT, *flags) as served, Client(served.address) as client:
        for _ in range(2):  # the second from the prompt cache
            picture = client.generate(**cases.options_for("direct")).images[0].to_pil()
            assert psnr(picture, cases.picture_of("direct")) >= LEAST_PSNR
