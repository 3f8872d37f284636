"""The DiT stage's side of `Run`: wait for memory, gather the upstream's state, denoise, send the pictures."""

import asyncio
import time
from collections.abc import Callable
from typing import cast

from baton.errors import unusable
from baton.rpc.server import Caller
from baton.rpc.stage_calls import Cluster
from baton.telemetry import metrics, tracing
from baton.v1.gateway_pb2 import Progress
from baton.v1.stage_pb2 import Report, RunRequest, RunResponse, Tokens, Upstream
from baton_services.kv.row import LoraSelection
from baton_services.kv.store import PromptCache
from baton_services.models.interfaces import DitModel, SequenceModel
from baton_services.runtime.device import CoreShare
from baton_services.runtime.engine import Engine, rank
from baton_services.stages.dit.admission import MemoryBudget
from baton_services.stages.dit.checks import check_work, longest_prefixes, memory_needed
from baton_services.stages.dit.job import DitJob, PreviewLatents
from baton_services.stages.dit.own_prefix import OwnPrefix
from baton_services.stages.dit.pictures import PictureEncoder, image_chunks
from baton_services.stages.dit.scheduler import Scheduler
from baton_services.transfer.handoff import Handoff
from baton_services.transfer.tensors import output_messages
from baton_services.transfer.upstreams import Upstreams


class DitStage:
    def __init__(
        self,
        model: DitModel,
        max_batch: int,
        cores: CoreShare,
        *,
        own_prefix: bool,
        cache: PromptCache | None,
        memory: int,
        tile: int,
        cluster: Cluster,
    ) -> None:
        self._model = model
        self._own_prefix = own_prefix
        self._cache = cache
        self._memory = MemoryBudget(memory)
        self._pictures = PictureEncoder(model, tile, cores)
        self._upstreams = Upstreams(cluster)
        self.context_tokens = model.context_length
        self.engine = Engine[DitJob](Scheduler(model, max_batch).step, cores, model.device)

    async def run(self, plan: RunRequest, loras: LoraSelection, caller: Caller) -> None:
        check_work(plan.dit, self._model)
        if not (plan.HasField("upstream") or self._own_prefix):
            raise unusable(f"stage {plan.stage!r} has no upstream, so its worker must be started with --own-prefix")
        arrived, place = time.perf_counter(), rank(plan.priority)
        most = memory_needed(plan.dit, longest_prefixes(plan, self._model), list(plan.dit.sizes), self._model)
        async with self._memory.hold(most, place) as hold_only:
            waited = time.perf_counter() - arrived
            tracing.phase("admission", arrived, arrived + waited)
            job = await self._denoise(plan, loras, caller, place, hold_only)
            denoised = time.perf_counter()
            files = [await self._pictures.file(latents, plan.dit) for latents in job.latents]
            tracing.phase("decode", denoised, time.perf_counter())
            wanted = job.latents if plan.dit.emit_latents else []
            outputs = [response for latents in wanted for response in output_messages("latents", latents[None])]
            job.latents.clear()
            job.finish()  # its time includes the files
            # All that a client that stops reading can hold up.
            hold_only(sum(message.ByteSize() for message in (*files, *outputs)))
            for response in outputs:
                await caller.write(response)
            for file in files:
                for chunk in image_chunks(file):
                    await caller.write(RunResponse(image=chunk))
        job.report.timing.CopyFrom(job.timing(plan.stage))
        job.report.timing.queue_s += waited
        _record(job.report, plan)
        await caller.write(RunResponse(report=job.report))

    async def _denoise(
        self, plan: RunRequest, loras: LoraSelection, caller: Caller, place: float, hold_only: Callable[[int], None]
    ) -> DitJob:
        handoff = await self._receive(plan.upstream, caller) if plan.HasField("upstream") else None
        source = handoff or OwnPrefix(plan.dit.prompt, cast(SequenceModel, self._model), self._cache, loras)
        job = DitJob(plan.dit, source, self._model, plan.priority, loras)
        job.rank = place
        hold_only(memory_needed(plan.dit, source.lengths, [job.size], self._model))
        await self._follow(job, caller)
        job.report.cached_tokens = source.rows[0].reused if isinstance(source, OwnPrefix) else 0
        job.trace("denoise")
        if handoff:
            job.report.handoff_s = job.denoising_from - handoff.started_at
            metrics.HANDOFF_TIME.observe(job.report.handoff_s)
            tracing.phase("handoff", handoff.started_at, job.denoising_from)
        return job

    async def _follow(self, job: DitJob, caller: Caller) -> None:
        """Runs the job and sends its events. Previews are made beside it, from each image's newest draft."""
        drafts: dict[int, PreviewLatents] = {}

        async def send_previews() -> None:
            while drafts:
                await caller.write(RunResponse(preview=await self._pictures.preview(drafts.pop(next(iter(drafts))))))

        previews = asyncio.create_task(send_previews())
        try:
            with self.engine.submit(job) as events:
                async for event in events:
                    if isinstance(event, Progress):
                        await caller.write(RunResponse(progress=event))
                        continue
                    drafts[event.index] = event
                    if previews.done():
                        previews.result()
                        previews = asyncio.create_task(send_previews())
            await previews
        finally:
            previews.cancel()

    async def _receive(self, upstream: Upstream, caller: Caller) -> Handoff:
        """Keeps the upstream's state and relays its other events."""
        handoff = Handoff(self._model)
        handoff.add_tokens(Tokens(ids=upstream.plan.ar.replay))  # an earlier attempt wrote them
        async with self._upstreams.run(upstream, caller) as events:
            async for event in events:
                if isinstance(event, memoryview) or event.HasField("state"):
                    handoff.add_state(event)
                else:
                    handoff.add_tokens(event.tokens)
                    await caller.write(event)
        handoff.close(needs_state=upstream.plan.ar.emit_state or upstream.plan.HasField("encoder"))
        return handoff


def _record(report: Report, plan: RunRequest) -> None:
    metrics.QUEUE_WAIT.observe(report.timing.queue_s)
    metrics.PROMPT_TOKENS.inc(len(plan.dit.prompt.ids))
    metrics.CACHED_TOKENS.inc(report.cached_tokens)
    metrics.DENOISE_STEPS.inc(plan.dit.n * report.steps.total)
    metrics.SKIPPED_STEPS.inc(plan.dit.n * (report.steps.total - report.steps.computed))
    tracing.describe(steps=report.steps.total, steps_computed=report.steps.computed)
