"""Keys, certificates and the stack file change while requests run."""

import json
import shutil
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest
import trustme

from baton import BatonError, Client
from baton.config.checkpoint import MINIATURE
from tests.support.cases import raises
from tests.support.mounts import Mount
from tests.support.processes import alive, metric, running, wait_for, wait_for_replicas
from tests.support.web import openai_client

pytestmark = pytest.mark.slow
QUICK = {"size": "64x64", "mode": "direct", "seed": 1}


def answers(call):
    with suppress(BatonError):
        return call()


@contextmanager
def steady_requests(client, **options):
    """Requests one after another for as long as the block runs. Any failure is raised at its end."""
    results, going = [], [True]

    def loop():
        while going:
            results.append(client.generate("a cat", **QUICK, **options))

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(loop)
        try:
            yield results
        finally:
            going.clear()
        future.result()


def workers_of(served):
    return {child.pid for child in served.children() if alive(child) and "baton worker" in " ".join(child.cmdline())}


class StackFile:
    def __init__(self, folder, **models):
        self.path = folder / "stack.yaml"
        self.write(**models)

    def write(self, **models):
        self.path.write_text(json.dumps({"version": 1, "models": models}))


def refusal_after(served, change):
    before = len(served.records("change refused"))
    change()
    return wait_for(lambda: served.records("change refused")[before:])[0]["problem"]


def secrets(authority, trusted, **keys):
    leaf = authority.issue_cert("127.0.0.1")
    return {
        "cert": leaf.cert_chain_pems[0].bytes(),
        "key": leaf.private_key_pem.bytes(),
        "ca": b"".join(own.cert_pem.bytes() for own in trusted),
        "keys.yaml": json.dumps({"version": 1, "keys": keys}),
    }


def test_keys_and_certificates_change_as_a_secret_is_swapped(tmp_path):
    old, new, folder = trustme.CA(), trustme.CA(), tmp_path / "secret"
    old.cert_pem.write_to_path(tmp_path / "old.pem")
    new.cert_pem.write_to_path(tmp_path / "new.pem")
    mount = Mount(folder, secrets(old, [old], app={"key": "first"}, gone={"key": "gone"}))
    flags = [f"--{side}-{part}={folder / part}" for side in ("tls", "cluster") for part in ("cert", "key")]
    flags += [f"--cluster-ca={folder}/ca", f"--api-keys={folder}/keys.yaml", "--http-port=0"]
    with running("serve", *flags) as served, ExitStack() as stack:

        def connect(key, authority):
            return stack.enter_context(Client(served.address, api_key=key, tls=tmp_path / f"{authority}.pem"))

        first, gone = connect("first", "old"), connect("gone", "old")
        assert gone.models()
        keys = {"app": {"key": "first", "max_steps": 3}, "late": {"key": "second"}}
        with steady_requests(first, steps=2) as results:
            mount.swap(secrets(new, [new], **keys))
            wait_for(lambda: len(served.records("files changed")) == 8)  # 4 in the gateway, and 2 in each worker
            wait_for(lambda: answers(connect("second", "new").models))
        assert results
        with raises("UNAUTHENTICATED", "API key"):
            gone.models()
        with raises("INVALID_ARGUMENT", "this key's limit is 3"):
            first.generate("a cat", **QUICK, steps=4)
        with raises("UNAVAILABLE", "handshake"):
            connect("second", "old").models()
        with openai_client(served, "second", verify=ssl.create_default_context(cafile=tmp_path / "new.pem")) as api:
            assert api.models.list().data

        served.child("worker ar").kill()  # so that its callers must shake hands again
        assert first.generate("a cat", **QUICK, steps=2).images

        broken = secrets(new, [new], **keys) | {"key": secrets(old, [])["key"], "keys.yaml": "version: 1\nkeys:\n"}
        refusal_after(served, lambda: mount.swap(broken))
        wait_for(lambda: any("keys.yaml" in record["problem"] for record in served.records("change refused")))
        assert connect("second", "new").generate("a cat", **QUICK, steps=2).images


def test_the_stack_file_changes_under_serve(tmp_path):
    file = StackFile(tmp_path, a={"defaults": {"steps": 2}})
    with running("serve", "--config", file.path, "--metrics-port=0") as served, Client(served.address) as client:
        first = workers_of(served)
        [port] = [record["port"] for record in served.records("serving metrics") if record["service"] == "gateway"]
        assert metric(port, "baton_replicas_ready", model="a") == 2
        with steady_requests(client, model="a") as results:
            file.write(a={"defaults": {"steps": 3}})
            wait_for(lambda: results and results[-1].steps.computed == 3)
            assert workers_of(served) == first

            a = {"defaults": {"steps": 3}, "stages": {"dit": {"replicas": 2}}}
            file.write(a=a, text={"pipeline": "hunyuan_image3_ar"})
            wait_for(lambda: len(client.models()) == 2)
            assert client.generate("a cat", model="text", max_tokens=2).usage.completion_tokens
            wait_for_replicas(client, 4)
            assert first < workers_of(served)

            shutil.copytree(MINIATURE, tmp_path / "cut", ignore=shutil.ignore_patterns("model-0002*"))
            for problem, bad in {
                "unknown key": {"step": 2},
                "no such folder": {"model": "./absent"},
                "do not fit it": a | {"defaults": {"adapters": ["ink"]}},
                "model-0002": {"model": "cut"},
            }.items():
                edit = {"a": bad, "text": {"pipeline": "hunyuan_image3_ar"}}
                assert problem in refusal_after(served, lambda edit=edit: file.write(**edit))
            assert results[-1].steps.computed == 3
            assert [metric(port, "baton_replicas_ready", model=alias) for alias in ("a", "text")] == [3, 1]

            file.write(a={"stages": {"dit": {"max_batch": 3, "max_queue": 4}}, "defaults": {"steps": 3}})
            wait_for(lambda: [replica.capacity for replica in client.models()[0].replicas][1:] == [7])
            wait_for(lambda: len(workers_of(served)) == 2)
        assert len(first & workers_of(served)) == 1  # the AR worker's settings never changed
        assert not served.records("worker lost; retrying")
        with raises("NOT_FOUND", "this gateway serves a"):
            client.generate("a cat", model="text")


def test_the_stack_file_changes_under_a_gateway_alone(tmp_path):
    def text_at(worker, **defaults):
        stages = {"ar": {"addresses": [worker.address]}}
        return {"pipeline": "hunyuan_image3_ar", "stages": stages, "defaults": defaults}

    with running("worker", "ar") as one, running("worker", "ar") as two:
        file = StackFile(tmp_path, a=text_at(one, max_tokens=1))
        with running("gateway", "--config", file.path) as gateway, Client(gateway.address) as client:
            wait_for_replicas(client, 1)
            file.write(a=text_at(two, max_tokens=1))
            wait_for(lambda: [replica.address for replica in client.models()[0].replicas] == [two.address])
            assert "has no address" in refusal_after(gateway, lambda: file.write(a={}))
            file.write(b=text_at(one, max_tokens=2), a=text_at(two, max_tokens=3))
            wait_for(lambda: client.generate("a cat", model="a").usage.completion_tokens == 3)
            wait_for(lambda: client.generate("a cat").usage.completion_tokens == 2)
