"""Idle connections and large uploads at the HTTP port of a gateway with 1,024 descriptors."""

import json
import resource
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.benchmarks.common import serve_miniature
from tests.chaos import Finding
from tests.support.processes import serving, wait_for
from tests.support.web import open_socket, send

KEYS = {"any": {"key": "any"}, "small": {"key": "small", "max_request_bytes": "1MiB", "max_requests": 2}}
MIB, DESCRIPTORS, IDLE, UPLOADS = 1 << 20, 1024, 2000, 16
HEALTH_S, GROWTH_MIB = 1, 100


@contextmanager
def watching(served):
    """Yields lists that fill with the seconds of each health check, and with the gateway's growth in MiB."""
    gateway, address = served.child("gateway"), served.address
    before, seconds, growth, stop = gateway.memory_info().rss, [], [], threading.Event()
    checks = (lambda: send(served, "/health")[0] == 200, lambda: serving(address))

    def watch():
        while not stop.wait(0.05):
            for check in checks:
                started = time.monotonic()
                assert check()
                seconds.append(time.monotonic() - started)
            growth.append((gateway.memory_info().rss - before) / MIB)

    with ThreadPoolExecutor(1) as thread:
        watcher = thread.submit(watch)
        try:
            yield seconds, growth
        finally:
            stop.set()
        watcher.result()


def idle(served):
    with ExitStack() as stack:
        for number in range(IDLE):
            stack.enter_context(open_socket(served, b"POST /v1/completions HTTP/1.1\r\nhost: a" * (number % 2)))
        time.sleep(2)
        lines = len(served.records("HTTP connections are at their cap"))
    return f"{lines} line in the log"


def upload(served, key, pieces, declared):
    headers = {"authorization": f"Bearer {key}"}
    if declared:
        headers["content-length"] = str(sum(map(len, pieces)))
    return send(served, "/v1/images/edits", iter(pieces), headers)[0]


def uploads(count, key, pieces, declared):
    def run(served):
        with ThreadPoolExecutor(count) as threads:
            calls = [threads.submit(upload, served, key, pieces, declared) for _ in range(count)]
        statuses = Counter(call.result() for call in calls)
        return ", ".join(f"{times} got {status}" for status, times in sorted(statuses.items()))

    return run


def prompt(mebibytes):
    return [b'{"prompt": "', *[b"a" * MIB] * mebibytes, b'"}']


IMAGE = [b'"data:image/png;base64,', *[b"a" * MIB] * 80, b'"']
IMAGES = [b'{"prompt": "a", "image": [', *IMAGE, b",", *IMAGE, b",", *IMAGE, b"]}"]
CASES = [  # what is sent, and whether the target for memory applies
    (f"{IDLE:,} connections that send nothing or half a request", idle, True),
    (f"{UPLOADS} uploads of 50 MiB, with a key's limit of 1 MiB", uploads(UPLOADS, "small", prompt(50), True), True),
    ("The same with no `Content-Length`", uploads(UPLOADS, "small", prompt(50), False), True),
    (
        f"{UPLOADS} uploads of 260 MiB with no `Content-Length` and no key's limit",
        uploads(UPLOADS, "any", prompt(260), False),
        True,
    ),
    ("One whole body with a prompt of 200 MiB", uploads(1, "any", prompt(200), True), False),
    ("One whole body with three images, of 240 MiB", uploads(1, "any", IMAGES, True), False),
]


def measure():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4 * IDLE), most))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "keys.yaml").write_text(json.dumps({"version": 1, "keys": KEYS}))
        with serve_miniature("--http-port=0", f"--api-keys={path}") as served:
            wait_for(lambda: send(served, "/health")[0] == 200)
            served.child("gateway").rlimit(psutil.RLIMIT_NOFILE, (DESCRIPTORS, most))
            for name, run, bounds_memory in CASES:
                with watching(served) as (seconds, growth):
                    outcome = run(served)
                figure = f"{outcome}; health within {max(seconds):.2f} s; {max(growth):+.0f} MiB"
                target = f"{HEALTH_S} s; {GROWTH_MIB} MiB" if bounds_memory else f"{HEALTH_S} s"
                met = max(seconds) <= HEALTH_S and (max(growth) < GROWTH_MIB or not bounds_memory)
                yield Finding(name, figure, target, met)
