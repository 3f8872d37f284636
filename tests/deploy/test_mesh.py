"""Every hop through HAProxy, which stands in for a mesh's sidecars."""

from contextlib import ExitStack
from itertools import islice

import yaml

from baton import Client
from tests.support.cases import ROOT, psnr, raises
from tests.support.processes import free_port, metric, running, serving, started, wait_for
from tests.support.tools import tool

DEFAULTS = """defaults
 mode http
 balance roundrobin
 retries 0
 timeout connect 5s
 timeout client 5m
 timeout server 5m
"""
OPTIONS = {"mode": "recaption", "temperature": 100, "max_tokens": 450, "steps": 10, "size": "64x64", "seed": 1}


def test_the_proxy_balances_and_requests_outlive_its_workers(endless, tmp_path):
    haproxy, fronts = tool("haproxy"), {name: f"127.0.0.1:{free_port()}" for name in ("gateway", "ar", "dit")}
    with ExitStack() as stack:

        def pair(*arguments):
            flags = ["--cluster-token=mesh", "--metrics-port=0"]
            return [stack.enter_context(running(*arguments, endless, *flags)) for _ in range(2)]

        def count(process, name, **labels):
            return metric(process.wait_for_record("serving metrics")["port"], name, **labels)

        behind = {kind: pair("worker", kind, "--dtype=float32", "--threads=1") for kind in ("ar", "dit")}
        behind["gateway"] = pair("gateway", "--mesh", *(f"--worker={kind}={fronts[kind]}" for kind in ("ar", "dit")))
        config = DEFAULTS
        for name, processes in behind.items():  # with no health checks, so dead workers keep getting calls
            config += f"listen {name}\n bind {fronts[name]} proto h2\n"
            config += "".join(f" server s{n} {process.address} proto h2\n" for n, process in enumerate(processes))
        (tmp_path / "haproxy.cfg").write_text(config)
        stack.enter_context(started(haproxy, "-db", "-f", tmp_path / "haproxy.cfg"))
        everyone = [process for processes in behind.values() for process in processes]
        wait_for(lambda: all(serving(process.address) for process in everyone))
        client = stack.enter_context(Client(fronts["gateway"]))

        twin = client.generate("a cat", **OPTIONS)
        wait_for(
            lambda: (
                client.generate("a cat", steps=1) and all(count(p, "baton_requests_total", code="OK") for p in everyone)
            )
        )
        with raises("INVALID_ARGUMENT", "a proxy chooses", "data_parallel_rank"):
            client.generate("a cat", data_parallel_rank=0)

        for kind in ("ar", "dit"):
            events = client.stream("a cat", **OPTIONS)
            list(islice(events, 3))
            [victim] = [worker for worker in behind[kind] if count(worker, "baton_requests_in_flight")]
            victim.process.kill()
            result = list(events)[-1]
            assert (result.retries, result.token_ids) == (1, twin.token_ids)
            assert psnr(result.images[0].to_pil(), twin.images[0].to_pil()) >= 45


def test_istio_retries_no_call_to_any_port_of_any_service():
    files = [*(ROOT / "deploy/kubernetes/base").glob("*.yaml"), ROOT / "deploy/kubernetes/istio/mesh.yaml"]
    items = [item for file in files for item in yaml.safe_load_all(file.read_text()) if isinstance(item, dict)]
    routes = {item["spec"]["hosts"][0]: item["spec"]["http"] for item in items if item["kind"] == "VirtualService"}
    services = {item["metadata"]["name"]: item["spec"]["ports"] for item in items if item["kind"] == "Service"}
    assert routes.keys() == services.keys() >= {"baton-gateway"}
    for name, ports in services.items():
        assert [route["retries"] for route in routes[name]] == [{"attempts": 0}] * len(ports)
        if len(ports) > 1:
            for port, route in zip(ports, routes[name], strict=True):
                assert route["match"][0]["port"] == route["route"][0]["destination"]["port"]["number"] == port["port"]
