"""A family from a package of its own, which pip installs: three stages, named tensors, and latents of rank 4."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from baton import Client
from tests.support.cases import ROOT, raises
from tests.support.processes import baton, running, wait_for


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tints")
    source = shutil.copytree(ROOT / "tests/example_family", folder / "source")
    flags = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, source], check=True)
    shutil.rmtree(source)
    (folder / "config.json").write_text(json.dumps({"architectures": ["TintsModel"]}))
    return folder


@pytest.fixture(scope="module")
def env(folder):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))}


@pytest.fixture(scope="module")
def stack(folder, env):
    with running("serve", folder, "--dtype=float32", "--failover-wait=120", env=env) as served:
        yield served


def colour_of(prompt, gain):
    colour = np.sin(np.outer(list(prompt.encode()), [1, 2, 3])).mean(0) * gain
    return 255 * np.clip(colour / 2 + 0.5, 0, 1)


def assert_filled_with(result, colour):
    assert np.abs(np.asarray(result.images[0].to_pil()) - colour).max() <= 0.51


def test_requests_pass_through_its_three_stages(client):
    requests = [("a", 1, "32x32"), ("a fox", 2, "100x70"), ("雪", 0.5, "32x32"), ("a", 0.25, "32x32")]

    def generate(prompt, guidance, size):
        return client.generate(prompt, guidance=guidance, size=size, outputs="latents")

    with ThreadPoolExecutor(len(requests)) as pool:
        results = list(pool.map(generate, *zip(*requests, strict=True)))
    for (prompt, gain, _), result in zip(requests, results, strict=True):
        assert_filled_with(result, colour_of(prompt, gain))
        assert [stage.stage for stage in result.timings.stages] == ["letters", "mixer", "painter"]
    assert (results[1].images[0].to_pil().size, results[1].outputs["latents"].shape) == ((96, 64), (1, 3, 2, 16, 24))
    assert client.generate("a fox").usage.cached_tokens == 5


def test_latents_of_rank_four_can_be_given_and_cached(client):
    given = {"latents": np.zeros((3, 2, 8, 8), np.float32), "sigmas": [1, 0.5]}
    assert_filled_with(client.generate("a", additional_information=given), colour_of("a", 1))
    with raises("INVALID_ARGUMENT", "must have 4 dimensions", "additional_information.latents"):
        client.generate("a", additional_information={"latents": np.zeros((3, 8, 8), np.float32)})
    for backend, config in (("sea_cache", {"sea_threshold": 99}), ("tea_cache", {"coefficients": [0, 0, 0, 0, 0.1]})):
        assert client.generate("a", steps=8, cache_backend=backend, cache_config=config).steps.computed < 8


def test_a_request_waits_for_the_middle_stage_to_come_back(stack, client):
    [mixer] = [replica for replica in client.models()[0].replicas if replica.stage == "mixer"]
    stack.worker_at(mixer.address).kill()
    assert_filled_with(client.generate("an owl"), colour_of("an owl", 1))
    wait_for(lambda: stack.records("worker died"))


def test_a_worker_must_be_told_which_of_two_encoders_it_is(stack, client, folder, env):
    run = baton("worker", "encoder", folder, "--port=0", "--log-level=error", env=env)
    assert "give --stage letters or mixer" in run.stderr
    at = {replica.stage: replica.address for replica in client.models()[0].replicas}
    swapped = [
        f"--worker=letters={at['mixer']}",
        f"--worker=mixer={at['letters']}",
        f"--worker=painter={at['painter']}",
    ]
    with (
        running("gateway", folder, *swapped, env=env) as gateway,
        Client(gateway.address) as other,
        raises("FAILED_PRECONDITION", "needs a worker with --stage letters"),
    ):
        other.generate("a")


def test_without_the_package_the_model_is_refused(folder):
    assert "has the architectures ['TintsModel']" in baton("serve", folder).stderr
