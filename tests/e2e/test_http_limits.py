"""Over HTTP as over gRPC: keys, limits, cancellation, lost workers and draining. The workers only sleep."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from baton import Client
from tests.support.cases import raises
from tests.support.processes import baton, metric, wait_for, wait_for_replicas
from tests.support.stand_in import TEXT, text_fleet
from tests.support.web import connect, openai_client, send

KEY, SMALL = "key-4f1a", "small-77c0"
LONG, SHORT = ({"model": "", "prompt": "a", "max_tokens": most} for most in (1900, 2))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    keys = {"version": 1, "keys": {"all": {"key": KEY}, "small": {"key": SMALL, "max_requests": 1}}}
    (path := tmp_path_factory.mktemp("keys") / "keys.yaml").write_text(json.dumps(keys))
    flags = "--http-port=0", "--metrics-port=0", f"--api-keys={path}", "--retries=0", "--drain-seconds=6"
    with text_fleet(2, *flags, sleep=0.05) as (gateway, workers), Client(gateway.address, api_key=KEY) as client:
        wait_for_replicas(client, 2)
        yield gateway, workers, client


def running(client):
    return [replica.running for replica in client.models()[0].replicas]


def test_every_route_but_the_page_and_health_wants_the_key(fleet):
    gateway, *_ = fleet
    port = gateway.wait_for_record("serving metrics")["port"]
    with pytest.raises(openai.AuthenticationError) as caught:
        openai_client(gateway, "wrong").completions.create(**SHORT)
    assert caught.value.code == "invalid_api_key"
    paths = ["/v1/models", "/v1/embeddings", "/playground/models", "/playground/generate", "/health/", "/other"]
    assert {send(gateway, path)[0] for path in paths} == {401}
    assert metric(port, "baton_requests_total", code="UNAUTHENTICATED") == 1 + len(paths)
    wait_for(lambda: send(gateway, "/health")[0] == 200, 10)


def test_a_key_has_one_limit_for_both_ports(fleet):
    gateway, _, client = fleet
    api = openai_client(gateway, SMALL)
    with api.completions.create(**LONG, stream=True), Client(gateway.address, api_key=SMALL) as other:
        with raises("RESOURCE_EXHAUSTED", "its limit"):
            other.generate("a")
        with pytest.raises(openai.RateLimitError) as caught:
            api.completions.create(**SHORT)
        assert int(caught.value.response.headers["retry-after"]) >= 1
    wait_for(lambda: not any(running(client)), 10)  # closing the stream has cancelled it
    assert len(api.completions.create(**SHORT, n=3).choices) == 3  # they take turns
    answer = api.completions.create(**SHORT, extra_headers={"x-request-id": "mine", "traceparent": "odd"})
    assert answer._request_id == "mine"
    assert [
        record["key_name"] for record in gateway.records("request ended") if record.get("request_id") == "mine"
    ] == ["small"]


def test_a_caller_who_leaves_before_the_answer_cancels_every_choice(fleet):
    gateway, _, client = fleet
    connection = connect(gateway)
    connection.request("POST", "/v1/completions", json.dumps(LONG | {"n": 3}), {"authorization": f"Bearer {KEY}"})
    wait_for(lambda: sum(running(client)) == 3)
    connection.close()
    wait_for(lambda: not any(running(client)), 10)


def test_a_silent_stream_is_kept_alive():
    with text_fleet(1, "--http-port=0", sleep=60) as (gateway, _), Client(gateway.address) as client:
        wait_for_replicas(client, 1)
        connection = connect(gateway)
        connection.request("POST", "/v1/completions", json.dumps(SHORT | {"stream": True}))
        assert connection.getresponse().readline() == b":\n"
        connection.close()


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = baton("gateway", *TEXT, "--worker=ar=127.0.0.1:1", "--port=0", f"--http-port={taken.getsockname()[1]}")
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("error: http_port: cannot listen")


def test_a_stream_reports_a_lost_worker_and_outlasts_a_drain(fleet):
    """The last test of this gateway."""
    gateway, workers, client = fleet
    api = openai_client(gateway, KEY)
    with api.completions.create(**LONG, stream=True) as stream, pytest.raises(openai.APIError, match="unavailable"):
        workers[running(client).index(1)].process.kill()
        list(stream)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(api.completions.create, **LONG | {"max_tokens": 40})
        endless = pool.submit(api.completions.create, **LONG)
        wait_for(lambda: sum(running(client)) == 2)
        gateway.process.send_signal(signal.SIGTERM)
        gateway.wait_for_record("draining")
        assert send(gateway, "/health")[0] == 503
        with pytest.raises(openai.InternalServerError) as caught:
            api.completions.create(**SHORT)
        assert (caught.value.status_code, caught.value.response.headers["connection"]) == (503, "close")
        assert slow.result().usage.completion_tokens == 40
        assert (endless.exception().status_code, endless.exception().code) == (503, "unavailable")
    assert gateway.process.wait(10) == 0
    assert not [record for record in gateway.records() if record["level"] == "error"]
