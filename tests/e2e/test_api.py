"""One running stack, used well and badly. It must go on through all of it."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from baton import AsyncClient, Progress, Result, TextDelta
from baton.config.checkpoint import Checkpoint
from baton.rpc.statuses import from_call
from baton.v1 import gateway_pb2, gateway_pb2_grpc, stage_pb2, stage_pb2_grpc, tensor_pb2
from tests.support.cases import psnr, raises
from tests.support.in_process import InProcess
from tests.support.processes import wait_for

QUICK = {"mode": "recaption", "max_tokens": 20, "steps": 3, "size": "64x64", "seed": 1}
LONG_TEXT = {"mode": "recaption", "temperature": 0, "max_tokens": 40_000}
LONG_DENOISE = {"mode": "direct", "steps": 1000, "size": "64x64"}


def addresses(stack):
    assert stack.address
    return {record["service"]: record["address"] for record in stack.records("listening")}


def wait_until_idle(client):
    wait_for(lambda: not any(r.running or r.waiting for r in client.models()[0].replicas), seconds=10)


def test_events_come_in_order_and_add_up_to_the_result(client, endless):
    *events, result = client.stream("雪地里的狐狸 🦊", **QUICK)
    deltas = [event for event in events if isinstance(event, TextDelta)]
    assert [event for event in events if event != Progress(2, 3)] == [*deltas, Progress(1, 3), Progress(3, 3)]
    assert len(deltas) >= 20
    assert "".join(delta.text for delta in deltas) == result.text
    assert (result.seed, result.finish_reason, result.usage.completion_tokens) == (1, "length", 21)
    assert [timing.stage for timing in result.timings.stages] == ["ar", "dit"]
    assert 0 < result.timings.first_token_s < result.timings.total_s
    assert 0 < result.timings.handoff_s < result.timings.total_s
    alone = InProcess(endless)
    assert psnr(result.images[0].to_pil(), alone.draw(alone.dit_job(alone.work("雪地里的狐狸 🦊", **QUICK)))) >= 60


def test_text_is_typed_by_its_part(client):
    events = client.stream("a cat", **QUICK | {"mode": "think", "max_tokens": 2})
    assert [event.part for event in events if isinstance(event, TextDelta) and event.token_ids] == [
        *["thought"] * 2,
        *["caption"] * 2,
    ]


def test_the_reported_seed_repeats_a_result_even_among_other_requests(client, stack):
    first = client.generate("a cat", **QUICK | {"seed": None})

    async def crowd():
        async with AsyncClient(stack.address) as others:
            seeds = [first.seed + offset for offset in range(20)]
            return await asyncio.gather(*(others.generate("a cat", **QUICK | {"seed": seed}) for seed in seeds))

    again, other, *_ = asyncio.run(crowd())
    assert again.token_ids == first.token_ids != other.token_ids
    assert psnr(again.images[0].to_pil(), first.images[0].to_pil()) >= 60


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": ""},
        {"prompt": " \n"},
        {"prompt": "\x01" * 60_000},
        {"prompt": "x" * 3_000_000},
        {"prompt": "\udcff"},
        {"system": "\x01" * 60_000},
        {"mode": "dream"},
        {"seed": -1},
        {"max_tokens": 0},
        {"top_k": -1},
        {"top_p": 1.5},
        {"min_p": math.nan},
        {"repetition_penalty": 0},
        {"logprobs": 21},
        {"priority": 1001},
        {"cache_salt": "x" * 257},
        {"stop": "the end"},
        {"stop_token_ids": [640]},
        {"stop_token_ids": [-1]},
        {"messages": [{"role": "user", "content": "and a prompt"}]},
        {"messages": [{"speaker": "user"}]},
        {"max_tokens": 10**6},
        *({"size": size} for size in ("0x64", "-64x64", "64", "big", "99999x64", "9" * 5000 + "x1")),
        *({"steps": steps} for steps in (0, -1, 1001, 2**40)),
        *({name: value} for name in ("guidance", "temperature") for value in (-1, 101, math.nan, math.inf)),
    ],
    ids=lambda options: ascii(options)[:30],
)
def test_bad_input_names_its_field(client, options):
    [field] = options
    with raises("INVALID_ARGUMENT", f"^{field}: ", field=field):
        client.generate(**{"prompt": "a cat", "mode": "recaption"} | options)


def test_an_unknown_model_lists_the_known_ones(client):
    with raises("NOT_FOUND", "'nope'; this gateway serves endless$"):
        client.generate("a cat", model="nope")


def test_a_plain_grpc_caller_cannot_send_an_unknown_mode_or_a_strange_request_id(stack):
    with grpc.insecure_channel(stack.address) as channel:
        generate = gateway_pb2_grpc.GatewayStub(channel).Generate
        for field, mode, request_id in [("mode", 9, "fine"), ("x-request-id", 1, 'a" b')]:
            with pytest.raises(grpc.RpcError) as caught:
                list(
                    generate(
                        gateway_pb2.GenerateRequest(prompt="a", mode=mode), metadata=[("x-request-id", request_id)]
                    )
                )
            assert (caught.value.code(), caught.value.details().split(":")[0]) == (
                grpc.StatusCode.INVALID_ARGUMENT,
                field,
            )


def test_one_request_id_runs_through_the_three_logs_and_the_prompt_does_not(client, stack):
    request_id = client.generate("a secret cat", **QUICK).request_id

    def services():
        return {r["service"] for r in stack.records("request ended") if r.get("request_id") == request_id}

    wait_for(lambda: services() == {"gateway", "ar", "dit"}, seconds=10)
    assert "secret" not in stack.log.read_text()


@pytest.mark.parametrize(("name", "service"), [("gateway", "Gateway"), ("ar", "StageService"), ("dit", "StageService")])
def test_every_server_has_health_and_reflection(stack, name, service):
    with grpc.insecure_channel(addresses(stack)[name]) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        for checked in ("", "liveness", f"baton.v1.{service}"):
            assert (
                check(health_pb2.HealthCheckRequest(service=checked)).status == health_pb2.HealthCheckResponse.SERVING
            )
        reflection = ProtoReflectionDescriptorDatabase(channel)
        assert {f"baton.v1.{service}", "grpc.health.v1.Health"} <= set(reflection.get_services())
        assert reflection.FindFileContainingSymbol(f"baton.v1.{service}").service[0].name == service


@pytest.mark.parametrize(("options", "stage"), [(LONG_TEXT, "ar"), (LONG_DENOISE, "dit")])
@pytest.mark.parametrize("ending", ["cancel", "deadline"])
def test_a_client_that_leaves_frees_both_workers(client, stack, options, stage, ending):
    earlier = len(stack.records())
    events = client.stream("a cat", timeout=1 if ending == "deadline" else None, **options)
    if ending == "cancel":
        next(events)
        events.close()
    else:
        with raises("DEADLINE_EXCEEDED"):
            list(events)
    wait_until_idle(client)
    wanted = ("job left the batch", stage)
    [left] = wait_for(lambda: [r for r in stack.records()[earlier:] if (r["event"], r["service"]) == wanted], 10)
    assert left["steps_run"] < options.get("steps", options.get("max_tokens"))
    assert isinstance(client.generate("a cat", **QUICK), Result)


@contextmanager
def upstream_that_sends(events):
    def run(request, context):
        yield from events

    handler = grpc.unary_stream_rpc_method_handler(run, response_serializer=stage_pb2.RunResponse.SerializeToString)
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("baton.v1.StageService", {"Run": handler})]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None)


def run_plan(address, plan):
    with grpc.insecure_channel(address) as channel:
        try:
            return list(stage_pb2_grpc.StageServiceStub(channel).Run(plan))
        except grpc.RpcError as error:
            raise from_call(error, "the worker") from None


@pytest.mark.parametrize(("shape", "size"), [([2, 2, 1, 3, 8], 7), ([2, 2, 1, 3, 8], 999), ([2**50], 0), ([2], 8)])
def test_a_malformed_tensor_fails_only_its_request(client, stack, endless, shape, size):
    header = tensor_pb2.TensorHeader(dtype=tensor_pb2.DATA_TYPE_FLOAT32, shape=shape)
    state = stage_pb2.NamedChunk(name="kv", chunk=tensor_pb2.TensorChunk(header=header, data=bytes(size)))
    plan = stage_pb2.RunRequest(fingerprint=Checkpoint(str(endless)).fingerprint, dit=InProcess(endless).work("a").dit)
    with (
        upstream_that_sends([stage_pb2.RunResponse(tensor=state)]) as plan.upstream.address,
        raises("INVALID_ARGUMENT", field="tensors"),
    ):
        run_plan(addresses(stack)["dit"], plan)
    assert client.generate("a cat", **QUICK).images


def test_workers_refuse_plans_that_do_not_fit(stack, endless):
    work, workers = InProcess(endless).work("a"), addresses(stack)
    plan = stage_pb2.RunRequest(fingerprint="another", ar=work.ar)
    with raises("FAILED_PRECONDITION", "another model"):
        run_plan(workers["ar"], plan)
    plan.fingerprint = Checkpoint(str(endless)).fingerprint
    with raises("INVALID_ARGUMENT", field="work"):
        run_plan(workers["dit"], plan)
    plan.ar.prompt.ids[0] = 640
    with raises("INVALID_ARGUMENT", field="prompt"):
        run_plan(workers["ar"], plan)
    with raises("FAILED_PRECONDITION", "--own-prefix"):
        run_plan(workers["dit"], stage_pb2.RunRequest(fingerprint=plan.fingerprint, dit=work.dit))
