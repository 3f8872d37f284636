"""Models that load on their first request, and give their memory back."""

import shutil
import socket

import pytest

from baton import Client
from baton.config.checkpoint import MINIATURE
from tests.e2e.test_live_changes import QUICK, StackFile, steady_requests, workers_of
from tests.support.cases import raises
from tests.support.processes import baton, running, serving, wait_for
from tests.support.stock import saved_stock
from tests.support.web import openai_client

pytestmark = pytest.mark.slow
# Two of these do not fit.
LARGE = {"pipeline": "hunyuan_image3_dit", "stages": {"dit": {"device_memory": "8GB", "request_memory": "5GB"}}}


def waited(result):
    return any("has to be loaded" in notice for notice in result.notices)


def test_a_model_loads_for_a_request_and_unloads_when_idle(tmp_path):
    with running("serve", "--idle-seconds=2") as served, Client(served.address) as client:
        assert (workers_of(served), serving(served.address)) == (set(), True)
        status = baton("status", "--target", served.address)
        assert (status.returncode, "not loaded" in status.stdout) == (0, True)
        first, second = (client.generate("a cat", **QUICK, steps=2) for _ in range(2))
        assert (waited(first), waited(second), len(workers_of(served))) == (True, False, 2)
        wait_for(lambda: not workers_of(served))

        (tmp_path / "prompts.txt").write_text("a cat\n")
        flags = "--prompts", tmp_path / "prompts.txt", "-o", tmp_path / "out", "--steps=2", "--target", served.address
        assert "1 done" in baton("generate", *flags).stderr
        assert client.generate("a cat", **QUICK, steps=2).images[0].data == first.images[0].data


def test_two_models_take_turns_on_one_device_and_a_bad_one_stops_neither(tmp_path):
    shutil.copytree(MINIATURE, tmp_path / "cut", ignore=shutil.ignore_patterns("model-0002*"))
    saved_stock(tmp_path / "stock")
    small = {"model": "stock", "stages": {"dit": {"device_memory": "8GB", "request_memory": "100MB"}}}
    file = StackFile(tmp_path, a=LARGE, b=LARGE, small=small, cut={"model": "cut"})
    flags = "--config", file.path, "--idle-seconds=600", "--http-port=0"
    with running("serve", *flags) as served, Client(served.address) as client, openai_client(served) as api:

        def loaded():
            return {model.alias for model in client.models() if model.replicas[0].ready}

        with steady_requests(client, model="a", steps=2) as results:
            wait_for(lambda: results)
            assert waited(client.generate("a cat", model="b", **QUICK, steps=2))
            wait_for(lambda: sum(map(waited, results)) == 2)
        assert loaded() == {"a"}
        lives = [record["event"] for record in served.records() if record["event"] in ("model loaded", "stopped")]
        assert lives == ["model loaded", "stopped", "model loaded", "stopped", "model loaded"]  # never two at once
        assert api.images.generate(model="small", prompt="", extra_body={"num_inference_steps": 2}).data
        assert loaded() == {"a", "small"}

        with raises("FAILED_PRECONDITION", "'cut' failed to load: .*model-0002"):
            client.generate("a cat", model="cut")
        assert [model.ready for model in client.models()] == [True, True, True, False]
        shutil.copytree(MINIATURE, tmp_path / "cut", dirs_exist_ok=True)
        assert client.generate("a cat", model="cut", **QUICK, steps=2).images


def test_a_changed_model_that_does_not_fit_beside_the_old_takes_its_place(tmp_path):
    file = StackFile(tmp_path, a=LARGE)
    with running("serve", "--config", file.path) as served, Client(served.address) as client:
        with steady_requests(client, steps=2) as results:
            file.write(a=LARGE | {"stages": {"dit": LARGE["stages"]["dit"] | {"max_batch": 3, "max_queue": 4}}})
            wait_for(lambda: any(map(waited, results)))
        assert [replica.capacity for replica in client.models()[0].replicas] == [7]


def test_idle_seconds_needs_workers_that_the_launcher_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        stages = {"ar": {"addresses": [f"127.0.0.1:{listener.getsockname()[1]}"]}}
        file = StackFile(tmp_path, a={"pipeline": "hunyuan_image3_ar", "stages": stages, "idle_seconds": 0})
        for command in ("serve", "gateway"):
            assert "idle_seconds: would do nothing" in baton(command, "--config", file.path).stderr
