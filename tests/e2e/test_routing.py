"""A real gateway in front of stand-in workers, which die and start faster than real ones."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from baton import BatonError, Client
from tests.support.cases import raises
from tests.support.processes import baton, free_port, frozen, metric, running, serving, wait_for, wait_for_replicas
from tests.support.stand_in import FATAL_SEED, TEXT, stand_in, text_fleet, token
from tests.support.tools import Names


def replica_of(client, prompt="a cat", **options):
    return client.generate(prompt, max_tokens=1, **options).timings.stages[0].replica


def test_replicas_are_followed_through_dns(tmp_path):
    names, port, hosts = Names(tmp_path), free_port(), [f"127.0.0.{n}" for n in (2, 3, 4)]
    names.set(ar=hosts[:1])
    with ExitStack() as stack:
        gateway = stack.enter_context(running("gateway", *TEXT, f"--worker=ar=dns:///ar:{port}", env=names.env))
        client = stack.enter_context(Client(gateway.address))
        with raises("UNAVAILABLE"):
            replica_of(client)
        for host in hosts:
            stack.enter_context(stand_in(host=host, port=port))
        wait_for_replicas(client, 1)
        events = client.stream("a cat", max_tokens=400)
        next(events)
        names.set(ar=hosts[1:])
        wait_for(lambda: [r.address for r in client.models()[0].replicas] == [f"{host}:{port}" for host in hosts[1:]])
        assert list(events)[-1].retries == 0
        assert {replica_of(client) for _ in range(4)} == {0, 1}


def test_load_counts_other_gateways_and_outweighs_a_prefix():
    with (
        text_fleet(2) as (gateway, workers),
        running("gateway", *TEXT, *(f"--worker=ar={worker.address}" for worker in workers)) as other,
        Client(gateway.address) as client,
        Client(other.address) as other_client,
    ):
        wait_for_replicas(client, 2)
        wait_for_replicas(other_client, 2)
        prompts = [f"{word} " * 300 for word in ("cat", "dog", "fox", "owl", "pig", "car", "frog", "lion")]
        homes = [replica_of(client, prompt) for prompt in prompts]
        assert homes == [replica_of(client, f"{prompt} again") for prompt in prompts]
        assert homes == [replica_of(other_client, prompt) for prompt in prompts]

        streams = []
        for count, wanted in ((1, homes[0]), (6, 1 - homes[0])):
            streams += [other_client.stream("a", max_tokens=2000, data_parallel_rank=homes[0]) for _ in range(count)]
            list(map(next, streams))
            assert client.models()[0].replicas[homes[0]].running == len(streams)
            assert replica_of(client, prompts[0]) == wanted
        table = baton("status", "--target", gateway.address).stdout.splitlines()
        assert [workers[homes[0]].address, "7", "0", "320", "ready"] == table[1 + homes[0]].split()[3:]


@pytest.mark.parametrize(("change", "problem"), [("weights", "different weights"), ("dtype", "set --dtype")])
def test_a_worker_that_differs_is_left_out_and_harms_nobody(change, problem):
    port = free_port()
    with text_fleet(1, f"--worker=ar=127.0.0.1:{port}") as (gateway, _), Client(gateway.address) as client:
        wait_for_replicas(client, 1)
        with stand_in(port=port, **{change: "other"}):
            wait_for(lambda: problem in client.models()[0].replicas[1].problem)
            assert {replica_of(client) for _ in range(4)} == {0}


def test_a_request_that_kills_workers_is_given_up_and_its_batch_mates_are_not():
    with text_fleet(5, "--metrics-port", port := free_port()) as (gateway, workers), Client(gateway.address) as client:
        wait_for_replicas(client, 5)
        mates = [client.stream("a cat", max_tokens=150) for _ in workers]
        list(map(next, mates))
        with raises("ABORTED", "4 workers of stage 'ar' were lost"):
            client.generate("a cat", seed=FATAL_SEED, max_tokens=5)
        with raises("ABORTED", "refused for 300 s"):
            client.generate("a cat", seed=FATAL_SEED, max_tokens=5, request_id="again")
        results = [list(events)[-1] for events in mates]
        assert all(result.token_ids == list(map(token, range(150))) for result in results)
        wait_for(lambda: Counter(worker.process.poll() for worker in workers) == {9: 4, None: 1}, seconds=5)
        assert metric(port, "baton_retries_total", stage="ar") == 3 + sum(result.retries for result in results)


def test_a_request_that_has_ended_a_whole_stage_is_not_invited_back():
    with text_fleet(2, "--failover-wait=0.5") as (gateway, _), Client(gateway.address) as client:
        wait_for_replicas(client, 2)
        for problem in ("2 workers of stage 'ar' were lost", "refused for 300 s"):
            with raises("ABORTED", problem):
                client.generate("a cat", seed=FATAL_SEED, max_tokens=5)


def test_requests_that_lose_a_whole_stage_together_run_when_they_are_sent_again():
    with text_fleet(2, "--failover-wait=0.3") as (gateway, workers), Client(gateway.address) as client:
        wait_for_replicas(client, 2)
        port = workers[0].address.rpartition(":")[2]
        with ThreadPoolExecutor(4) as threads:
            calls = [threads.submit(client.generate, "a cat", seed=seed, max_tokens=2000) for seed in range(4)]
            for worker, loads in zip(workers, ([2, 2], [0, 4]), strict=True):
                wait_for(lambda loads=loads: [replica.running for replica in client.models()[0].replicas] == loads)
                time.sleep(0.1)  # until the gateway has heard that they were accepted
                worker.process.kill()
        assert [call.exception().code.name for call in calls] == ["UNAVAILABLE"] * 4
        with stand_in(port=port):
            wait_for_replicas(client, 1)
            for seed in range(4):
                assert next(client.stream("a cat", seed=seed, max_tokens=2000))


def test_embed_goes_on_at_another_replica_and_has_one_budget_of_retries():
    with text_fleet(4, "--retries=1", slots=2) as (gateway, workers), Client(gateway.address) as client:
        wait_for_replicas(client, 4)
        with ThreadPoolExecutor() as threads:
            call = threads.submit(client.embed, [[n] for n in range(300)])
            wait_for(lambda: [worker for worker in workers if worker.records("request ended")])[0].process.kill()
        assert (call.result().vectors[:, 0].tolist(), call.result().usage.prompt_tokens) == (list(range(300)), 300)
        with raises("ABORTED"):
            client.embed([[FATAL_SEED, n] for n in range(16)])
        wait_for(lambda: Counter(worker.process.poll() for worker in workers) == {-9: 1, 9: 2, None: 1}, seconds=5)


def test_a_dit_worker_that_cannot_reach_its_upstream_is_passed_over():
    with (
        stand_in() as ar,
        stand_in("dit", misdial=f"127.0.0.1:{free_port()}") as cut_off,
        stand_in("dit") as dit,
        running(
            "gateway", f"--worker=ar={ar.address}", *(f"--worker=dit={w.address}" for w in (cut_off, dit))
        ) as gateway,
        Client(gateway.address) as client,
    ):
        wait_for_replicas(client, 3)
        wait_for(lambda: serving(gateway.address))
        next(busy := client.stream("a cat", max_tokens=1000))
        assert client.generate("a cat", max_tokens=1, timeout=10).timings.stages[-1].replica == 1
        assert [record["state"] for record in gateway.records("replica changed")] == ["ready"] * 3
        busy.close()


def test_the_wait_for_a_stage_is_bounded():
    with text_fleet(1, "--failover-wait=1") as (gateway, [worker]), Client(gateway.address) as client:
        wait_for_replicas(client, 1)
        next(events := client.stream("a cat", max_tokens=2000))
        worker.process.kill()
        with raises("UNAVAILABLE", "stage 'ar'") as caught:
            list(events)
        assert caught.value.retry_after > 0
        assert not serving(gateway.address)
        status = baton("status", "--target", gateway.address, "--json")
        assert (status.returncode, json.loads(status.stdout)["ready"]) == (1, False)


def test_a_paused_gateway_or_a_slow_reader_blames_no_worker():
    with text_fleet(1, "--worker-timeout=1", "--retries=0") as (gateway, _), Client(gateway.address) as client:
        wait_for_replicas(client, 1)
        next(events := client.stream("a cat", max_tokens=300))
        with frozen(gateway.process), raises("DEADLINE_EXCEEDED"):
            client.generate("a cat", timeout=2)
        assert len(list(events)[-1].token_ids) == 300


@pytest.mark.parametrize(("flags", "taken"), [([], 8), (["--max-requests=3"], 3)])
def test_overload_is_refused_with_a_hint(flags, taken):
    with text_fleet(2, *flags, slots=4, queue=0) as (gateway, _), Client(gateway.address) as client:
        wait_for_replicas(client, 2)
        streams = [client.stream("a cat", max_tokens=2000) for _ in range(20)]

        def outcome(events):
            try:
                return bool(next(events))
            except BatonError as error:
                return error.code.name, error.retry_after

        with ThreadPoolExecutor(20) as threads:
            assert Counter(threads.map(outcome, streams)) == {True: taken, ("RESOURCE_EXHAUSTED", 0.5): 20 - taken}
        wait_for(lambda: serving(gateway.address), seconds=2)


def test_a_gateway_with_a_health_port_drains_and_sends_clients_away():
    with text_fleet(1, "--health-port=0", "--drain-seconds=3") as (gateway, _), Client(gateway.address) as client:
        wait_for_replicas(client, 1)
        wait_for(lambda: serving(gateway.address))
        short, endless = (client.stream("a cat", max_tokens=count) for count in (50, 2000))
        next(short), next(endless)
        gateway.process.terminate()
        wait_for(lambda: not serving(gateway.records("serving health")[0]["address"]))
        assert len(list(short)[-1].token_ids) == 50
        with raises("UNAVAILABLE"):
            list(endless)
        assert gateway.process.wait(10) == 0


def test_old_connections_end_without_cutting_streams():
    with text_fleet(1, "--max-connection-age=1") as (gateway, _), Client(gateway.address) as client:
        wait_for_replicas(client, 1)
        port = int(gateway.address.rpartition(":")[2])

        def ours():
            return {c.laddr.port for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == port}

        first = ours()
        assert len(client.generate("a cat", max_tokens=200).token_ids) == 200
        replica_of(client)
        assert ours() - first
