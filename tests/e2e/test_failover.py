"""Real workers that are killed, frozen or drained in mid-request. The client must see what it would have seen."""

from contextlib import nullcontext
from itertools import islice

import numpy as np
import pytest

from baton import Client, Preview, Progress, TextDelta
from tests.support.cases import psnr, raises
from tests.support.processes import alive, frozen, running, serving, wait_for, wait_for_replicas

DRAWING = {"mode": "recaption", "temperature": 100, "max_tokens": 400, "seed": 3, "steps": 100, "n": 2, "previews": 4}
DRAWING |= {"outputs": ["hidden_states", "latents"], "logprobs": 1}


@pytest.fixture(scope="module")
def fleet(endless):
    flags = ["--replicas=ar=2", "--replicas=dit=2", "--dtype=float32", "--worker-timeout=3", "--drain-seconds=300"]
    with running("serve", endless, *flags) as served, Client(served.address) as client:
        yield served, client, client.generate("a cat", **DRAWING)


def busy_replica(client, stage):
    return wait_for(lambda: next((r for r in client.models()[0].replicas if r.stage == stage and r.running), None))


def read_until(events, kind):
    seen = []
    while sum(isinstance(event, kind) for event in seen) < 3:
        seen.append(next(events))
    return seen


def assert_same(events, twin):
    result = events[-1]
    assert (result.token_ids, result.text, result.finish_reason) == (twin.token_ids, twin.text, twin.finish_reason)
    assert [entry.token_id for entry in result.logprobs] == [entry.token_id for entry in twin.logprobs]
    assert result.usage.completion_tokens == twin.usage.completion_tokens
    assert (result.steps.total, result.steps.computed) == (twin.steps.total, twin.steps.computed)
    assert [stage.stage for stage in result.timings.stages] == [stage.stage for stage in twin.timings.stages]
    for image, wanted in zip(result.images, twin.images, strict=True):
        assert psnr(image.to_pil(), wanted.to_pil()) >= 45
    for name, tensor in twin.outputs.items():
        np.testing.assert_allclose(result.outputs[name], tensor, atol=1e-3)
    steps = [event.step for event in events if isinstance(event, Progress)]
    assert steps == sorted(set(steps))
    previews = [(event.index, event.step) for event in events if isinstance(event, Preview)]
    assert len(previews) == len(set(previews))


@pytest.mark.parametrize(
    ("fault", "stage", "during"),
    [
        ("freeze", "ar", TextDelta),
        pytest.param("freeze", "dit", TextDelta, marks=pytest.mark.slow),
        ("kill", "dit", Progress),
        pytest.param("kill", "ar", TextDelta, marks=pytest.mark.slow),
    ],
)
def test_a_request_goes_on_at_another_replica(fleet, fault, stage, during):
    served, client, twin = fleet
    wait_for(
        lambda: all(r.ready and not r.running + r.waiting for r in client.models()[0].replicas if r.stage == stage)
    )
    events = client.stream("a cat", timeout=120, **DRAWING)
    seen = read_until(events, during)
    [replica] = [r for r in client.models()[0].replicas if r.stage == stage and r.running + r.waiting]
    victim = served.worker_at(replica.address)
    with frozen(victim) if fault == "freeze" else nullcontext(victim.kill()):
        seen += events
    assert_same(seen, twin)
    assert seen[-1].retries == 1
    assert {timing.stage: timing.replica for timing in seen[-1].timings.stages}[stage] != replica.number


@pytest.mark.slow
def test_a_step_cache_skips_the_same_steps_after_a_kill(fleet):
    served, client, _ = fleet
    wait_for_replicas(client, 4)
    request = DRAWING | {"max_tokens": 8, "steps": 600, "cache_backend": "sea_cache"}
    request["cache_config"] = {"sea_threshold": 99}
    twin = client.generate("a cat", **request)
    events = client.stream("a cat", timeout=120, **request)
    seen = read_until(events, Progress)
    served.worker_at(busy_replica(client, "dit").address).kill()
    seen += events
    assert_same(seen, twin)
    assert twin.steps.computed < 600 and seen[-1].steps.redone > 2  # the step under way, and two that fill the cache
    assert sum(isinstance(event, Preview) for event in seen) <= request["n"] * request["previews"]


def test_a_drained_worker_ends_its_request_and_comes_back(fleet):
    served, client, _ = fleet
    wait_for_replicas(client, 4)
    events = client.stream("a cat", size="64x64", steps=150)
    next(events)
    replica = busy_replica(client, "dit")
    (victim := served.worker_at(replica.address)).terminate()
    wait_for(lambda: not serving(replica.address))
    assert serving(replica.address, "liveness")
    assert client.generate("a cat", steps=1).timings.stages[-1].replica != replica.number
    assert list(events)[-1].retries == 0
    wait_for(lambda: not alive(victim))
    wait_for_replicas(client, 4)


@pytest.mark.slow
def test_text_is_followed_up_at_any_gateway_until_its_worker_dies(endless):
    text, long = ("--pipeline", "hunyuan_image3_ar"), {"temperature": 100, "max_tokens": 600, "seed": 1}
    worker = ("worker", "ar", endless, "--dtype=float32")
    with running(*worker) as one, running(*worker) as two:
        workers = [f"--worker=ar={worker.address}" for worker in (one, two)]
        with (
            running("gateway", endless, *text, *workers) as gateway,
            running("gateway", endless, *text, *reversed(workers)) as other,
            Client(gateway.address) as client,
            Client(other.address) as other_client,
        ):
            wait_for_replicas(client, 2)
            system = "Answer briefly. " * 40
            homes = [client.generate(f"{n} cats", system=system, max_tokens=1) for n in range(4)]
            assert len({result.timings.stages[0].replica for result in homes}) == 1
            assert all(result.usage.cached_tokens > 200 for result in homes[1:])

            twin = client.generate("a cat", **long)
            held = [
                client.generate("a", resumable=True, max_tokens=2, data_parallel_rank=n).resume_token for n in (0, 1)
            ]
            elsewhere = [other_client.generate("more", resume=token, max_tokens=1) for token in held]
            assert [result.timings.stages[0].replica for result in elsewhere] == [1, 0]
            events = client.stream("a cat", resumable=True, **long)
            seen = list(islice(events, 3))
            (one, two)[victim := busy_replica(client, "ar").number].process.kill()
            assert_same(seen := [*seen, *events], twin)
            assert client.generate("more", resume=seen[-1].resume_token, max_tokens=1).usage.cached_tokens
            with raises("NOT_FOUND", "worker has gone", "resume"):
                client.generate("more", resume=held[victim])
