"""A real PostgreSQL and a real S3 server, on loopback and in temporary folders."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec
import psutil
import psycopg

from tests.support.processes import alive, free_port, started, wait_for
from tests.support.tools import require, tool


class Postgres:
    def __init__(self, folder):
        programs = require(sorted(Path("/usr/lib/postgresql").glob("*/bin")), "Debian's postgresql")[-1]
        self._how = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:  # which it refuses to run as
            shutil.chown(folder, "nobody")
            self._how["user"] = "nobody"
        subprocess.run([programs / "initdb", "-D", "data", "-U", "baton", "-A", "trust", "-N"], check=True, **self._how)
        self._port = free_port()
        self._command = [programs / "postgres", "-D", "data", "-p", str(self._port), "-h", "127.0.0.1", "-k", ""]
        self.start()

    def url(self, name="postgres"):
        return f"postgresql://baton@127.0.0.1:{self._port}/{name}"

    def new_database(self):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {(name := 'd' + uuid.uuid4().hex)}")
        return self.url(name)

    def start(self):
        self._process = subprocess.Popen(self._command, **self._how)
        wait_for(self._answers)

    def kill(self):
        """As a power cut would, with all its processes."""
        self._process.send_signal(signal.SIGSTOP)
        children = psutil.Process(self._process.pid).children()
        for process in (*children, self._process):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        wait_for(lambda: not any(map(alive, children)))

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait(60)

    def _answers(self):
        assert self._process.poll() is None
        with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True


@contextmanager
def postgres():
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(folder)
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def s3():
    """Yields the variables that lead a process to it, and its files. It has the bucket `baton`."""
    ports = {
        f"-{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    flags = ["-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.port.iceberg=0", "-master.telemetry=false"]
    flags += ["-master.volumeSizeLimitMB=64", "-volume.max=32", *(f"{flag}={port}" for flag, port in ports.items())]
    endpoint = f"http://127.0.0.1:{ports['-s3.port']}"
    env = {"AWS_ACCESS_KEY_ID": "baton", "AWS_SECRET_ACCESS_KEY": "test-secret", "AWS_EC2_METADATA_DISABLED": "true"}
    env |= {"AWS_ENDPOINT_URL": endpoint, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    client = {"endpoint_url": endpoint, "config_kwargs": {"proxies": {}}, "use_listings_cache": False}
    files = fsspec.filesystem("s3", key="baton", secret="test-secret", **client)

    def has_bucket():
        with suppress(Exception):  # each library under it has its own
            files.mkdirs("baton", exist_ok=True)
            files.pipe_file("baton/ready", b"yes")
            return True

    with started(tool("weed"), "server", *flags, env=env):
        wait_for(has_bucket)
        yield env, files
