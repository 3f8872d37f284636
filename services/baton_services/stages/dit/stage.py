"""The DiT stage's side of `Run`: wait for memory, gather the upstream's tensors, denoise, send the pictures."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, cast

from baton.errors import unusable
from baton.fairness.share import Share
from baton.rpc.server import Caller
from baton.telemetry import metrics, tracing
from baton.v1.gateway_pb2 import Progress
from baton.v1.stage_pb2 import DitWork, Report, RunRequest, RunResponse
from baton_services.kv.row import LoraSelection
from baton_services.kv.store import PromptCache
from baton_services.models.interfaces import SequenceModel
from baton_services.runtime.device import CoreShare
from baton_services.runtime.engine import Engine
from baton_services.runtime.fair_queue import share_of, sort_key_for
from baton_services.stages.dit.admission import MemoryBudget
from baton_services.stages.dit.checks import check_work, longest_prefixes, memory_needed
from baton_services.stages.dit.job import DitJob, PreviewLatents, length_class
from baton_services.stages.dit.journal import JournalSender
from baton_services.stages.dit.lookahead import Lookahead
from baton_services.stages.dit.own_prefix import OwnPrefix
from baton_services.stages.dit.pictures import PictureEncoder, image_chunks
from baton_services.stages.dit.runner import Runner
from baton_services.stages.dit.scheduler import Scheduler
from baton_services.transfer import wire
from baton_services.transfer.tensors import output_messages
from baton_services.transfer.upstreams import Upstreams


class DitStage:
    def __init__(
        self,
        runner: Runner,
        max_batch: int,
        cores: CoreShare,
        upstreams: Upstreams,
        *,
        own_prefix: bool,
        cache: PromptCache | None,
        memory: int,
    ) -> None:
        self._runner = runner
        self._own_prefix = own_prefix
        self._cache = cache
        self._memory = MemoryBudget(memory)
        self._lookahead = Lookahead(max_batch)
        self._pictures = PictureEncoder(runner, cores)
        self._upstreams = upstreams
        self.context_tokens = runner.model.context_length
        self.engine = Engine[DitJob](Scheduler(runner, max_batch).step, cores, runner.model.device)

    async def run(self, plan: RunRequest, loras: LoraSelection, caller: Caller) -> None:
        check_work(plan.dit, self._runner)
        has_inputs = plan.HasField("upstream") or plan.dit.values or not self._runner.model.reads
        if not self._own_prefix and (plan.dit.HasField("prompt") or not has_inputs):
            raise unusable(f"stage {plan.stage!r} has no upstream, so its worker must be started with --own-prefix")
        arrived, sort_key = time.perf_counter(), sort_key_for(plan.priority)
        max_bytes = memory_needed(plan.dit, longest_prefixes(plan, self._runner), plan.dit.sizes, self._runner)
        share = share_of(plan)
        async with self._memory.reserve(max_bytes, sort_key, share, length_class(plan.dit)) as shrink_to:
            async with self._lookahead.near_front(plan, sort_key):
                waited = time.perf_counter() - arrived
                tracing.phase("admission", arrived, arrived + waited)
                job = await self._denoise(plan, loras, caller, sort_key, shrink_to)
            denoised = time.perf_counter()
            pictures = [] if plan.dit.emit_trajectory or plan.dit.send else job.results
            files = [await self._pictures.file(result, plan.dit, share) for result in pictures]
            tracing.phase("decode", denoised, time.perf_counter())
            outputs = _outputs(plan.dit, job.results)
            if plan.dit.send:
                await wire.send(await asyncio.to_thread(_undecoded, job.results, self._runner), caller)
            job.results.clear()
            job.finish()  # its time includes the files
            # From here on, a client that stops reading holds only the memory of these messages.
            shrink_to(sum(message.ByteSize() for message in (*files, *outputs)))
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
        self, plan: RunRequest, loras: LoraSelection, caller: Caller, sort_key: float, shrink_to: Callable[[int], None]
    ) -> DitJob:
        model, prefix = self._runner.model, None
        handoff = await self._upstreams.receive(plan, model, caller)
        if self._own_prefix and not plan.HasField("upstream"):
            prefix = OwnPrefix(plan.dit.prompt, cast(SequenceModel, model), self._cache, loras)
        job = DitJob(plan.dit, handoff, self._runner, plan.priority, loras, prefix)
        job.sort_key = sort_key
        shrink_to(memory_needed(plan.dit, (prefix or handoff).lengths, [job.size], self._runner))
        await self._run_job(job, share_of(plan), caller)
        job.report.cached_tokens = prefix.rows[0].num_cached_tokens if prefix else 0
        job.trace("denoise")
        if plan.HasField("upstream"):
            job.report.handoff_s = job.denoising_from - handoff.started_at
            metrics.HANDOFF_TIME.observe(job.report.handoff_s)
            tracing.phase("handoff", handoff.started_at, job.denoising_from)
        return job

    async def _run_job(self, job: DitJob, share: Share, caller: Caller) -> None:
        """Runs the job and sends its events. Previews are made beside it, from each image's newest latents."""
        pending: dict[int, PreviewLatents] = {}
        journal = JournalSender(caller, self._runner.model)

        async def send_previews() -> None:
            while pending:
                preview = await self._pictures.preview(pending.pop(next(iter(pending))), share)
                await caller.write(RunResponse(preview=preview))

        previews = asyncio.create_task(send_previews())
        try:
            with self.engine.submit(job, share) as events:
                async for event in events:
                    if isinstance(event, Progress):
                        await caller.write(RunResponse(progress=event))
                        continue
                    if isinstance(event, list):
                        await journal.send(event)
                        continue
                    pending[event.index] = event
                    if previews.done():
                        previews.result()
                        previews = asyncio.create_task(send_previews())
            await previews
        finally:
            previews.cancel()


def _undecoded(videos: list[Any], runner: Runner) -> wire.NamedTensor:
    from baton_services.stages.dit.vae_stage import as_tensor  # it imports diffusers

    return as_tensor(videos, runner.model)


def _outputs(work: DitWork, results: list[Any]) -> list[RunResponse]:
    tensors = [("latents", latents[None]) for latents in results] if work.emit_latents else []
    if work.emit_trajectory:
        tensors += results[0].outputs().items()
    return [response for name, tensor in tensors for response in output_messages(name, tensor)]


def _record(report: Report, plan: RunRequest) -> None:
    metrics.QUEUE_WAIT.observe(report.timing.queue_s)
    metrics.PROMPT_TOKENS.inc(len(plan.dit.prompt.ids))
    metrics.CACHED_TOKENS.inc(report.cached_tokens)
    metrics.DENOISE_STEPS.inc(plan.dit.n * report.steps.total)
    metrics.SKIPPED_STEPS.inc(plan.dit.n * (report.steps.total - report.steps.computed))
    tracing.describe(steps=report.steps.total, steps_computed=report.steps.computed)
