"""Two gateways that share PostgreSQL and S3."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from baton import BatonError, Client
from tests.support.cases import psnr, raises
from tests.support.processes import baton, running, wait_for
from tests.support.stores import postgres, s3

pytestmark = pytest.mark.slow
QUICK = {"mode": "direct", "steps": 4}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    keys = {"ann": {"key": "ann"}, "fast": {"key": "fast", "requests_per_minute": 3}}
    keys["poor"] = {"key": "poor", "daily_budget": {"images": 3}}
    (path := tmp_path_factory.mktemp("shared") / "keys.yaml").write_text(json.dumps({"version": 1, "keys": keys}))
    with postgres() as database, s3() as (env, files), running("worker", "ar") as ar, running("worker", "dit") as dit:
        url = database.new_database()
        flags = [f"--worker=ar={ar.address}", f"--worker=dit={dit.address}", "--api-keys", path, "--jobs", url]
        flags += ["--outputs=s3://baton/results"]
        yield SimpleNamespace(
            database=database, url=url, files=files, gateway=lambda: running("gateway", *flags, env=env)
        )


@pytest.fixture
def gateways(shared):
    with shared.gateway() as one, shared.gateway() as other, ExitStack() as clients:
        for own in (one, other):
            own.wait_for_record("listening")
            own.client = lambda key="ann", own=own: clients.enter_context(Client(own.address, api_key=key))
            wait_for(lambda own=own: own.client().models()[0].ready)
        yield one, other


def test_a_job_outlives_its_gateway_and_the_database(shared):
    options = {"mode": "direct", "steps": 1000, "seed": 1, "n": 2}
    with shared.gateway() as first, Client(first.address, api_key="ann") as client:
        wait_for(lambda: client.models()[0].ready)
        twin, job = client.generate("a fox", **options), client.submit("a fox", **options)
        wait_for(lambda: client.job(job).progress.step > 20 and shared.files.glob("baton/results/jobs/*/journal/*"))
        first.process.kill()
    with shared.gateway() as second, Client(second.address, api_key="ann") as client:
        wait_for(lambda: client.models()[0].ready)
        shared.database.kill()
        with pytest.raises(BatonError, match="database is unavailable") as refusal:
            client.submit("a cat", **QUICK)
        assert refusal.value.code.name == "UNAVAILABLE" and refusal.value.retry_after
        assert client.generate("a cat", **QUICK).images
        shared.database.start()
        result = client.wait(job, timeout=200)
    assert psnr(result.images[0].to_pil(), twin.images[0].to_pil()) > 45
    assert result.retries == 1 and result.steps.redone < 500
    assert len(shared.files.glob(f"baton/results/jobs/{job.id}*/*.png")) == 2
    sums = json.loads(baton("usage", "--jobs", shared.url, "--json").stdout)["ann"]
    assert sums["images"] >= 3  # the killed gateway may not have written the twin's record


def test_jobs_and_limits_hold_across_gateways(gateways):
    one, other = gateways
    job = one.client().submit("a fox", idempotency_key="one", **QUICK)
    assert other.client().submit("a fox", idempotency_key="one", **QUICK).id == job.id
    assert other.client().wait(job).images == one.client().wait(job).images
    for own in (one, other, one):
        own.client("fast").generate("a fox", **QUICK)
    with raises("RESOURCE_EXHAUSTED", "3 requests a minute"):
        other.client("fast").generate("a fox", **QUICK)
    one.client("poor").generate("a fox", n=2, **QUICK)
    with raises("RESOURCE_EXHAUSTED", "daily budget of 3 images"):
        other.client("poor").submit("a fox", n=2, **QUICK)
    assert other.client("poor").generate("a fox", **QUICK).images
