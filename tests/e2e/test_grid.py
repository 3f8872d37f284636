"""Guidance and sequence ranks on gloo, against the reference cases, diffusers, and one rank in this process."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import yaml

from baton import Client, Progress
from tests.support import cases
from tests.support.adapters import HUNYUAN_LAYERS, linear_layers, with_adapter
from tests.support.cases import CASES, CHECKPOINT, assert_close, psnr
from tests.support.glm_edits import edit, photo
from tests.support.in_process import InProcess
from tests.support.pipelines import cases_for, draw, save_lora
from tests.support.processes import alive, running
from tests.support.step_caches import SKIPPING

DRAWN = [
    name for name in CASES if "width" in CASES[name]["expected"] and name not in ("pretrain-template", "distilled")
]
SKIPS = SKIPPING | {"cache_dit": {"residual_diff_threshold": 0.99, "max_warmup_steps": 2}}
SKIPS["step_cache"] = {"velocity_sim_thresholds": [0.1], "velocity_skip_countdowns": [1]}


@contextmanager
def serve(folder, model, grid, **keys):
    stages = {"dit": {f"{axis}_parallel": degree for axis, degree in grid.items()}}
    stack = {"version": 1, "models": {"m": {"model": str(model), "stages": stages, **keys}}}
    (folder / "stack.yaml").write_text(yaml.safe_dump(stack))
    flags = ["--config", folder / "stack.yaml", "--dtype=float32", "--failover-wait=120"]
    with running("serve", *flags) as served, Client(served.address) as client:
        yield served, client


def all_at_once(client, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: client.generate(**request), requests))


def latents_of(result):
    return torch.from_numpy(result.outputs["latents"].copy())[0]


def check_caches_and_adapters(client, alone, request):
    requests = [request | {"prompt": name, "cache_backend": name, "cache_config": own} for name, own in SKIPS.items()]
    extras = [{"outputs": ["latents"], "adapters": "ink" if number % 2 else None} for number in range(len(requests))]
    results = all_at_once(client, [request | extra for request, extra in zip(requests, extras, strict=True)])
    for request, extra, result in zip(requests, extras, results, strict=True):
        job = alone.dit_job(alone.work(**request), scales={"ink": 1.0} if extra["adapters"] else None)
        assert_close(latents_of(result), alone.denoise(job))
        assert result.step_cache.computed == job.report.step_cache.computed
        assert result.steps.computed < request["steps"]


@pytest.mark.parametrize(
    "grid",
    [
        {"guidance": 2, "sequence": 2},
        pytest.param({"guidance": 2, "tensor": 2}, marks=pytest.mark.slow),
        pytest.param({"sequence": 2, "tensor": 2}, marks=pytest.mark.slow),  # with more ranks than KV heads
    ],
    ids="-".join,
)
def test_the_reference_cases(tmp_path, grid):
    with serve(tmp_path, CHECKPOINT, grid) as (_, client):
        results = all_at_once(client, [cases.options_for(name) for name in DRAWN])
    for name, result in zip(DRAWN, results, strict=True):
        assert psnr(result.images[0].to_pil(), cases.picture_of(name)) >= 60, name


def test_caches_adapters_and_failover_of_a_dit_that_computes_its_own_prefix(endless, tmp_path):
    with_adapter(linear_layers(endless), tmp_path / "ink", 0, target_modules=HUNYUAN_LAYERS)
    keys = {"pipeline": "hunyuan_image3_dit", "adapters": {"ink": str(tmp_path / "ink")}}
    request = {"size": "256x256", "seed": 1, "steps": 8}
    with serve(tmp_path, endless, {"guidance": 2, "sequence": 2}, **keys) as (served, client):
        check_caches_and_adapters(client, InProcess(endless, **keys), request)
        request |= {"prompt": "a cat", "steps": 30, "outputs": ["latents"]}
        twin, events = client.generate(**request), client.stream(**request)
        leader = served.worker_at(client.models()[0].replicas[0].address)
        next(event for event in events if isinstance(event, Progress))
        list(filter(alive, leader.children()))[-1].kill()
        result = list(events)[-1]
    assert result.retries == 1
    assert_close(latents_of(result), latents_of(twin))


@pytest.mark.parametrize(
    ("name", "grid"),
    [
        ("qwen_image", {"guidance": 2, "sequence": 2}),
        pytest.param("z_image", {"guidance": 2, "sequence": 2}, marks=pytest.mark.slow),
        pytest.param("flux", {"sequence": 2}, marks=pytest.mark.slow),
        pytest.param("glm_image", {"guidance": 2, "sequence": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_diffusers_family(pipelines, tmp_path, name, grid):
    save_lora(name, tmp_path)
    adapters, requests = {"ink": str(tmp_path / "lora")}, cases_for(name)
    if name != "glm_image":  # its sides are multiples of 32
        requests.append(requests[1] | {"size": "48x48"})  # the ranks do not divide its 9 tokens
    with serve(tmp_path, tmp_path / "base", grid, adapters=adapters) as (_, client):
        for request, result in zip(requests, all_at_once(client, requests), strict=True):
            assert psnr(result.images[0].to_pil(), draw(pipelines(name)[0], **request)) >= 60
        if name == "glm_image":  # every rank holds its heads of the pictures' keys and values
            edits = [request | {"images": [photo(96, 64), photo(64, 64, 1)]} for request in requests[:2]]
            for request, result in zip(edits, all_at_once(client, edits), strict=True):
                assert psnr(result.images[0].to_pil(), edit(pipelines(name)[0], **request)[0]) >= 60
        check_caches_and_adapters(client, InProcess(tmp_path / "base", adapters=adapters), requests[1] | {"steps": 8})
