"""Real `baton` processes. Under pytest they are forks of one that has done its imports, unless `fresh` is set."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from baton.rpc.channels import CHANNEL_OPTIONS
from tests.support.forkserver import ForkServer

BATON = os.environ.get("TEST_BATON_SCRIPT") or str(Path(sys.executable).parent / "baton")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_ROOT = str(Path(__file__).parents[2])
_fork_server = None


def use_fork_server():
    global _fork_server
    if sys.platform == "linux":
        _fork_server = ForkServer(_environment(None))


def _environment(changes):
    """With the checkout on the path, for the programs under `tests.support`."""
    env = os.environ | (changes or {})
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, [env.get("PYTHONPATH"), _ROOT]))}


def _start(command, env, cwd, stdout, stderr, fresh):
    command, env = list(map(str, command)), _environment(env)
    if _fork_server and _fork_server.can_start(env) and not fresh:
        if command[0] == BATON:
            return _fork_server.start("baton", command, env, cwd, stdout, stderr)
        if command[:2] == [sys.executable, "-m"]:
            return _fork_server.start(command[2], command[2:], env, cwd, stdout, stderr)
    return subprocess.Popen(command, env=env, cwd=cwd, stdout=stdout, stderr=stderr)


def baton(*arguments, env=None, cwd=None, address_space=None, fresh=False):
    """Runs a command to its end. `address_space` limits its memory, in bytes."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = _start([BATON, *arguments], env, cwd or os.getcwd(), stdout, stderr, fresh)
        try:
            if address_space:
                resource.prlimit(process.pid, resource.RLIMIT_AS, (address_space, address_space))
            process.wait(300)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout.read(), stderr.read())


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def fetch(url):
    with _DIRECT.open(url, timeout=30) as response:
        return response.read().decode()


def metric(port, name, **labels):
    """The sum of the samples with these labels."""
    families = text_string_to_metric_families(fetch(f"http://127.0.0.1:{port}/metrics"))
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def serving(address, name=""):
    with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name), timeout=10)
    return answer.status == answer.SERVING


def wait_for_replicas(client, count):
    """Until just so many are ready."""
    try:
        wait_for(lambda: sum(replica.ready for model in client.models() for replica in model.replicas) == count)
    except AssertionError as error:
        error.add_note(str([replica.problem for model in client.models() for replica in model.replicas]))
        raise


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class Running:
    def __init__(self, process, log):
        self.process = process
        self.log = log

    def records(self, event=None):
        lines = self.log.read_text().split("\n")[:-1]  # the last may be half written
        assert all(line.startswith("{") for line in lines), "\n".join(lines)
        return [record for record in map(json.loads, lines) if event in (None, record["event"])]

    def wait_for_record(self, event, seconds=120):
        def found():
            assert self.process.poll() is None, self.log.read_text()
            return self.records(event)

        return wait_for(found, seconds)[0]

    @property
    def address(self):
        return self.wait_for_record("ready" if self.process.args[1] == "serve" else "listening")["address"]

    @property
    def url(self):
        return self.address and self.wait_for_record("serving http")["url"]

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def child(self, command):
        return next(child for child in self.children() if f"baton {command}" in " ".join(child.cmdline()))

    def worker_at(self, address):
        port = int(address.rpartition(":")[2])
        listeners = ((child, c) for child in filter(alive, self.children()) for c in child.net_connections())
        return next(child for child, c in listeners if c.status == psutil.CONN_LISTEN and c.laddr.port == port)


@contextmanager
def started(*command, env=None, fresh=False):
    """Any long-lived program."""
    with tempfile.TemporaryDirectory() as folder, open(log := Path(folder) / "log", "a") as stderr:
        process = _start(command, env, folder, sys.__stdout__, stderr, fresh)
        try:
            yield Running(process, log)
        finally:
            process.send_signal(signal.SIGINT if command[0] == BATON else signal.SIGKILL)
            process.wait(60)


def running(*arguments, env=None, fresh=False):
    """A long-lived `baton` command. It takes a free port unless the arguments name one."""
    port = [] if "--port" in arguments or arguments[0] == "generate" else ["--port", "0"]
    return started(BATON, *arguments, *port, env=env, fresh=fresh)
