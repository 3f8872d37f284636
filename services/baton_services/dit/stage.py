"""The DiT stage's side of `Run`: wait for room, gather the upstream's state, denoise, send the picture."""

import asyncio
import io
import time
from collections.abc import Iterator

import PIL.Image

from baton.channels import Caller, run_stage, stage_stub
from baton.errors import BatonError, unusable
from baton.tensors import CHUNK_BYTES
from baton.v1.gateway_pb2 import ImageChunk, Progress, Steps
from baton.v1.stage_pb2 import Report, RunRequest, RunResponse, Upstream
from baton.v1.stage_pb2_grpc import StageServiceStub
from baton_services import state_wire
from baton_services.device import Cores
from baton_services.dit import scheduler
from baton_services.dit.handoff import Handoff
from baton_services.dit.job import DitJob, Pixels, check_work
from baton_services.dit.own_prefix import OwnPrefix
from baton_services.engine import Engine
from baton_services.kv.store import PromptCache
from baton_services.models.interfaces import DitModel


def encode_png(pixels: Pixels) -> bytes:
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def image_chunks(png: bytes, width: int, height: int) -> Iterator[ImageChunk]:
    for start in range(0, len(png), CHUNK_BYTES):
        end = start + CHUNK_BYTES
        yield ImageChunk(data=png[start:end], last=end >= len(png), mime_type="image/png", width=width, height=height)


class DitStage:
    def __init__(
        self, model: DitModel, max_batch: int, cores: Cores, own_prefix: bool, cache: PromptCache | None
    ) -> None:
        self._model = model
        self._own_prefix = own_prefix
        self._cache = cache
        self.context_tokens = model.context_length
        self.engine = Engine[DitJob](lambda ready, _: scheduler.step(model, ready[:max_batch]), cores)
        self._room = asyncio.Semaphore(2 * max_batch)  # one batch denoises while the AR stage writes the next
        self._upstreams: dict[str, StageServiceStub] = {}

    async def run(self, plan: RunRequest, caller: Caller) -> None:
        check_work(plan.dit, self._model)
        if not (plan.HasField("upstream") or self._own_prefix):
            raise unusable(f"stage {plan.stage!r} has no upstream, so its worker must be started with --own-prefix")
        arrived = time.perf_counter()
        async with self._room:
            waited = time.perf_counter() - arrived
            handoff = await self._receive(plan.upstream, caller) if plan.HasField("upstream") else None
            source = handoff or OwnPrefix(plan.dit.prompt, self._model, self._cache)
            job = DitJob(plan.dit, source, self._model, plan.priority)
            with self.engine.submit(job) as events:
                async for event in events:
                    if isinstance(event, Progress):
                        await caller.context.write(RunResponse(progress=event))
                        continue
                    height, width, _ = event.shape
                    for chunk in image_chunks(await asyncio.to_thread(encode_png, event), width, height):
                        await caller.context.write(RunResponse(image=chunk))
        report = Report(timing=job.timing(plan.stage), steps=Steps(total=plan.dit.steps, computed=job.steps_run))
        report.timing.queue_s += waited
        report.cached_tokens = source.rows[0].reused if isinstance(source, OwnPrefix) else 0
        report.handoff_s = job.denoising_from - handoff.started_at if handoff else 0
        await caller.context.write(RunResponse(report=report))

    async def _receive(self, upstream: Upstream, caller: Caller) -> Handoff:
        """Keeps the upstream's state and relays its other events."""
        if upstream.address not in self._upstreams:
            self._upstreams[upstream.address] = stage_stub(upstream.address, state_wire.parse)
        handoff = Handoff(self._model)
        try:
            with run_stage(self._upstreams[upstream.address], upstream.plan, caller) as events:
                async for event in events:
                    if isinstance(event, memoryview) or event.HasField("state"):
                        handoff.add_state(event)
                    else:
                        handoff.add_tokens(event.tokens)
                        await caller.context.write(event)
        except BatonError:
            self._upstreams.pop(upstream.address, None)  # or its back-off would hide a worker that came back
            raise
        handoff.close()
        return handoff
