"""Usage records, and a key's limits in time."""

import csv
import io
import json
import sqlite3
from contextlib import closing

import openai
import pytest

from baton import Client, Progress
from tests.support.cases import raises
from tests.support.processes import baton, metric, running, wait_for, wait_for_replicas
from tests.support.stand_in import text_fleet
from tests.support.web import openai_client

QUICK = {"mode": "direct", "steps": 4}
KEYS = {"ann": {}, "@cmd": {}, "fast": {"requests_per_minute": 2}, "poor": {"daily_budget": {"images": 3}}}
KEYS |= {"writer": {"models": "text", "daily_budget": {"tokens": 5000}}, "hasty": {}}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accounts")
    keys = {name: {"key": name} | limits for name, limits in KEYS.items()}
    (folder / "keys.yaml").write_text(json.dumps({"version": 1, "keys": keys}))
    stack = {"version": 1, "http_port": 0, "metrics_port": 0, "api_keys": "keys.yaml", "jobs": "jobs.sqlite"}
    models = {"miniature": {}, "text": {"pipeline": "hunyuan_image3_ar"}}
    (folder / "stack.yaml").write_text(json.dumps(stack | {"models": models}))
    with running("serve", "--config", folder / "stack.yaml") as own:
        own.folder = folder
        yield own


def sums(served, *flags):
    return json.loads(baton("usage", "--config", served.folder / "stack.yaml", "--json", *flags).stdout)


def test_each_request_leaves_one_record_with_no_prompt(served):
    with Client(served.address, api_key="ann") as client:
        results = [client.generate("a private fox", n=2, **QUICK), client.generate("a private fox", model="text")]
        results.append(client.wait(client.submit("a private fox", mode="recaption", steps=6)))
        embedded = client.embed("a private fox", model="text")
        with raises("INVALID_ARGUMENT", "steps"):
            client.generate("a private fox", steps=0)
    own = wait_for(lambda: (found := sums(served, "--since=1h").get("ann", {})).get("failed") and found)
    assert (own["requests"], own["failed"], own["images"], own["passes"]) == (4, 1, 3, 14)
    assert own["pixels"] == sum(image.width * image.height for result in results for image in result.images)
    assert own["prompt_tokens"] == sum(result.usage.prompt_tokens for result in (*results, embedded))
    assert own["completion_tokens"] == sum(result.usage.completion_tokens for result in results)
    drawn = sum(stage.run_s for result in results for stage in result.timings.stages if stage.stage == "dit")
    assert own["dit_seconds"] == pytest.approx(drawn, abs=1e-3)
    assert sums(served, "--until=2020-01-01") == {} and "text" in sums(served, "--by=model")
    with closing(sqlite3.connect(served.folder / "jobs.sqlite")) as database:
        assert "private" not in str(database.execute("SELECT * FROM baton_usage").fetchall())
    port = next(record["port"] for record in served.records("serving metrics") if record["service"] == "gateway")
    assert metric(port, "baton_requests_total", key="ann", model="text", code="OK") == 2
    assert metric(port, "baton_usage_images_total", key="ann", model="miniature") == 3


def test_a_name_stays_text_in_csv(served):
    with Client(served.address, api_key="@cmd") as client:
        client.generate("a fox", **QUICK)
    wait_for(lambda: "@cmd" in sums(served))
    rows = csv.DictReader(io.StringIO(baton("usage", "--jobs", served.folder / "jobs.sqlite", "--csv").stdout))
    assert {row["key"]: row["images"] for row in rows}["'@cmd"] == "1"


@pytest.mark.parametrize(("flags", "named"), [(["--since=soon"], "--since"), (["--jobs=absent.sqlite"], "absent")])
def test_bad_flags_are_named(flags, named, tmp_path):
    assert named in baton("usage", *flags, cwd=tmp_path).stderr and not any(tmp_path.iterdir())


def test_a_refusal_says_when_to_try_again(served):
    with openai_client(served, "fast") as api:
        draw = {"prompt": "a fox", "extra_body": {"bot_task": "image", "num_inference_steps": 2}}
        for _ in range(2):
            api.images.generate(**draw)
        with pytest.raises(openai.RateLimitError, match="2 requests a minute; try again in") as refusal:
            api.images.generate(**draw)
    assert 10 < int(refusal.value.response.headers["retry-after"]) <= 60


def test_a_budget_counts_only_what_was_made(served):
    with Client(served.address, api_key="poor") as client:
        events = client.stream("a fox", mode="direct", steps=1000, n=3)
        next(events)
        with raises("RESOURCE_EXHAUSTED", "daily budget of 3 images"):
            client.generate("a fox", **QUICK)
        events.close()
        wait_for(lambda: "poor" in sums(served))
        client.generate("a fox", n=3, **QUICK)
        with raises("RESOURCE_EXHAUSTED", "T00:00:00Z"):
            client.submit("a fox", **QUICK)
        with raises("INVALID_ARGUMENT", "whole day"):
            client.generate("a fox", n=4, **QUICK)


def test_a_key_sees_and_uses_only_its_models(served):
    with Client(served.address, api_key="writer") as client, openai_client(served, "writer") as api:
        assert [model.alias for model in client.models()] == [model.id for model in api.models.list()] == ["text"]
        assert client.generate("a fox", max_tokens=4).text
        for call in (client.generate, client.submit, client.embed):
            with raises("PERMISSION_DENIED", "its models are text"):
                call("a fox", model="miniature")
        with pytest.raises(openai.PermissionDeniedError):
            api.models.retrieve("miniature")


def test_jobs_stop_writing_when_the_budget_is_spent(tmp_path):
    keys = {"version": 1, "keys": {"terse": {"key": "terse", "daily_budget": {"tokens": 100}}}}
    (tmp_path / "keys.yaml").write_text(json.dumps(keys))
    flags = ["--api-keys", tmp_path / "keys.yaml", "--jobs", tmp_path / "jobs.sqlite", "--job-concurrency=1"]
    with text_fleet(1, *flags, sleep=0.02) as (gateway, _), Client(gateway.address, api_key="terse") as client:
        wait_for_replicas(client, 1)
        first, second = (client.submit("a fox", max_tokens=100) for _ in range(2))
        assert client.wait(first).usage.completion_tokens == 100
        with raises("RESOURCE_EXHAUSTED", "daily budget of 100 tokens"):
            client.wait(second)


def test_what_is_cancelled_leaves_a_record_too(served):
    with Client(served.address, api_key="hasty") as client:
        events = client.stream("a fox", mode="direct", steps=1000, n=4)
        next(event for event in events if isinstance(event, Progress))
        events.close()
        job = client.submit("a fox", mode="direct", steps=1000, n=4)
        wait_for(lambda: any(served.folder.glob(f"outputs/jobs/{job.id}*/journal/*")))
        client.cancel(job)
    own = wait_for(lambda: (found := sums(served).get("hasty", {})).get("failed") == 2 and found)
    assert own["requests"] == 0 and own["prompt_tokens"] > 0
    wait_for(lambda: not any(served.folder.glob(f"outputs/jobs/{job.id}*/journal")), 30)
