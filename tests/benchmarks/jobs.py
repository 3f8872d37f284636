"""What a job adds to a request, and what 100,000 stored jobs cost. The database is the default one, SQLite."""

import tempfile
import time
import uuid
from pathlib import Path

import psutil

from baton import Client
from baton.database.engines import create_engine, parse_url
from baton.database.schema import jobs
from tests.benchmarks.common import Row, median_seconds, serve_miniature

QUICK = {"mode": "direct", "steps": 4, "seed": 0}
FEW, MANY = 100, 100_000


def fill(path, count):
    """Copies the row of a job that has really run."""
    with create_engine(parse_url(str(path))).begin() as connection:
        row = {
            name: value
            for name, value in connection.execute(jobs.select()).first()._mapping.items()
            if name != "number"
        }
        connection.execute(jobs.insert(), [row | {"id": f"job_{uuid.uuid4().hex}"} for _ in range(count)])


def measure():
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "few.sqlite"), Path(folder, "many.sqlite")
        with serve_miniature("--jobs", paths[0]) as few, serve_miniature("--jobs", paths[1]) as many:
            clients = Client(few.address), Client(many.address)
            for client, path, count in zip(clients, paths, (FEW, MANY), strict=True):
                client.wait(client.submit("a fox", **QUICK))
                fill(path, count)
            client = clients[0]
            as_job, plain = median_seconds(
                lambda: client.wait(client.submit("a fox", **QUICK)),
                lambda: client.generate("a fox", **QUICK),
                rounds=40,
            )
            detail = f"{as_job * 1e3:.0f} ms against {plain * 1e3:.0f} ms"
            yield Row("Milliseconds that a job adds to a request", 1e3 * (as_job - plain), detail, at_most=50)
            times = [[], []]
            for _ in range(40):
                for client, own in zip(clients, times, strict=True):
                    started = time.perf_counter()
                    job = client.job(client.submit("a fox", **QUICK))
                    own.append(time.perf_counter() - started)
                    client.wait(job)
            with_few, with_many = (sorted(own)[len(own) // 2] for own in times)
            detail = f"{with_many * 1e3:.1f} ms against {with_few * 1e3:.1f} ms"
            yield Row(f"Submit and get, {MANY:,} stored jobs / {FEW}", with_many / with_few, detail, at_most=1.1)
            small, large = (psutil.Process(own.child("gateway").pid).memory_info().rss / 2**20 for own in (few, many))
            yield Row(
                "The same, the gateway's memory", large / small, f"{large:.0f} MiB against {small:.0f}", at_most=1.1
            )
