"""Workers for the miniature that only sleep. They need no torch, so they start at once and many fit one process."""

import argparse
import asyncio
import os
import secrets
import sys
from contextlib import ExitStack, aclosing, contextmanager

import numpy as np

from baton.config.checkpoint import Checkpoint
from baton.config.settings import ServiceSettings
from baton.fairness.places import Places
from baton.fairness.share import Share
from baton.rpc.server import Server, as_status
from baton.rpc.stage_calls import HEARTBEAT, Cluster, Peer
from baton.rpc.tensors import RawTensor, write_chunk
from baton.telemetry import logs
from baton.v1.gateway_pb2 import ImageChunk, OutputChunk, StageTiming
from baton.v1.stage_pb2 import InfoResponse, Report, RunResponse, Tokens
from baton.v1.stage_pb2_grpc import add_StageServiceServicer_to_server
from tests.support.processes import running, started, wait_for

FATAL_SEED = 666
TEXT = ("--pipeline", "hunyuan_image3_ar")


def token(place):
    return 100 + place % 100


class StandIn:
    """An AR one sleeps before each token, and a DiT one before its image."""

    def __init__(self, options):
        self.options, self.slots, self.places, self.upstreams = options, asyncio.Semaphore(options.slots), Places(), {}
        self.info = InfoResponse(
            kind=options.kind, stage=options.kind, fingerprint=Checkpoint(None).fingerprint, weights_id=options.weights
        )
        self.info.max_batch, self.info.max_queue, self.info.instance = (
            options.slots,
            options.queue,
            secrets.token_hex(4),
        )
        self.info.dtype, self.info.context_tokens, self.info.vocabulary = options.dtype, 2048, 1000
        self.info.reads_tokens = self.info.caches = options.kind == "ar"
        self.server = Server(
            "baton.v1.StageService", ServiceSettings(host=options.host, port=options.port), [], None, None
        )
        add_StageServiceServicer_to_server(self, self.server.grpc)

    async def Info(self, message, context):
        self.info.running = self.places.taken
        return self.info

    async def Run(self, plan, context):
        async with as_status(context), self.server.request("Run", context) as caller:
            share, capacity = Share(plan.caller, plan.weight), self.options.slots + self.options.queue
            with self.places.take(share, capacity, "the stand-in is full"):
                await caller.write(HEARTBEAT)
                await (self.write if self.options.kind == "ar" else self.draw)(plan, caller)
                await caller.write(RunResponse(report=Report(timing=StageTiming(stage=plan.stage))))

    async def write(self, plan, caller):
        async with self.slots:
            if plan.ar.hidden:
                await asyncio.sleep(self.options.sleep)
                if FATAL_SEED in plan.ar.prompt.ids:
                    os._exit(9)
                vector = OutputChunk(name="hidden_states")
                write_chunk(RawTensor.of(np.array([plan.ar.prompt.ids], np.float32)), 0, vector.tensor)
                await caller.write(RunResponse(output=vector))
            for place in range(len(plan.ar.replay), plan.ar.max_tokens):
                await asyncio.sleep(self.options.sleep)
                if plan.ar.sampling.seed == FATAL_SEED:
                    os._exit(9)
                await caller.write(
                    RunResponse(tokens=Tokens(stage=plan.stage, ids=[token(place)], report=None if place else Report()))
                )

    async def draw(self, plan, caller):
        if (address := plan.upstream.address) not in self.upstreams:
            self.upstreams[address] = Peer(Cluster(ServiceSettings()), self.options.misdial or address)
        async with aclosing(self.upstreams[address].run(plan.upstream.plan, caller)) as events:
            async for event in events:
                await caller.write(event)
        async with self.slots:
            await asyncio.sleep(self.options.sleep)
        await caller.write(RunResponse(image=ImageChunk(data=bytes(5000), last=True)))


@contextmanager
def stand_in(kind="ar", count=1, **options):
    """One process, with `addresses`."""
    flags = [f"--{name}={value}" for name, value in (options | {"count": count}).items()]
    with started(sys.executable, "-m", __name__, kind, *flags) as process:
        process.wait_for_record("listening")
        wait_for(lambda: len(process.records("listening")) >= count)
        process.addresses = [record["address"] for record in process.records("listening")]
        yield process


@contextmanager
def text_fleet(count, *flags, **options):
    """A gateway, and AR stand-ins with a process each."""
    with ExitStack() as stack:
        workers = [stack.enter_context(stand_in(**options)) for _ in range(count)]
        listed = [f"--worker=ar={worker.address}" for worker in workers]
        yield stack.enter_context(running("gateway", *TEXT, *listed, *flags)), workers


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("kind")
    defaults = {"count": 1, "slots": 64, "queue": 256, "sleep": 0.01, "host": "127.0.0.1", "port": 0, "weights": ""}
    for name, default in (defaults | {"dtype": "", "misdial": ""}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    logs.configure(options.kind, "info")
    workers = [StandIn(options) for _ in range(options.count)]
    for worker in workers:
        await worker.server.start()
        await worker.server.set_ready(True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
