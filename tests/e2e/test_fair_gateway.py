"""One caller must not shut others out of a gateway: with its requests, its uploads or its connections."""

import asyncio
import http.client
import json
import resource
import select
import time
from contextlib import ExitStack

import pytest

from baton import AsyncClient, BatonError, Client
from baton_gateway.api.http.connections import READ_S
from tests.support.cases import raises
from tests.support.processes import serving, wait_for, wait_for_replicas
from tests.support.stand_in import text_fleet
from tests.support.web import open_socket, send

KEYS = {
    "flood": {"key": "flood"},
    "heavy": {"key": "heavy", "weight": 2},
    "small": {"key": "small", "max_request_bytes": "10kB", "max_requests": 2, "max_priority": 3},
}
SHORT = {"model": "", "prompt": "a", "max_tokens": 1}


def head(key, framing):
    return f"POST /v1/completions HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {key}\r\n{framing}\r\n\r\n".encode()


def answer_of(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response, json.loads(response.read())


def is_closed(connection):
    connection.setblocking(False)
    try:
        return connection.recv(1) == b""
    except BlockingIOError:
        return False
    except ConnectionError:
        return True


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("keys") / "keys.yaml").write_text(json.dumps({"version": 1, "keys": KEYS}))
    return f"--api-keys={path}"


@pytest.fixture(scope="module")
def gateway(key_file):
    with text_fleet(1, "--http-port=0", "--max-requests=6", key_file) as (gateway, _):
        wait_for(lambda: serving(gateway.address))
        yield gateway


def check_shares_of_six_places(gateway):
    with ExitStack() as stack:
        for key, places in (("flood", 6), ("heavy", 4)):
            client = stack.enter_context(Client(gateway.address, api_key=key))
            for _ in range(places):
                next(events := client.stream("a", max_tokens=2000))
                stack.callback(events.close)
            with raises("RESOURCE_EXHAUSTED", "is full"):
                client.generate("a", max_tokens=1)


def test_a_full_gateway_takes_another_key_up_to_its_share(gateway):
    check_shares_of_six_places(gateway)


def test_a_key_can_have_its_priority_capped(gateway):
    with Client(gateway.address, api_key="small") as client:
        assert client.generate("a", max_tokens=1, priority=3).token_ids
        with raises("INVALID_ARGUMENT", "is 4; this key's limit is 3", "priority"):
            client.generate("a", priority=4)


@pytest.mark.parametrize(
    "start",
    [head("small", "content-length: 10001"), head("small", "transfer-encoding: chunked") + b"ffff\r\n" + b" " * 10001],
    ids=["declared", "chunked"],
)
def test_a_body_past_its_keys_limit_is_refused_before_it_ends(gateway, start):
    with open_socket(gateway, start) as connection:
        response, body = answer_of(connection)
    assert (response.status, body["error"]["message"]) == (
        413,
        "the body has more than this key's limit of 10000 bytes",
    )


def test_unfinished_uploads_count_as_their_keys_requests(gateway):
    body, headers = json.dumps(SHORT).encode(), {"authorization": "Bearer small"}
    start = head("small", f"content-length: {len(body)}")
    with open_socket(gateway, start) as finished, open_socket(gateway, start):
        send(gateway, "/health")
        with open_socket(gateway, start) as third:
            response, _ = answer_of(third)
        assert (response.status, response.headers["retry-after"]) == (429, "1")
        finished.sendall(body)
        assert answer_of(finished)[0].status == 200
        assert send(gateway, "/v1/completions", SHORT, headers)[0] == 200


@pytest.mark.parametrize("size", [(1 << 20) - 1, 1 << 20, (3 << 20) + 1])
def test_a_body_arrives_whole_through_its_temporary_file(gateway, size):
    body = json.dumps(SHORT).rjust(size)
    assert send(gateway, "/v1/completions", body, {"authorization": "Bearer flood"})[0] == 200


def test_idle_connections_make_room_and_busy_ones_stay(gateway):
    limits = resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE)
    body = json.dumps(SHORT | {"max_tokens": 100}).encode()
    with ExitStack() as stack:
        resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE, (100, limits[1]))
        stack.callback(resource.prlimit, gateway.process.pid, resource.RLIMIT_NOFILE, limits)
        busy = stack.enter_context(open_socket(gateway, head("flood", f"content-length: {len(body)}") + body))
        send(gateway, "/health")
        idle = [stack.enter_context(open_socket(gateway, b"GET /" * (number % 2))) for number in range(200)]
        for _ in range(20):
            stack.enter_context(open_socket(gateway, b"not http\r\n\r\n"))
        assert send(gateway, "/health")[0] == 200
        assert serving(gateway.address)
        assert all(map(is_closed, idle[:150]))
        assert not any(map(is_closed, idle[-20:]))
        assert answer_of(busy)[1]["usage"]["completion_tokens"] == 100
    warnings = [record["event"] for record in gateway.records() if record["level"] != "info"]
    assert warnings == ["HTTP connections are at their cap", "Invalid HTTP request received."]


def test_one_keys_running_requests_cannot_hold_every_connection(key_file):
    body = json.dumps(SHORT | {"max_tokens": 2000}).encode()
    with text_fleet(1, "--http-port=0", key_file, slots=100) as (gateway, _), ExitStack() as stack:
        wait_for(lambda: serving(gateway.address))
        _, most = resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE, (100, most))
        start = head("flood", f"content-length: {len(body)}") + body
        flood = [stack.enter_context(open_socket(gateway, start)) for _ in range(40)]
        response, answer = answer_of(flood[-1])
        assert response.status == 429
        assert "is full, with 33 HTTP requests" in answer["error"]["message"]
        flood += [stack.enter_context(open_socket(gateway, start)) for _ in range(30)]
        assert send(gateway, "/health")[0] == 200
        assert send(gateway, "/v1/completions", SHORT, {"authorization": "Bearer heavy"})[0] == 200
        assert select.select(flood[:33], [], [], 0)[0] == []  # all are still running


def test_a_client_that_stops_sending_or_only_trickles_is_closed(gateway):
    """One that sends steadily, one between two requests, and one that waits for its answer, are not."""
    long_answer = json.dumps(SHORT | {"max_tokens": 100 * (READ_S + 1)}).encode()
    with ExitStack() as stack:
        silent, trickling_head, stopped_body, trickling_body, steady, kept, waiting = (
            stack.enter_context(open_socket(gateway, start))
            for start in (
                b"",
                b"GET /",
                *[head("flood", "content-length: 1000000")] * 3,
                b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n",
                head("flood", f"content-length: {len(long_answer)}") + long_answer,
            )
        )
        answer_of(kept)
        for _ in range(READ_S - 2):
            time.sleep(1)
            trickling_head.sendall(b"a")
            trickling_body.sendall(b" ")
            steady.sendall(b" " * 2048)
        wait_for(lambda: all(map(is_closed, (silent, trickling_head, stopped_body, trickling_body))), 10)
        assert not any(map(is_closed, (steady, kept)))
        assert answer_of(waiting)[0].status == 200


def test_a_burst_is_refused_with_hints_and_few_lines_in_the_log(gateway):
    async def burst():
        async with AsyncClient(gateway.address, api_key="heavy") as client:
            calls = [client.generate("a", max_tokens=50) for _ in range(500)]
            return await asyncio.gather(*calls, return_exceptions=True)

    def refusals_in_log():
        single = sum(record["code"] == "RESOURCE_EXHAUSTED" for record in gateway.records("request ended"))
        return single, sum(record["requests"] for record in gateway.records("burst refused"))

    before = sum(refusals_in_log())
    refusals = [outcome for outcome in asyncio.run(burst()) if isinstance(outcome, BatonError)]
    assert {(error.code.name, error.retry_after > 0) for error in refusals} == {("RESOURCE_EXHAUSTED", True)}
    wait_for(lambda: sum(refusals_in_log()) == before + len(refusals), 10)
    single, counted = refusals_in_log()
    assert counted > single


def test_full_workers_take_another_key_up_to_its_share(key_file):
    """The stand-in has six places, and can run the ten requests that it will be given."""
    with (
        text_fleet(1, key_file, slots=10, queue=-4) as (gateway, _),
        Client(gateway.address, api_key="flood") as client,
    ):
        wait_for_replicas(client, 1)
        check_shares_of_six_places(gateway)
