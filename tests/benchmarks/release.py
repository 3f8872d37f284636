"""The gateway's throughput and the command's start, against the release from before accounts and jobs."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import grpc
import psutil

from baton import Client
from baton.v1 import gateway_pb2 as pb
from tests.benchmarks.common import Row, median_seconds, serve_miniature
from tests.support.cases import ROOT
from tests.support.processes import baton, running, wait_for, wait_for_replicas
from tests.support.stand_in import TEXT, stand_in

RELEASE = "70c5bc8"
CALLS, AT_ONCE, ROUNDS = 1500, 32, 5
LIMITS = {"requests_per_minute": 10**7, "daily_budget": {"tokens": 10**12}, "models": ["miniature"]}


def environment(source, folder):
    """Both sides keep compiled modules, as an installed package does."""
    path = os.pathsep.join(str(source / name) for name in ("common", "gateway", "services"))
    return {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "compiled")}


def load(gateway):
    """Requests a second, and requests for each second of the gateway's own CPU time."""
    request, process = (
        pb.GenerateRequest(prompt="a fox", max_tokens=1).SerializeToString(),
        psutil.Process(gateway.process.pid),
    )
    with grpc.insecure_channel(gateway.address) as channel:
        call, calls = channel.unary_stream("/baton.v1.Gateway/Generate"), []
        started, used = time.perf_counter(), sum(process.cpu_times()[:2])
        for number in range(CALLS + AT_ONCE):
            if number >= AT_ONCE:
                assert pb.GenerateResponse.FromString(list(calls.pop(0))[-1]).HasField("done")
            if number < CALLS:
                calls.append(call(request, metadata=[("authorization", "Bearer key")]))
        return CALLS / (time.perf_counter() - started), CALLS / (sum(process.cpu_times()[:2]) - used)


def throughput(folder, environments):
    with ExitStack() as stack:
        worker, gateways = stack.enter_context(stand_in(sleep=0)), []
        for env, limits, more in zip(environments, (LIMITS, {}), (["--jobs", folder / "jobs.sqlite"], []), strict=True):
            keys = folder / f"keys-{len(gateways)}.yaml"
            keys.write_text(json.dumps({"version": 1, "keys": {"ann": {"key": "key"} | limits}}))
            flags = [*TEXT, f"--worker=ar={worker.address}", "--api-keys", keys, *more]
            gateways.append(stack.enter_context(running("gateway", *flags, env=env)))
            wait_for_replicas(stack.enter_context(Client(gateways[-1].address, api_key="key")), 1)
        rounds = [list(map(load, gateways)) for _ in range(ROUNDS + 1)][1:]
        sums = ["usage", "--jobs", folder / "jobs.sqlite", "--json"]
        wait_for(lambda: json.loads(baton(*sums).stdout)["ann"]["requests"] == CALLS * (ROUNDS + 1))
    for index, name in enumerate(("a second", "for each second of the gateway's CPU")):
        now, before = (statistics.median(pair[side][index] for pair in rounds) for side in (0, 1))
        yield Row(
            f"Small requests {name}, with accounts / {RELEASE}", now / before, f"{now:.0f} against {before:.0f}", 1.5
        )


def starts(folder, environments):
    with serve_miniature() as served:
        draw = ["generate", "a fox", "--target", served.address, "--mode=direct", "--steps=1", "-o", folder / "a.png"]
        for name, arguments in (("--help", ["--help"]), ("generate --target", draw)):

            def run(env, arguments=arguments):
                command = [sys.executable, "-m", "baton", *arguments]
                return lambda: subprocess.run(command, env=os.environ | env, check=True, capture_output=True)

            now, before = median_seconds(*map(run, environments), rounds=9)
            yield Row(
                f"`baton {name}`, time / {RELEASE}", now / before, f"{now:.2f} s against {before:.2f} s", at_most=0.5
            )


def measure():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "x"], cwd=folder, input=archive, check=True)
        environments = [environment(ROOT, folder), environment(folder, folder)]
        yield from throughput(folder, environments)
        yield from starts(folder, environments)
