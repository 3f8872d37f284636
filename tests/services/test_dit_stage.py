"""The DiT stage with its real engine thread, and a caller that the test controls."""

import asyncio
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import PIL.Image
import pytest

from baton.config.checkpoint import MINIATURE
from baton.config.settings import ServiceSettings
from baton.fairness.share import Share
from baton.rpc.stage_calls import Cluster
from baton.v1.stage_pb2 import DitWork, RunRequest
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


def test_a_flood_calls_an_upstream_that_only_reads_as_its_requests_near_the_front(miniature, monkeypatch):
    called = []

    async def never_answers(self, plan, model, caller):
        called.append(plan.stage)
        await asyncio.Event().wait()

    def plan(name, size="64x64", steps=50, script=(), **fields):
        dit = miniature.work("a cat", size=size, steps=steps).dit
        return RunRequest(stage=name, dit=dit, upstream={"plan": {"ar": {"script": script}}}, **fields)

    async def newly_called():
        for _ in range(5):
            await asyncio.sleep(0)
        names, called[:] = list(called), []
        return names

    async def main(stage):
        flood = [call(stage, plan(str(number)), None) for number in range(40)]
        assert await newly_called() == [str(number) for number in range(32)]
        passing = [
            plan("another key", caller="other"),
            plan("another size", size="96x64"),
            plan("shorter", steps=2),
            plan("writes", script=[{"sample": {}}]),
            plan("urgent", priority=1),
        ]
        others = [call(stage, own, None) for own in passing]
        assert await newly_called() == [own.stage for own in passing]
        for task in (others[-1], flood[0], flood[32]):
            task.cancel()
        assert await newly_called() == ["33"]

    monkeypatch.setattr(Upstreams, "receive", never_answers)
    with stage_of(miniature.runner) as stage:
        asyncio.run(main(stage))


def test_another_keys_file_does_not_wait_for_all_of_a_floods(miniature, monkeypatch):
    def slow_encode(*arguments):
        time.sleep(0.05)
        return b""

    async def main():
        encoder = pictures.PictureEncoder(miniature.runner, CoreShare(1, None, 0, followers=0))
        flood = [asyncio.create_task(encoder.file(None, DitWork(), Share("flood"))) for _ in range(200)]
        await flood[0]
        await encoder.file(None, DitWork(), Share("other"))
        assert sum(task.done() for task in flood) < 20

    monkeypatch.setattr(pictures, "_FILE_THREADS", 2)
    monkeypatch.setattr(pictures, "encode", slow_encode)
    monkeypatch.setattr(miniature.runner, "decode", lambda result: PIL.Image.new("RGB", (1, 1)))
    asyncio.run(main())
