"""The DiT stage with its real engine thread, and a caller that the test controls."""

import asyncio
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from baton.config.checkpoint import MINIATURE
from baton.config.settings import ServiceSettings
from baton.rpc.stage_calls import Cluster
from baton.v1.stage_pb2 import RunRequest
from baton_services.kv.row import NO_LORAS
from baton_services.runtime.device import CoreShare
from baton_services.stages.dit import pictures
from baton_services.stages.dit.checks import longest_prefixes, memory_needed
from baton_services.stages.dit.stage import DitStage
from baton_services.transfer.upstreams import Upstreams
from tests.support.in_process import InProcess


@pytest.fixture(scope="module")
def miniature():
    return InProcess(MINIATURE, "hunyuan_image3_dit")


@contextmanager
def stage_of(runner, memory=1 << 30):
    upstreams = Upstreams(Cluster(ServiceSettings()))
    stage = DitStage(
        runner, 8, CoreShare(1, None, 0, followers=0), upstreams, own_prefix=True, cache=None, memory=memory
    )
    thread = threading.Thread(target=stage.engine.run)
    thread.start()
    try:
        yield stage
    finally:
        stage.engine.stop()
        thread.join()


def call(stage, plan, write):
    return asyncio.create_task(stage.run(plan, NO_LORAS, SimpleNamespace(write=write)))


@pytest.mark.parametrize("slow", ["decode", "encode"])
def test_steps_go_on_while_a_picture_is_made(miniature, monkeypatch, slow):
    owner = miniature.runner if slow == "decode" else pictures
    inside, go_on, real = threading.Event(), threading.Event(), getattr(owner, slow)

    def held(*arguments):
        inside.set()
        assert go_on.wait(30)
        return real(*arguments)

    async def write(response):
        if response.progress.step == 20:
            go_on.set()

    async def main(stage):
        first = call(stage, RunRequest(dit=miniature.work("a cat", steps=1).dit), write)
        await asyncio.to_thread(inside.wait, 30)
        await asyncio.gather(
            first, call(stage, RunRequest(dit=miniature.work("a cat", steps=20, previews=9).dit), write)
        )

    monkeypatch.setattr(owner, slow, held)
    with stage_of(miniature.runner) as stage:
        asyncio.run(main(stage))


def test_a_client_that_stops_reading_holds_only_its_file(miniature):
    plan = RunRequest(dit=miniature.work("a cat", steps=2).dit)
    needed = memory_needed(plan.dit, longest_prefixes(plan, miniature.runner), plan.dit.sizes, miniature.runner)

    async def main(stage):
        reached = asyncio.Queue()

        async def never_read(response):
            if response.HasField("image"):
                reached.put_nowait(response)
                await asyncio.Event().wait()

        calls = [call(stage, plan, never_read) for _ in range(4)]
        for _ in calls:
            await asyncio.wait_for(reached.get(), 30)
        assert not any(task.done() for task in calls)

    with stage_of(miniature.runner, memory=needed * 3 // 2) as stage:
        asyncio.run(main(stage))
