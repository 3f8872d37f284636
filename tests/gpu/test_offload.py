"""Offloaded weights on $DEVICE draw the same bits as resident ones, and keep within their plan."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton import Client
from baton_services.models import loader_of
from baton_services.offload.bundle import Bundle
from baton_services.offload.runner import OffloadedRunner
from baton_services.runtime.device import use
from baton_services.weights.build import BuildConfig
from tests.support import simulated_cuda
from tests.support.gpu import DEVICE
from tests.support.in_process import InProcess
from tests.support.pipelines import cases_for, save_lora, saved
from tests.support.processes import running, use_fork_server
from tests.support.stock import in_batons_terms, job_for, pictures_of, run
from tests.support.zoo import ZOO, requests_for
from tests.support.zoo.checkpoints import controlnet_folder, save
from tests.support.zoo.requests import picture

pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="a CPU offloads nothing")
GPU = f"{DEVICE}:0"
WATCHING = {"cache_backend": "tea_cache", "cache_config": {"coefficients": [0, 0, 0, 1, 0]}}  # it runs part of a block
SKIPPING = {"cache_backend": "cache_dit", "cache_config": {"residual_diff_threshold": 1, "max_warmup_steps": 1}}


@pytest.fixture(autouse=True)
def _on_the_device():
    use(torch.device(GPU))


@pytest.fixture
def uploads(monkeypatch):
    """The bundles, as they are uploaded."""
    seen, upload = [], Bundle.upload
    monkeypatch.setattr(Bundle, "upload", lambda bundle, buffer: (seen.append(bundle), upload(bundle, buffer)))
    return seen


def stack_of(folder, offload, **keys):
    stack = InProcess(folder, device=GPU, offload=offload, **keys)
    if offload != "none":
        stack.runner = OffloadedRunner(stack.dit, None)
    return stack


@pytest.mark.parametrize(
    ("name", "offload", "quantize"),
    [
        ("qwen_image", "blocks", "fp8"),
        ("qwen_image", "components", None),
        ("z_image", "blocks", "int4"),
        ("flux", "blocks", "int8"),
        ("glm_image", "blocks", None),
    ],
)
def test_a_family_draws_the_same_bits_with_an_adapter_a_step_cache_and_a_source(tmp_path, name, offload, quantize):
    save_lora(name, tmp_path)
    keys = {"quantize": quantize, "adapters": {"ink": str(tmp_path / "lora")}}
    resident, offloaded = (stack_of(tmp_path / "base", own, **keys) for own in ("none", offload))
    case = cases_for(name)[1] | {"steps": 3}
    requests = [case | WATCHING, case | SKIPPING]
    if name != "glm_image":
        requests.append(case | {"images": [picture("64x64", 0)], "strength": 0.5})
    written = resident.write(resident.work(**case)) if name == "glm_image" else None
    drawn = []
    for stack in (resident, offloaded):
        jobs = [stack.dit_job(stack.work(**request), written, {"ink": 1.0}) for request in requests]
        run(stack.runner, dict.fromkeys(jobs, 0))
        assert [job.error for job in jobs] == [None] * len(jobs)
        drawn.append([(job.results[0].tolist(), stack.runner.decode(job.results[0]).tobytes()) for job in jobs])
    assert drawn[0] == drawn[1]
    assert offloaded.backends.items() <= resident.backends.items()


@pytest.mark.parametrize(("name", "offload"), [("sdxl", "blocks"), ("sd3", "blocks"), ("klein", "components")])
def test_a_stock_pipeline_draws_the_same_bits(tmp_path, name, offload, uploads):
    entry = ZOO[name]
    save(name, folder := tmp_path / name)
    controlnets = {"edges": str(controlnet_folder(folder))} if entry.controlnet else {}
    requests = [in_batons_terms(requests_for(entry, case)[0]) for case in (entry.cases[0], entry.cases[-1])]
    stacks = [InProcess(folder, "stock", device=GPU, offload=own, controlnets=controlnets) for own in ("none", offload)]
    resident, offloaded = ([own.tobytes() for own in pictures_of(stack, requests)] for stack in stacks)
    assert resident == offloaded
    assert uploads
    assert stacks[0].runner.describe() == stacks[1].runner.describe()


@pytest.mark.parametrize("offload", ["components", "blocks"])
def test_a_batch_shares_each_upload_and_the_device_holds_what_was_planned(tmp_path, offload, uploads):
    saved("qwen_image", tmp_path, width=128, layers=6)
    gc.collect()
    before = torch.cuda.memory_allocated()
    stack = stack_of(tmp_path, offload)
    jobs = [job_for(stack, prompt="a cat", seed=seed, size="32x32", steps=2) for seed in range(3)]
    stack.encoder.offloader.turns.clear()
    idle = torch.cuda.memory_allocated()
    uploads.clear()
    run(stack.runner, dict.fromkeys(jobs, 0))
    # What lies outside the blocks comes once. The last block is followed by the first, for a step that may come.
    assert len(uploads) == {"components": 1, "blocks": 1 + 2 * 6 + 1}[offload]

    build = BuildConfig("dit", False, torch.device(GPU), torch.float32)
    transformer, autoencoder = loader_of(stack.checkpoint).estimate(stack.checkpoint, build).components()
    planned = transformer.whole if offload == "components" else transformer.streamed
    if simulated_cuda.is_installed():  # a real device holds cuBLAS's workspace too
        assert idle - before < transformer.whole / 10
        assert torch.cuda.memory_allocated() - idle == pytest.approx(planned, rel=0.1)
        stack.runner.decode(jobs[0].results[0])
        assert torch.cuda.memory_allocated() - idle < autoencoder.whole + transformer.whole / 10


def test_a_step_cache_spares_the_uploads_of_the_blocks_that_it_skips(tmp_path, uploads):
    saved("qwen_image", tmp_path, layers=8)
    stack, counts = stack_of(tmp_path, "blocks"), []
    for cache in ({}, SKIPPING):
        job = job_for(stack, prompt="a cat", seed=0, size="32x32", steps=4, **cache)
        uploads.clear()
        stack.denoise(job)
        counts.append(len(uploads))
    assert counts[1] < counts[0] - 8


def test_served_workers_that_fit_only_in_turns_choose_to_offload_and_draw_the_same_pictures(tmp_path):
    if simulated_cuda.is_installed():  # real CUDA does not survive a fork
        use_fork_server()
    saved("qwen_image", tmp_path)
    requests = [{"prompt": f"{seed} cats", "seed": seed, "size": "64x64", "steps": 3} for seed in range(3)]
    resident = InProcess(tmp_path, device=GPU)
    wanted = [resident.draw(job_for(resident, **request)).tobytes() for request in requests]
    # A decode of 1024 x 1024 and a pass take 311 and 20 MiB, and there is room for only one of them.
    flags = ["--device", GPU, "--dtype=float32", "--max-batch=1", "--device-memory=430MiB"]
    with running("serve", tmp_path, *flags) as served, Client(served.address) as client, ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda request: client.generate(**request, previews=1), requests))
        chosen = {record["service"]: record["offload"] for record in served.records("memory planned")}
    assert chosen == {"encoder": "none", "dit": "components"}
    assert [result.images[0].to_pil().tobytes() for result in results] == wanted
