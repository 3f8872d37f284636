"""Jobs on the default database, as a user reaches them: from Python, over HTTP and from the command line."""

import asyncio
import http.server
import io
import json
import queue
import threading
import time
import urllib.error
import urllib.request
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from PIL import Image

from baton import AsyncClient, Client, Progress
from tests.support.cases import psnr, raises
from tests.support.processes import baton, free_port, running, wait_for
from tests.support.stand_in import TEXT, stand_in, text_fleet
from tests.support.web import openai_client, send

QUICK = {"mode": "direct", "steps": 4}
SLOW = {"mode": "direct", "steps": 1000, "n": 4}
SECRET = "whsec_" + "c2VjcmV0" * 4
ANN = {"authorization": "Bearer ann-key"}
fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


@pytest.fixture(scope="module")
def hooks():
    calls = queue.Queue()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            calls.put((self.path, dict(self.headers), self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", calls=calls)
        server.shutdown()


@pytest.fixture(scope="module")
def served(tmp_path_factory, hooks):
    folder = tmp_path_factory.mktemp("jobs")
    keys = {"ann": {"key": "ann-key"}, "bob": {"key": "bob-key", "max_jobs": 2}, "cy": {"key": "cy-key"}}
    (folder / "keys.yaml").write_text(json.dumps({"version": 1, "keys": keys}))
    flags = ["--api-keys", folder / "keys.yaml", "--webhook-urls", f"{hooks.url}/hooks", "--webhook-secret", SECRET]
    flags += ["--http-port=0", "--dtype=float32", "--link-seconds=4", "--max-batch=4"]
    with running("serve", *flags, env={"XDG_DATA_HOME": str(folder)}) as own:
        own.outputs = folder / "baton/outputs"
        yield own


@pytest.fixture
def ann(served):
    with Client(served.address, api_key="ann-key") as client:
        yield client


def test_a_job_gives_what_the_request_would(ann):
    options = {"mode": "recaption", "steps": 10, "n": 2}
    job = ann.submit("a fox", **options)
    events = list(ann.watch(job))
    result, twin = events[-1], ann.generate("a fox", seed=job.options["seed"], **options)
    assert (result.text, result.seed, result.request_id) == (twin.text, twin.seed, job.id)
    assert min(psnr(own.to_pil(), other.to_pil()) for own, other in zip(result.images, twin.images, strict=True)) > 60
    assert Progress(10, 10) in events
    ended = ann.job(job.id)
    assert (ended.state, ended.prompt, ended.model) == ("succeeded", "a fox", "miniature")
    assert ended.expires_at - ended.ended_at == pytest.approx(7 * 86_400)
    assert ann.wait(job).images == result.images


def test_the_async_client_has_the_same_calls(served):
    async def main():
        async with AsyncClient(served.address, api_key="ann-key") as client:
            job = await client.submit("a fox", **QUICK)
            assert (await client.wait(job)).images
            assert (await client.cancel(job)).state == (await client.job(job)).state == "succeeded"
            await client.delete(job)
            assert job.id not in [own.id async for own in client.jobs()]

    asyncio.run(main())


def test_an_idempotency_key_gives_one_job_to_each_api_key(served, ann):
    first = ann.submit("a fox", idempotency_key="sku 1", **QUICK)
    assert ann.submit("a fox", idempotency_key="sku 1", **QUICK).id == first.id
    with raises("ALREADY_EXISTS", "idempotency_key"):
        ann.submit("a cat", idempotency_key="sku 1", **QUICK)
    with Client(served.address, api_key="bob-key") as bob:
        own = bob.submit("a cat", idempotency_key="sku 1", **QUICK)
        assert own.id != first.id and bob.wait(own).images
        for call in (bob.job, bob.wait, bob.cancel, bob.delete):
            with raises("NOT_FOUND", first.id):
                call(first)
        assert first.id not in [job.id for job in bob.jobs()]


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"steps": 0}, "steps"),
        ({"previews": 2}, "previews"),
        ({"adapters": ["nobody"]}, "adapters"),
        ({"images": [b"no picture"]}, "images"),
        ({"idempotency_key": "x" * 300}, "idempotency_key"),
    ],
)
def test_a_bad_job_is_refused_at_once(ann, options, field):
    with raises("INVALID_ARGUMENT", field):
        ann.submit("a fox", **options)


def test_cancelling_stops_the_work_and_frees_the_keys_place(served):
    with Client(served.address, api_key="bob-key") as bob:
        jobs = [bob.submit("a fox", **SLOW) for _ in range(2)]
        with raises("RESOURCE_EXHAUSTED", "2 jobs"):
            bob.submit("a fox", **QUICK)
        wait_for(lambda: any(bob.job(job).progress.step for job in jobs))
        assert [bob.cancel(job).state for job in jobs] == ["cancelled"] * 2
        with raises("ABORTED", "cancelled"):
            bob.wait(jobs[0])
        wait_for(lambda: not any(replica.running + replica.waiting for replica in bob.models()[0].replicas), 10)
        assert bob.wait(bob.submit("a fox", **QUICK)).images


def test_a_request_goes_before_the_jobs_and_pages_have_each_job_once(served):
    with Client(served.address, api_key="cy-key") as client:
        jobs = [client.submit("a fox", mode="direct", steps=100, seed=seed) for seed in range(110)]
        client.generate("a cat", **QUICK)
        assert sum(job.state == "succeeded" for job in client.jobs()) < 90
        assert [job.id for job in client.jobs()] == [job.id for job in reversed(jobs)]
        for job in reversed(jobs):
            client.delete(job)
        assert not list(client.jobs())
        wait_for(lambda: not any(any(served.outputs.glob(f"jobs/{job.id}*/**/*.png")) for job in jobs), 20)


def test_a_webhook_is_signed_as_the_openai_package_expects(served, ann, hooks):
    job = ann.submit("a fox", webhook_url=f"{hooks.url}/hooks/mine?a=1", **QUICK)
    path, headers, body = hooks.calls.get(timeout=60)
    assert (path, json.loads(body)["type"], json.loads(body)["data"]) == (
        "/hooks/mine?a=1",
        "job.succeeded",
        {"id": job.id},
    )
    with openai_client(served) as api:
        api.webhooks.verify_signature(body, headers, secret=SECRET)
        with pytest.raises(ValueError, match="signature"):
            api.webhooks.verify_signature(body + b" ", headers, secret=SECRET)
    for tail in ("/other", "/hooks-2", "/hooks/../other", "/hooks/%2e%2e/other"):
        with raises("INVALID_ARGUMENT", "webhook_url"):
            ann.submit("a fox", webhook_url=hooks.url + tail, **QUICK)


def test_jobs_over_http(served, ann):
    body = {"prompt": "a fox", "bot_task": "image", "num_inference_steps": 4, "seed": 1}
    status, job = send(served, "/v1/jobs", body, ANN | {"idempotency-key": "http"})
    assert (status, job["seed"]) == (200, 1)
    assert send(served, "/v1/jobs", body | {"idempotency_key": "http"}, ANN)[1]["id"] == job["id"]
    own = f"{served.url}v1/jobs/{job['id']}"
    assert b"event: job.succeeded" in fetch(urllib.request.Request(f"{own}/events", headers=ANN)).read()
    wanted, ended = ann.wait(job["id"]).images[0].data, send(served, f"/v1/jobs/{job['id']}", None, ANN)[1]
    assert fetch(ended["data"][0]["url"]).read() == wanted
    assert fetch(urllib.request.Request(f"{own}/content", headers=ANN | {"range": "bytes=4-9"})).read() == wanted[4:10]
    assert send(served, "/v1/jobs?limit=1&state=succeeded", None, ANN)[1]["data"][0]["id"] == job["id"]
    assert send(served, "/v1/jobs?limit=x", None, ANN)[1]["error"]["param"] == "limit"
    assert send(served, f"/v1/jobs/{job['id']}/cancel", {}, ANN)[1]["state"] == "succeeded"
    assert send(served, f"/v1/jobs/{job['id']}")[0] == 401
    assert json.load(fetch(urllib.request.Request(own, headers=ANN, method="DELETE")))["deleted"]
    assert send(served, f"/v1/jobs/{job['id']}", None, ANN)[0] == 404


def test_a_link_needs_no_key_and_expires(served):
    with openai_client(served, "ann-key") as api:
        more = {"bot_task": "image", "num_inference_steps": 4}
        [picture] = api.images.generate(prompt="a fox", response_format="url", extra_body=more).data
    assert Image.open(io.BytesIO(fetch(picture.url).read())).format == "PNG"
    for changed in (picture.url.replace("expires=", "expires=9"), picture.url.replace("0.png", "../../../jobs.sqlite")):
        with pytest.raises(urllib.error.HTTPError, match="403"):
            fetch(changed)
    wait_for(lambda: not any(served.outputs.glob("links/*")), 30)
    with pytest.raises(urllib.error.HTTPError, match="403"):
        fetch(picture.url)


def test_jobs_from_the_command_line(served, tmp_path):
    env = {"BATON_TARGET": served.address, "BATON_API_KEY": "ann-key"}
    job = baton("generate", "a red\nfox", "--detach", "--mode=direct", "--steps=4", "--seed=7", env=env).stdout.strip()
    assert baton("jobs", "wait", job, env=env, cwd=tmp_path).stdout == "baton-7.png\n"
    record = json.loads(Image.open(tmp_path / "baton-7.png").text["baton"])
    assert (record["prompt"], record["settings"]["mode"]) == ("a red\nfox", "direct")
    assert baton("jobs", "list", "--limit=1", env=env).stdout.split()[:2] == [job, "succeeded"]
    assert json.loads(baton("jobs", "show", job, "--json", env=env).stdout)["progress"] == {"step": 4, "total": 4}
    assert baton("jobs", "delete", job, env=env).returncode == 0
    assert "NOT_FOUND" in baton("jobs", "cancel", job, env=env).stderr
    assert "--target" in baton("generate", "a fox", "--detach").stderr


def test_jobs_outlive_the_whole_stack_and_then_expire(tmp_path):
    flags = ["serve", "--jobs", tmp_path / "jobs.sqlite", "--dtype=float32", "--job-concurrency=1", "--job-seconds=8"]
    options = {"mode": "recaption", "steps": 600, "seed": 1, "n": 2}
    with running(*flags) as first, Client(first.address) as client:
        twin = client.generate("a fox", **options)
        begun, queued = client.submit("a fox", **options), client.submit("a cat", **QUICK)
        wait_for(lambda: client.job(begun).progress.step > 20 and any(tmp_path.glob("outputs/jobs/*/journal/0*")))
        for process in (first.child("gateway"), *first.children(), first.process):
            process.kill()
    with running(*flags) as second, Client(second.address) as client:
        assert client.wait(queued).images
        result = client.wait(begun)
        assert (result.text, result.retries) == (twin.text, 1)
        assert psnr(result.images[1].to_pil(), twin.images[1].to_pil()) > 60
        assert 0 < result.steps.redone < 300
        time.sleep(max(0, client.job(begun).expires_at - time.time()))
        assert not list(client.jobs())
        wait_for(lambda: not any(tmp_path.glob("outputs/jobs/*")), 30)


def test_a_job_waits_for_outputs_that_cannot_be_written(tmp_path):
    (outputs := tmp_path / "outputs").write_text("a file, where a folder should be")
    with running("serve", "--jobs", tmp_path / "jobs.sqlite", "--http-port=0") as own, Client(own.address) as client:
        job = client.submit("a fox", **QUICK)
        own.wait_for_record("the outputs are unavailable")
        body = {"prompt": "a fox", "num_inference_steps": 2, "bot_task": "image", "response_format": "url"}
        status, answer = send(own, "/v1/images/generations", body)
        assert status == 503 and "outputs" in answer["error"]["message"]
        assert client.job(job).state == "running"
        outputs.unlink()
        assert client.wait(job).images


def test_with_no_database_jobs_are_refused_with_the_cause(client):
    with raises("FAILED_PRECONDITION", "jobs need a database"):
        client.submit("a fox")


def test_servers_on_two_ports_do_not_share_their_default_database(tmp_path):
    env = {"XDG_DATA_HOME": str(tmp_path)}
    with stand_in() as worker, ExitStack() as stack:
        flags = ["gateway", *TEXT, f"--worker=ar={worker.address}"]
        gateways = [stack.enter_context(running(*flags, "--port", free_port(), env=env)) for _ in range(2)]
        one, other = (stack.enter_context(Client(own.address)) for own in gateways)
        one.wait(one.submit("a fox", max_tokens=2))
        assert (len(list(one.jobs())), len(list(other.jobs()))) == (1, 0)


def test_jobs_of_one_second_start_in_their_order(tmp_path):
    flags = ["--jobs", tmp_path / "jobs.sqlite", "--job-concurrency=1"]
    with text_fleet(1, *flags, sleep=0.02) as (gateway, _), Client(gateway.address) as client:
        ahead = client.submit("a cat", max_tokens=2000)
        jobs = [client.submit("a fox", max_tokens=2) for _ in range(10)]
        client.cancel(ahead)
        for job in jobs:
            client.wait(job)
        starts = [client.job(job).started_at for job in jobs]
        assert starts == sorted(set(starts))


def test_a_job_that_takes_a_deleted_ones_id_runs_once(tmp_path):
    flags = ["--jobs", tmp_path / "jobs.sqlite", "--job-concurrency=1"]
    with text_fleet(1, *flags, sleep=0.02) as (gateway, _), Client(gateway.address) as client:
        ahead = client.submit("a cat", max_tokens=2000)
        client.delete(deleted := client.submit("a fox", max_tokens=3, idempotency_key="same"))
        between = client.submit("an owl", max_tokens=100)
        job = client.submit("a fox", max_tokens=5, idempotency_key="same")
        client.cancel(ahead)
        result = client.wait(job)
        assert (job.id, result.usage.completion_tokens, result.retries) == (deleted.id, 5, 0)
        assert client.job(between).state == "succeeded"  # the deleted job's place in the queue was before it


def test_a_job_waits_while_its_workers_do_not_fit(tmp_path):
    port, flags = free_port(), ["gateway", *TEXT, "--jobs", tmp_path / "jobs.sqlite"]
    with running(*flags, f"--worker=ar=127.0.0.1:{port}") as gateway, Client(gateway.address) as client:
        with stand_in("dit", port=port):
            job = client.submit("a fox", max_tokens=2)
            gateway.wait_for_record("a job waits for its model to be mended")
        with stand_in(port=port):
            assert client.wait(job, timeout=60).usage.completion_tokens == 2
