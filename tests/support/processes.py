"""Real `baton` processes, started as a user would start them."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

BATON = str(Path(sys.executable).parent / "baton")


def baton(*arguments, env=None, **keywords):
    command = [BATON, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | (env or {}), **keywords
    )


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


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
        return [record for record in map(json.loads, lines) if event in (None, record["event"])]

    def wait_for_record(self, event):
        def found():
            assert self.process.poll() is None, self.log.read_text()
            return self.records(event)

        return wait_for(found)[0]

    @property
    def address(self):
        return self.wait_for_record("ready" if self.process.args[1] == "serve" else "listening")["address"]

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def child(self, command):
        return next(child for child in self.children() if f"baton {command}" in " ".join(child.cmdline()))


@contextmanager
def running(*arguments):
    """A long-lived command. It takes a free port unless the arguments name one."""
    port = [] if "--port" in arguments or arguments[0] == "generate" else ["--port", "0"]
    with tempfile.TemporaryDirectory() as folder, open(log := Path(folder) / "log", "a") as stderr:
        process = subprocess.Popen([BATON, *map(str, arguments), *port], stderr=stderr, cwd=folder)
        try:
            yield Running(process, log)
        finally:
            process.terminate()
            process.wait(60)
