"""Workers of several gloo ranks, against one rank in this process."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import yaml

from baton import Client, Progress
from baton.config.checkpoint import Checkpoint
from baton_services.models import load_model
from baton_services.weights.build import BuildConfig
from tests.support.adapters import HUNYUAN_LAYERS, linear_layers, with_adapter
from tests.support.cases import ROOT, assert_close, raises
from tests.support.in_process import InProcess
from tests.support.processes import alive, free_port, running, serving, started, wait_for, wait_for_replicas
from tests.support.step_caches import SKIPPING

WRITE = {"mode": "recaption", "temperature": 0, "max_tokens": 20, "size": "256x256", "seed": 1, "steps": 8}


@pytest.fixture(scope="module")
def folder(endless, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    with_adapter(linear_layers(endless), folder / "ink", 0, target_modules=HUNYUAN_LAYERS)
    return folder


@pytest.fixture(scope="module")
def stack(endless, folder):
    flags = ["--tensor-parallel=2", "--dtype=float32", f"--adapter=ink={folder}/ink", "--failover-wait=120"]
    flags += ["--cache-type=disk", f"--cache-dir={folder}/cache", "--kv-size=32KiB"]  # 256 tokens
    with running("serve", endless, *flags) as served:
        yield served


def latents_of(result):
    return torch.from_numpy(result.outputs["latents"].copy())[0]


def follower_of(leader):
    [follower] = filter(alive, leader.children())
    return follower


def test_a_mixed_batch_of_all_the_step_caches_skips_and_draws_as_one_rank_does(client, endless):
    configs = SKIPPING | {"cache_dit": {"residual_diff_threshold": 0.99, "max_warmup_steps": 2}}
    configs["step_cache"] = {"velocity_sim_thresholds": [0.1], "velocity_skip_countdowns": [1]}
    requests = [WRITE | {"prompt": name, "cache_backend": name, "cache_config": own} for name, own in configs.items()]
    with ThreadPoolExecutor(len(requests)) as pool:
        results = list(pool.map(lambda request: client.generate(**request, outputs=["latents"]), requests))
    alone = InProcess(endless)
    for request, result in zip(requests, results, strict=True):
        written = alone.write(work := alone.work(**request))
        assert_close(latents_of(result), alone.denoise(job := alone.dit_job(work, written)))
        assert (result.token_ids, result.step_cache.computed) == (written.token_ids, job.report.step_cache.computed)
        assert 1 <= result.steps.computed < 8


def test_adapters_apply_as_on_one_rank(client, endless, folder):
    with ThreadPoolExecutor(2) as pool:
        plain, tuned = pool.map(lambda a: client.generate("a", adapters=a, outputs=["latents"], **WRITE), [None, "ink"])
    alone = InProcess(endless, adapters={"ink": str(folder / "ink")})
    assert_close(latents_of(plain), alone.denoise(alone.dit_job(alone.work("a", **WRITE))))
    assert_close(latents_of(tuned), alone.denoise(alone.dit_job(alone.work("a", **WRITE), scales={"ink": 1.0})))
    assert (latents_of(plain) - latents_of(tuned)).abs().max() > 0.01


def test_the_prompt_cache_and_the_weights_ids_do_not_depend_on_the_degree(client, endless, folder):
    request = WRITE | {"prompt": "a cat", "system": "Draw well. " * 6, "steps": 1, "outputs": ["latents"]}
    first, second = client.generate(**request), client.generate(**request)
    assert first.usage.cached_tokens < 16 < second.usage.prompt_tokens - 2 < second.usage.cached_tokens
    assert_close(latents_of(second), latents_of(first))
    lone = load_model(Checkpoint(str(endless)), BuildConfig("dit", False, torch.device("cpu"), torch.float32))
    assert client.models()[0].identity.endswith(lone.stage_id)
    dit = next(replica.address for replica in client.models()[0].replicas if replica.stage == "dit")
    stack = {"version": 1, "models": {"m": {"model": str(endless), "stages": {"dit": {"addresses": [dit]}}}}}
    (folder / "stack.yaml").write_text(yaml.safe_dump(stack))
    flags = ["--dtype=float32", "--cache-type=disk", f"--cache-dir={folder}/cache"]
    with running("serve", "--config", folder / "stack.yaml", *flags) as lone, Client(lone.address) as other:
        third = other.generate(**request)
    assert third.usage.cached_tokens == second.usage.cached_tokens
    assert_close(latents_of(third), latents_of(first))


def test_the_loss_of_a_rank_ends_its_worker_and_the_request_goes_on(stack, client):
    request = WRITE | {"prompt": "a cat", "steps": 60, "outputs": ["latents"]}
    twin, events = client.generate(**request), client.stream(**request)
    leader = stack.worker_at(next(r.address for r in client.models()[0].replicas if r.stage == "dit"))
    next(event for event in events if isinstance(event, Progress))
    follower_of(leader).kill()
    wait_for(lambda: not alive(leader), seconds=5)
    result = list(events)[-1]
    assert result.retries == 1
    assert_close(latents_of(result), latents_of(twin))
    assert "rank" in stack.records("worker died")[0]["cause"]

    leader = stack.worker_at(next(r.address for r in client.models()[0].replicas if r.stage == "ar"))
    follower = follower_of(leader)
    leader.kill()
    wait_for(lambda: not alive(follower), seconds=5)


def test_a_rank_that_falls_silent_ends_an_idle_worker(endless):
    command = ["worker", "ar", endless, "--tensor-parallel=2", "--stuck-seconds=2"]
    with running(*command) as worker:
        worker.wait_for_record("model loaded")
        (follower := follower_of(psutil.Process(worker.process.pid))).suspend()
        assert worker.process.wait(20) == 1
        wait_for(lambda: not alive(follower), seconds=5)
        assert re.search("error: the ar worker has lost one of its ranks", worker.log.read_text())


@pytest.mark.slow
def test_two_torchrun_nodes_outlive_a_rank_that_runs_out_of_memory_and_drain_together(endless, tmp_path):
    env = {"BATON_TEST_TOKENS": "600", "BATON_TEST_HELD": str(tmp_path / "held"), "GLOO_SOCKET_IFNAME": "lo"}
    port, torchrun = free_port(), [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    worker = [ROOT / "tests/support/short_of_memory.py", "worker", "dit", endless, "--own-prefix", f"--port={port}"]
    worker.append("--drain-seconds=300")
    gateway = ["gateway", endless, "--pipeline=hunyuan_image3_dit", f"--worker=dit=127.0.0.1:{port}"]
    with (
        started(*torchrun, "--node-rank=0", *worker, "--dtype=float32", env=env) as first,
        started(*torchrun, "--node-rank=1", *worker, "--dtype=float32", env=env) as second,
        running(*gateway) as front,
        Client(front.address) as client,
    ):
        wait_for_replicas(client, 1)
        draw, alone = (
            {"size": "256x256", "steps": 20, "seed": 1, "outputs": ["latents"]},
            InProcess(endless, "hunyuan_image3_dit"),
        )
        with ThreadPoolExecutor(3) as pool:  # any two are too many for one pass
            results = list(pool.map(lambda prompt: client.generate(prompt, **draw), "abc"))
        assert "OutOfMemoryError" in second.log.read_text()
        for prompt, result in zip("abc", results, strict=True):
            assert_close(latents_of(result), alone.denoise(alone.dit_job(alone.work(prompt, **draw))))
        with raises("RESOURCE_EXHAUSTED", "no memory left"):
            client.generate("a", size="768x1024", steps=1)

        events = client.stream("d", **draw | {"steps": 100})
        next(event for event in events if isinstance(event, Progress))
        assert int((tmp_path / "held").read_text()) == 4  # the group, the model and this request's rows
        second.process.terminate()
        wait_for(lambda: not serving(f"127.0.0.1:{port}"))
        assert list(events)[-1].retries == 0
        first.process.wait(30)
        assert "one of its ranks was told to stop" in first.log.read_text()
        second.process.wait(30)
