"""A stack with TLS and keys outside, and mutual TLS and a token inside."""

import json
import ssl
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import pytest
import trustme
from PIL import Image

from baton import Client
from baton.rpc.channels import CHANNEL_OPTIONS, bearer
from baton.v1.stage_pb2 import InfoRequest, RunRequest
from baton.v1.stage_pb2_grpc import StageServiceStub
from tests.support.cases import raises
from tests.support.processes import baton, free_port, running, serving, wait_for, wait_for_replicas
from tests.support.tools import Names
from tests.support.web import openai_client

TOKEN, ADMIN, SMALL = "token-5d1c", "admin-91be", "small-07aa"
LIMITS = {"max_requests": 1, "max_request_bytes": "20kB", "max_prompt_tokens": 200, "max_steps": 500}
LIMITS |= {"max_input_pixels": 10_000, "max_pixels": 5000}
QUICK = {"steps": 1, "size": "64x64", "mode": "direct"}


def issue(authority, folder, name, *hosts):
    """The paths of a certificate, its key and its authority."""
    leaf, paths = authority.issue_cert(*hosts), [folder / f"{name}-{part}.pem" for part in ("cert", "key", "ca")]
    for blob, path in zip((leaf.cert_chain_pems[0], leaf.private_key_pem, authority.cert_pem), paths, strict=True):
        blob.write_to_path(path)
    return paths


def cluster_flags(paths):
    return [f"--cluster-{part}={path}" for part, path in zip(("cert", "key", "ca"), paths, strict=True)]


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    inside, outside = (issue(trustme.CA(), folder, name, "127.0.0.1") for name in ("inside", "outside"))
    keys = {"admin": {"key": ADMIN}, "small": {"key": SMALL, **LIMITS}}
    (folder / "keys.yaml").write_text(json.dumps({"version": 1, "keys": keys}))
    flags = [*cluster_flags(inside), f"--tls-cert={outside[0]}", f"--tls-key={outside[1]}", "--health-port=0"]
    flags += [f"--api-keys={folder}/keys.yaml", "--log-level=debug", "--http-port=0"]
    with (
        running("serve", *flags, env={"BATON_CLUSTER_TOKEN": f"{TOKEN}\n"}) as served,
        Client(served.address, api_key=ADMIN, tls=outside[2]) as admin,
        Client(served.address, api_key=SMALL, tls=outside[2]) as small,
    ):
        yield SimpleNamespace(served=served, admin=admin, small=small, inside=inside, outside=outside)


def test_the_gateway_wants_tls_and_a_key(secured):
    address, authority = secured.served.address, secured.outside[2]
    for key in (None, "wrong", TOKEN, ADMIN.upper()):
        with Client(address, api_key=key, tls=authority) as client:
            for call in (client.models, lambda: client.generate("a cat"), lambda: client.embed("a cat")):
                with raises("UNAUTHENTICATED", "API key"):
                    call()
    for tls, problem in ((False, "wants TLS"), (True, "handshake"), (secured.inside[2], "handshake")):
        with Client(address, api_key=ADMIN, tls=tls) as client, raises("UNAVAILABLE", problem):
            client.models()
    assert serving(secured.served.records("serving health")[0]["address"])
    assert baton("status", "--target", address, "--tls-ca", authority, env={"BATON_API_KEY": ADMIN}).returncode == 0


def test_the_http_port_has_the_same_certificate(secured):
    with openai_client(secured.served, ADMIN, verify=ssl.create_default_context(cafile=secured.outside[2])) as api:
        assert (api.base_url.scheme, api.models.list().data[0].id) == ("https", "miniature")


@pytest.mark.parametrize("stage", [0, 1])
def test_a_worker_wants_a_certificate_and_the_token(secured, stage):
    address = secured.admin.models()[0].replicas[stage].address

    def codes(identity, secret):
        pair = [path.read_bytes() for path in identity[1::-1]]
        credentials = grpc.ssl_channel_credentials(secured.inside[2].read_bytes(), *pair)
        with grpc.secure_channel(address, credentials, CHANNEL_OPTIONS) as channel:
            stub, headers = StageServiceStub(channel), bearer(secret)
            calls = stub.Info.future(InfoRequest(), metadata=headers), stub.Run(RunRequest(), metadata=headers)
            return [call.code().name for call in calls]

    assert codes(secured.inside, TOKEN) == ["OK", "INVALID_ARGUMENT"]
    assert codes(secured.inside, ADMIN) == codes(secured.inside, None) == ["UNAUTHENTICATED"] * 2
    assert codes(secured.outside, TOKEN) == codes([], TOKEN) == ["UNAVAILABLE"] * 2


def test_keys_share_no_cache_and_no_names(secured):
    def cached(client, salt=""):
        return client.generate("a cat and a dog " * 8, cache_salt=salt, **QUICK).usage.cached_tokens

    assert [bool(cached(client)) for client in (secured.admin, secured.small) * 2] == [False, False, True, True]
    assert not cached(secured.small, "admin\0")
    picture = {"data": Image.new("RGB", (32, 32)), "uuid": "mine"}
    secured.admin.generate("a cat", images=[picture], **QUICK)
    with raises("NOT_FOUND", "uuid"):
        secured.small.generate("a cat", images=[{"uuid": "mine"}], **QUICK)
    next(events := secured.admin.stream("a cat", steps=1000, request_id="same"))
    assert secured.small.generate("a cat", request_id="same", **QUICK).images
    events.close()


@pytest.mark.parametrize(
    ("field", "options"),
    [
        ("request", {"system": " " * 21_000, "truncate_prompt_tokens": 1}),
        ("prompt", {"prompt": "a cat " * 200}),
        ("negative_prompt", {"negative_prompt": "a dog " * 200}),
        ("images", {"images": [Image.new("RGB", (101, 100))]}),
        ("n", {"n": 2}),
        ("steps", {"steps": 501}),
    ],
)
def test_a_keys_limits(secured, field, options):
    with raises("INVALID_ARGUMENT", "this key's limit", field):
        secured.small.generate(**{"prompt": "a cat"} | QUICK | options)


def test_a_key_at_its_limit_does_not_hold_up_another(secured):
    next(events := secured.small.stream("a cat", **QUICK | {"steps": 500}))
    with raises("RESOURCE_EXHAUSTED", "this key has 1") as caught:
        secured.small.generate("a cat", **QUICK)
    assert caught.value.retry_after > 0
    assert secured.admin.generate("a cat", **QUICK).images
    events.close()
    wait_for(lambda: not any(replica.running for replica in secured.admin.models()[0].replicas))
    assert secured.small.generate("a cat", **QUICK).images


def test_secrets_and_prompts_stay_out_of_logs_and_process_lists(secured):
    secured.admin.generate("my confidential plan", system="also confidential", **QUICK)
    with raises("INVALID_ARGUMENT"):
        secured.admin.generate("my confidential plan", steps=0)
    seen = secured.served.log.read_text() + str([child.cmdline() for child in secured.served.children()])
    assert '"key_name": "admin"' in seen
    assert [secret for secret in (TOKEN, ADMIN, SMALL, "confidential") if secret in seen] == []


def test_a_key_alone_also_closes_the_launchers_workers(endless):
    flags = ["--pipeline=hunyuan_image3_ar", f"--api-key={ADMIN}", "--log-prompts"]
    with running("serve", endless, *flags) as served, Client(served.address, api_key=ADMIN) as client:
        client.generate('a cat\n{"event": "forged"}', max_tokens=1)
        assert [record["prompt"] for record in served.records("prompt")] == ['a cat\n{"event": "forged"}']
        worker = f"--worker=ar={client.models()[0].replicas[0].address}"
        with (
            running("gateway", endless, flags[0], worker) as rogue,
            Client(rogue.address) as outsider,
            raises("FAILED_PRECONDITION", "cluster_token"),
        ):
            outsider.generate("a cat")


def test_workers_from_dns_are_checked_against_their_name(endless, tmp_path):
    names, port = Names(tmp_path), free_port()
    names.set(ar=["127.0.0.2"], dit=["127.0.0.3"])
    flags = cluster_flags(issue(trustme.CA(), tmp_path, "inside", "ar", "dit"))
    with ExitStack() as stack:
        for kind, host in (("ar", "127.0.0.2"), ("dit", "127.0.0.3")):
            stack.enter_context(running("worker", kind, endless, "--host", host, "--port", port, *flags))
        workers = [f"--worker={kind}=dns:///{kind}:{port}" for kind in ("ar", "dit")]
        gateway = stack.enter_context(running("gateway", endless, *workers, *flags, env=names.env))
        client = stack.enter_context(Client(gateway.address))
        wait_for_replicas(client, 2)
        assert client.generate("a cat", **QUICK).images
