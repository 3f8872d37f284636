"""A batch with 8 adapters, from a folder of 1,000 against a folder of 8, and the worker's memory through all 1,000."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from transformers import AutoModelForCausalLM

from baton import Client
from tests.benchmarks.common import Row, concurrently, serve_smol, words
from tests.support.adapters import with_adapter
from tests.support.causal_lms import SMOL
from tests.support.processes import wait_for

IN_USE, MANY, ROOM, ROUNDS = 8, 1000, 16, 7


def fill(root):
    """A worker holds each name's weights apart, so links to 8 adapters cost it what 1,000 would."""
    network = AutoModelForCausalLM.from_pretrained(SMOL)
    for seed in range(IN_USE):
        network = with_adapter(network, root / str(seed), seed, 0.001, r=8, target_modules="all-linear").unload()
    for count in (IN_USE, MANY):
        (root / f"of-{count}").mkdir()
        for number in range(count):
            (root / f"of-{count}/style-{number}").symlink_to(root / str(number % IN_USE))
    return (root / "0/adapter_model.safetensors").stat().st_size


def point(root, count):
    (root / "next").symlink_to(f"of-{count}")
    os.replace(root / "next", root / "folder")


def seconds(address, prefix):
    requests = [
        {"prompt": f"Write a long story with these words: {words(20, i)}", "adapters": f"{prefix}-{i % IN_USE}"}
        for i in range(16)
    ]
    started = time.perf_counter()
    results = concurrently(address, [request | {"max_tokens": 48, "temperature": 0} for request in requests], 16)
    assert sum(result.finish_reason == "length" for result in results) > len(results) / 2
    return time.perf_counter() - started


def measure():
    with tempfile.TemporaryDirectory() as name:
        size = fill(root := Path(name))
        point(root, IN_USE)
        flags = [f"--adapter=given-{number}={root / str(number)}" for number in range(IN_USE)]
        flags += [f"--adapter-dir={root}/folder", f"--adapter-memory={ROOM * size}"]
        with serve_smol("--no-cache", *flags) as served, Client(served.address) as client:

            def show(count):
                point(root, count)
                wait_for(lambda: len(client.models()[0].adapters) == IN_USE + count)

            times = {"given": [], IN_USE: [], MANY: []}
            for _ in range(ROUNDS + 1):  # in turns, so that a slow spell of the machine hits them alike
                show(IN_USE)
                times["given"].append(seconds(served.address, "given"))
                times[IN_USE].append(seconds(served.address, "style"))
                show(MANY)
                times[MANY].append(seconds(served.address, "style"))
            given, few, many = (statistics.median(own[1:]) for own in times.values())
            detail = f"{many:.2f} s against {few:.2f} s, for 16 SmolLM2 streams"
            yield Row("Time with 8 adapters in use, 1,000 in the folder / 8", many / few, detail, at_most=1.05)
            detail = f"{many:.2f} s against {given:.2f} s"
            yield Row("The same / 8 given with `--adapter`", many / given, detail)

            worker, resident = served.child("worker"), []
            for start in range(0, MANY, 100):
                requests = [{"prompt": "a", "max_tokens": 1, "adapters": f"style-{start + i}"} for i in range(100)]
                concurrently(served.address, requests, 4)
                resident.append(psutil.Process(worker.pid).memory_info().rss / 2**20)
            detail = (
                f"{max(resident):.0f} MiB at most, against {resident[0]:.0f} MiB; room for {ROOM} of {size >> 20} MiB"
            )
            yield Row("Memory through 1,000 adapters / after 100", max(resident) / resident[0], detail, at_most=1.05)
