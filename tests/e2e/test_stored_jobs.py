"""A database and outputs of format version 1. The stack was killed with a job done, one begun and one queued."""

import json
import shutil
import sqlite3
import time
from contextlib import closing

import pytest

from baton import Client
from tests.support.cases import ROOT, psnr
from tests.support.processes import baton, running

SAMPLE = ROOT / "tests/data/jobs-v1"
JOBS = {
    "done": ("a fox in the snow", {"steps": 4, "seed": 1}),
    "begun": ("an owl at night", {"steps": 100, "seed": 2, "size": "64x64"}),
    "queued": ("a cat in the desert", {"steps": 4, "seed": 3}),
}


@pytest.fixture
def path(tmp_path):
    shutil.copytree(SAMPLE / "outputs", tmp_path / "outputs")
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database, database:
        database.executescript((SAMPLE / "jobs.sql").read_text())
        for table in ("baton_jobs", "baton_leftovers"):
            database.execute(f"UPDATE {table} SET expires_at = ? WHERE expires_at", [time.time() + 3600])
    return tmp_path / "jobs.sqlite"


def test_the_jobs_and_the_usage_of_version_1_still_open(path):
    assert json.loads(baton("usage", "--jobs", path, "--json").stdout)["default"]["images"] == 1
    with (
        running("serve", "--jobs", path, "--dtype=float32", "--api-key=key") as served,
        Client(served.address, api_key="key") as client,
    ):
        stored = {job.id for job in client.jobs()}
        for key, (prompt, options) in JOBS.items():
            job = client.submit(prompt, mode="direct", idempotency_key=key, **options)
            stored.remove(job.id)
            result, twin = client.wait(job, timeout=120), client.generate(prompt, mode="direct", **options)
            assert psnr(result.images[0].to_pil(), twin.images[0].to_pil()) > 50
            assert result.retries == (key == "begun")
            assert result.steps.redone == (key == "begun")  # the step after its journal's last


def test_a_damaged_journal_costs_only_its_steps(path):
    for file in path.parent.glob("outputs/jobs/*/journal/*"):
        file.write_bytes(b"damaged")
    with (
        running("serve", "--jobs", path, "--api-key=key") as served,
        Client(served.address, api_key="key") as client,
    ):
        [begun] = (job for job in client.jobs() if job.prompt == JOBS["begun"][0])
        assert client.wait(begun, timeout=120).images


def test_a_later_releases_database_is_refused(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE baton_facts SET value = '1000' WHERE name = 'version'")
    for command in (["usage"], ["serve", "--port=0"]):
        ended = baton(*command, "--jobs", path)
        assert ended.returncode == 1 and "the database has version 1000" in ended.stderr
