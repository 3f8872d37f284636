"""The compose stack with no Docker engine: its commands and environment run as processes, a loopback address each."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import urllib.parse
import zipfile
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import pytest
import yaml
from PIL import Image

from baton import Client
from baton.config.folders import data_folder
from tests.deploy.dockerfile import compiler_folders, instructions
from tests.support.cases import ROOT
from tests.support.processes import BATON, baton, fetch, free_port, running, started, wait_for, wait_for_replicas
from tests.support.stock import saved_stock
from tests.support.stores import postgres
from tests.support.tools import Names, require, tool
from tests.support.web import openai_client

DEPLOY = ROOT / "deploy"
KEY = "compose-key"
_NET = f"127.{os.getpid() % 200 + 20}.0"  # so that the fixed ports meet nobody else's
HOSTS = {"gateway": [f"{_NET}.1"], "ar": [f"{_NET}.2"], "dit": [f"{_NET}.3", f"{_NET}.4"]}


def config(*files, env_file=None, **env):
    flags = [f"--file={DEPLOY / file}" for file in files] + ([f"--env-file={DEPLOY / env_file}"] if env_file else [])
    command = [tool("docker-compose"), *flags, "config", "--format=json"]
    return json.loads(subprocess.check_output(command, env=os.environ | env))["services"]


@contextmanager
def compose_up(folder, hosts, replicas, **env):
    (names := Names(folder)).set(**hosts)
    image_env = dict(pair.split("=") for pair in shlex.split(instructions("ENV")[-1]))
    assert json.loads(*instructions("ENTRYPOINT")) == ["baton"]
    services = config("compose.yaml", BATON_API_KEY=KEY, BATON_CLUSTER_TOKEN="compose-token", **env)
    with ExitStack() as stack:
        for name, service in services.items():
            for host in hosts[name]:
                env = image_env | service["environment"] | {"BATON_HOST": host, "XDG_DATA_HOME": str(folder)}
                env |= names.env if name == "gateway" else {}  # it tells the workers each other's addresses
                stack.enter_context(started(BATON, *service["command"], env=env))
            if name == "gateway":
                address, http = (f"{host}:{port['target']}" for port in service["ports"])
        assert baton("status", "--target", address, "--api-key", KEY, "--wait", 180).returncode == 0
        client = stack.enter_context(Client(address, api_key=KEY))
        wait_for_replicas(client, replicas)
        yield SimpleNamespace(address=address, client=client, url=f"http://{http}/")


@pytest.fixture(scope="module")
def composed(tmp_path_factory):
    with compose_up(tmp_path_factory.mktemp("compose"), HOSTS, 3) as up:
        yield up


def assert_healthy(hosts):
    _, *check = json.loads(instructions("HEALTHCHECK")[0].partition("CMD")[2])
    for host, *_ in hosts.values():
        assert baton(*(word.replace("127.0.0.1", host) for word in check)).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("stages", [["encoder", "dit"], ["dit"]])
def test_the_same_file_serves_a_model_with_other_stages(pipelines, tmp_path, stages):
    hosts = {name: [f"{_NET}.{10 + number}"] for number, name in enumerate(HOSTS)}
    has_encoder, folder = len(stages) == 2, tmp_path / "model"
    if has_encoder:
        folder = pipelines("qwen_image")[1]
    else:
        saved_stock(folder)
    with compose_up(tmp_path, hosts, len(stages), BATON_MODEL=str(folder)) as up:
        result = up.client.generate("a fox", size="32x32", steps=2) if has_encoder else up.client.generate(steps=2)
        assert [stage.stage for stage in result.timings.stages] == stages
        assert_healthy(hosts)


def test_the_stack_draws_and_every_container_is_healthy(composed):
    results = [composed.client.generate("a fox in the snow", size="64x64", steps=10) for _ in range(2)]
    assert [result.images[0].to_pil().size for result in results] == [(64, 64)] * 2
    assert {result.timings.stages[-1].replica for result in results} == {0, 1}
    with openai_client(composed, KEY) as api:
        assert api.images.generate(prompt="a fox", size="64x64", extra_body={"num_inference_steps": 2}).size == "64x64"
    assert_healthy(HOSTS)


def test_prometheus_answers_every_panel_of_the_dashboard(composed, tmp_path):
    settings, port = yaml.safe_load((DEPLOY / "monitoring/prometheus.yaml").read_text()), free_port()
    [job] = settings["scrape_configs"]
    [lookup] = job.pop("dns_sd_configs")  # it asks a DNS server itself, and there is none
    job["static_configs"] = [{"targets": [f"{ip}:{lookup['port']}" for name in lookup["names"] for ip in HOSTS[name]]}]
    (tmp_path / "config").write_text(json.dumps(settings | {"global": {"scrape_interval": "1s"}}))
    panels = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]

    def values(query):
        query = urllib.parse.quote(query.replace("$__rate_interval", "5m"))
        with suppress(OSError):  # while it starts
            answer = json.loads(fetch(f"http://127.0.0.1:{port}/api/v1/query?query={query}"))
            return [float(series["value"][1]) for series in answer["data"]["result"]]
        return []

    def answered(query):
        """The requests go on, since a rate needs two scrapes."""
        if (found := values(query)) and all(value >= 0 for value in found) and (any(found) or at_rest.search(query)):
            return found
        composed.client.generate("a fox in the snow " * 6, mode="recaption", steps=12, cache_backend="sea_cache")

    at_rest = re.compile("queue_depth|retries")
    with started(tool("prometheus"), f"--config.file={tmp_path}/config", f"--web.listen-address=127.0.0.1:{port}"):
        wait_for(lambda: values("sum(up)") == [4])
        for panel in panels:
            for target in panel["targets"]:
                wait_for(lambda target=target: answered(target["expr"]), seconds=30)
        sent, received = (f'sum(baton_handoff_bytes_total{{role="{role}"}})' for role in ("ar", "dit"))
        wait_for(lambda: values(f"{sent} == {received}"), seconds=30)


def test_the_node_client(composed, tmp_path):
    folder = DEPLOY / "node-client"
    require((folder / "node_modules").exists(), "@grpc/grpc-js (npm install, in deploy/node-client)")
    command = [tool("node"), folder / "generate.js", "a cat", tmp_path / "cat.png", composed.address]
    run = subprocess.run(command, env=os.environ | {"BATON_API_KEY": KEY, "no_proxy": _NET + ".1"}, capture_output=True)
    assert (run.returncode, b"cat" in run.stdout, Image.open(tmp_path / "cat.png").format) == (0, True, "PNG")
    refused = subprocess.run(command, env=os.environ | {"no_proxy": _NET + ".1"}, capture_output=True)
    assert (refused.returncode, b"UNAUTHENTICATED" in refused.stderr) == (1, True)
    assert (folder / "generate.js").read_text() in (ROOT / "docs/api.md").read_text()


def test_the_docs_grpcurl_line(composed):
    [line] = re.findall(r"^grpcurl (.*)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    arguments = ["-H", f"authorization: Bearer {KEY}", *shlex.split(line.replace("127.0.0.1:50051", composed.address))]
    output = subprocess.check_output([tool("grpcurl"), *arguments], text=True)
    assert '"image/png"' in output
    assert '"done"' in output


def test_the_gpu_override_gives_each_worker_a_gpu_and_cuda():
    services = config("compose.yaml", "compose.gpu.yaml")
    for worker in (services["ar"], services["dit"]):
        assert f"torch-{worker['build']['args']['DEVICE']}" in [line.split()[-1] for line in instructions("FROM")]
        assert worker["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
        assert "ports" not in worker
        assert int(worker["shm_size"]) >= 2**30
    assert "deploy" not in services["gateway"]


def test_every_service_gets_the_hubs_token_and_the_revision():
    for service in config("compose.yaml", HF_TOKEN="hf_abc", BATON_REVISION="v2").values():
        assert (service["environment"]["HF_TOKEN"], service["environment"]["BATON_REVISION"]) == ("hf_abc", "v2")
        assert ("volume", "/home/baton/.cache") in [(own["type"], own["target"]) for own in service["volumes"]]


def test_the_default_database_is_in_a_volume_that_the_images_user_owns(monkeypatch):
    monkeypatch.setenv("HOME", "/home/baton")
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    assert str(data_folder()) in [own["target"] for own in config("compose.yaml")["gateway"]["volumes"]]
    assert any(f" {data_folder()}" in line.partition("install -d -o baton")[2] for line in instructions("RUN"))


@pytest.mark.slow
def test_the_profile_with_postgresql_and_s3_runs_a_job(tmp_path):
    services = config("compose.yaml", env_file="stores.env", STORES_PASSWORD="secret1")
    env, database, s3, host = services["gateway"]["environment"], services["postgres"], services["s3"], f"{_NET}.30"
    assert env["BATON_JOBS"] == "postgresql://{POSTGRES_USER}:{POSTGRES_PASSWORD}@postgres/{POSTGRES_USER}".format(
        **database["environment"]
    )
    flags = [re.sub(r"127.0.0.1|0.0.0.0", host, flag).replace("/data", ".") for flag in s3["command"]]
    env = {name: value.replace("//s3:", f"//{host}:") for name, value in env.items() if name != "BATON_WORKERS"}
    env |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": host, "no_proxy": host}
    with (
        postgres() as server,
        started(tool("weed"), *flags, env=s3["environment"]),
        running("serve", env=env | {"BATON_JOBS": server.url(), "XDG_DATA_HOME": str(tmp_path)}) as served,
        Client(served.address) as client,
    ):
        assert client.wait(client.submit("a fox", mode="direct", steps=2), timeout=120).images[0].to_pil().size
    assert not list(tmp_path.iterdir())


def test_compilers_can_write_and_load_their_code():
    services = config("compose.yaml", "compose.gpu.yaml")
    for worker in (services["ar"], services["dit"]):
        assert worker["tmpfs"] == ["/tmp:exec"]
        for folder in compiler_folders():
            assert any(folder.is_relative_to(volume["target"]) for volume in worker["volumes"])


def test_the_files_that_the_dockerfile_copies_make_a_whole_wheel(tmp_path):
    let_in = {line[1:] for line in (DEPLOY / "Dockerfile.dockerignore").read_text().split() if line[0] == "!"}
    for *sources, target in (line.split() for line in instructions("COPY") if "--from" not in line):
        assert let_in >= set(sources)
        for source in sources:
            (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, tmp_path / target)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tmp_path, check=True)
    files = set(zipfile.ZipFile(*tmp_path.glob("dist/*.whl")).namelist())
    assert files >= {
        "baton/miniature/config.json",
        "baton_gateway/api/http/playground.html",
        "baton_gateway/api/http/static/main.js",
        "baton_gateway/api/http/static/styles.css",
        "baton_services/runtime/worker.py",
    }
    assert int(*instructions("USER")) > 0
