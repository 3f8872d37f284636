"""Processes that start, fail to start, and die."""

import json
import signal
import socket

import pytest
from safetensors.torch import load_file, save_file

from baton import Client, Progress
from tests.support.cases import CHECKPOINT, checkpoint_copy, psnr, raises
from tests.support.in_process import InProcess
from tests.support.processes import alive, baton, free_port, running, serving, wait_for
from tests.support.random_model import write_random_checkpoint


def assert_one_line(run, text):
    assert run.returncode != 0
    [line] = [line for line in run.stderr.splitlines() if not line.startswith("{")]
    assert line.startswith("error: ")
    assert text in line


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_the_launcher_leaves_no_process_behind(endless, signal_number):
    fresh = signal_number == signal.SIGKILL  # once with new interpreters, as users have them
    with running("serve", endless, fresh=fresh) as served, Client(served.address) as client:
        children = served.children()
        assert sorted(" ".join(child.cmdline()[3:-1]) for child in children) == [
            "baton gateway",
            "baton worker ar",
            "baton worker dit",
        ]
        events = client.stream("a cat", steps=1000)
        next(events)
        served.process.send_signal(signal_number)
        assert served.process.wait(30) == (-signal.SIGKILL if signal_number == signal.SIGKILL else 0)
        wait_for(lambda: not any(map(alive, children)), seconds=10)
        with raises("UNAVAILABLE"):
            list(events)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_generate_leaves_no_process_behind_when_it_is_stopped_during_start_up(endless, signal_number):
    with running("generate", "a cat", "--model", endless, fresh=True) as generating:
        wait_for(lambda: len(generating.children()) >= 2)
        children = generating.children()
        generating.process.send_signal(signal_number)
        assert generating.process.wait(30) != 0
        wait_for(lambda: not any(map(alive, children)), seconds=20)
        assert "Traceback" not in generating.log.read_text()


def test_a_request_outlives_its_only_worker_and_then_sigterm(endless):
    flags = ["--failover-wait=120", "--drain-seconds=300"]
    with running("serve", endless, *flags) as served, Client(served.address) as client:
        events = client.stream("a cat", size="64x64", steps=150)
        next(events)
        served.child("worker dit").kill()
        served.process.terminate()
        wait_for(lambda: not serving(served.address))
        with raises("UNAVAILABLE", "shutting down"):
            client.generate("a cat")
        assert served.wait_for_record("worker died")["worker"] == "worker dit"
        children = served.children()
        assert list(events)[-1].retries == 1
        assert served.process.wait(30) == 0
        assert not any(map(alive, children))


def test_services_start_apart_in_any_order_and_a_full_worker_refuses(endless):
    ports = {"ar": free_port(), "dit": free_port()}
    workers = [f"--worker={stage}=127.0.0.1:{port}" for stage, port in ports.items()]
    with running("gateway", endless, *workers) as gateway, Client(gateway.address) as client:
        with raises("UNAVAILABLE"):
            client.generate("a cat")
        with (
            running(
                "worker",
                "dit",
                endless,
                "--port",
                ports["dit"],
                "--max-batch",
                1,
                "--max-queue",
                0,
                "--dtype",
                "float32",
            ),
            running("worker", "ar", endless, "--port", ports["ar"], "--dtype", "bfloat16"),
        ):
            assert baton("status", "--target", gateway.address, "--wait", 120).returncode == 0
            assert [replica.dtype for replica in client.models()[0].replicas] == ["bfloat16", "float32"]
            assert client.generate("a cat", steps=1, size="64x64").images
            events = client.stream("a cat", steps=1000, size="64x64")
            assert next(events) == Progress(1, 1000)
            with raises("RESOURCE_EXHAUSTED", "full"):
                client.generate("a cat")


def test_the_gateway_refuses_workers_that_do_not_fit(endless, stack, tmp_path):
    [shard] = checkpoint_copy(tmp_path, source=endless).glob("*.safetensors")
    save_file({name: tensor * 2 for name, tensor in load_file(shard).items()}, shard)
    assert stack.address
    at = {record["service"]: record["address"] for record in stack.records("listening")}
    with running("worker", "ar", tmp_path) as retrained:
        retrained.wait_for_record("model loaded")
        for problem, arguments in {
            "holds another model": [CHECKPOINT, f"--worker=ar={at['ar']}", f"--worker=dit={at['dit']}"],
            "its worker is of kind dit": [endless, f"--worker=ar={at['dit']}", f"--worker=dit={at['dit']}"],
            "different weights": [endless, f"--worker=ar={retrained.address}", f"--worker=dit={at['dit']}"],
            "--own-prefix": [endless, "--pipeline=hunyuan_image3_dit", f"--worker=dit={at['dit']}"],
        }.items():
            with (
                running("gateway", *arguments) as gateway,
                Client(gateway.address) as client,
                raises("FAILED_PRECONDITION", problem),
            ):
                client.generate("a cat")


def test_replicas_share_the_requests(endless):
    with running("serve", endless, "--replicas", "dit=2") as served, Client(served.address) as client:
        streams = [client.stream("a cat", steps=1000, size="64x64") for _ in range(2)]
        assert [next(events) for events in streams] == [Progress(1, 1000)] * 2
        assert [(r.stage, r.running) for r in client.models()[0].replicas] == [("ar", 0), ("dit", 1), ("dit", 1)]


@pytest.mark.parametrize("command", [["serve"], ["worker", "ar"]])
def test_a_port_in_use_is_one_line(endless, command):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        assert_one_line(
            baton(*command, endless, env={"BATON_PORT": str(port)}), f"127.0.0.1:{port}: the port is in use"
        )


def test_serve_starts_with_one_of_two_remote_replicas_and_relays_long_state(tmp_path):
    """The prompt's state is many chunks here, and the served picture must still be the in-process one."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
    experts = {"num_experts": 2, "moe_topk": 1, "num_shared_expert": 1, "moe_intermediate_size": 16}
    rest = {"vocab_size": 640, "attention_head_dim": 64, "max_position_embeddings": 2000, "patch_embed_hidden_dim": 32}
    write_random_checkpoint(tmp_path, 256, **sizes, **experts, **rest)
    prompt, options, alone = "a cat " * 250, {"steps": 1, "size": "64x64", "seed": 0}, InProcess(tmp_path)
    with running("worker", "ar", tmp_path, "--dtype", "float32") as remote:
        stages = {"ar": {"addresses": [f"127.0.0.1:{free_port()}", remote.address]}, "dit": {"dtype": "float32"}}
        (tmp_path / "stack.yaml").write_text(
            json.dumps({"version": 1, "models": {"m": {"model": ".", "stages": stages}}})
        )
        with running("serve", "--config", tmp_path / "stack.yaml") as served, Client(served.address) as client:
            [image] = client.generate(prompt, **options).images
    assert psnr(image.to_pil(), alone.draw(alone.dit_job(alone.work(prompt, **options)))) >= 60


def test_a_truncated_checkpoint_is_one_line(endless, tmp_path):
    [shard] = checkpoint_copy(tmp_path, source=endless).glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-100])
    assert_one_line(baton("generate", "a cat", "--model", tmp_path), f"{shard.name} is truncated")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["generate", "a cat", "--model", "./nowhere"], "'./nowhere': no such folder"),
        (["generate", "a cat", "--model", "~nobody-here/x"], "no such folder [NOT_FOUND]"),
        (["generate", "a cat", "--guidance", "nan"], "guidance: must be from 0 to 100, got nan"),
        (["generate", "a cat", "--pipeline", "nope"], "no pipeline 'nope'"),
        (["generate", "a cat", "--mode", "dream"], "--mode"),
        (["generate", "a cat", "-o", "nowhere/cat.png"], "--output"),
        (["generate", "a cat", "-o", "cat.doc"], "--output"),
        (["generate", "a cat", "--target", "127.0.0.1:1", "--dtype", "float32"], "cannot go with --target"),
        (["serve", "--replicas", "vae=2"], "no pipeline here has a stage 'vae'"),
        (["serve", "--replicas", "dit=0"], "replicas"),
        (["serve", "--config", "nowhere.yaml"], "nowhere.yaml"),
        (["gateway"], "--worker ar=HOST:PORT"),
        (["gateway", "--worker", "ar=unix:/tmp/x:1"], "must be HOST:PORT"),
        (["gateway", "--mesh", "--worker=ar=dns:///localhost:1", "--worker=dit=localhost:1"], "one plain HOST:PORT"),
        (["serve", "--tls-cert", "cert.pem"], "tls_key: is missing"),
        (["generate", "a cat", "--api-key", "k"], "--api-key: would do nothing without --target"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, arguments, text):
    assert_one_line(baton(*arguments, cwd=tmp_path), text)


def test_no_gateway_is_one_line():
    assert_one_line(baton("status", "--target", f"127.0.0.1:{free_port()}"), "is unavailable")
