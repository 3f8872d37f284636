"""The encoder's side of `Run`."""

from typing import Any

from baton.rpc.server import Caller
from baton.telemetry import metrics
from baton.v1.stage_pb2 import Report, RunRequest, RunResponse
from baton_services.kv.row import LoraSelection
from baton_services.kv.store import PromptCache
from baton_services.models.interfaces import EncoderModel
from baton_services.runtime.device import CoreShare
from baton_services.runtime.engine import Engine
from baton_services.runtime.fair_queue import share_of
from baton_services.stages.encoder.job import EncoderJob, Scheduler
from baton_services.transfer import wire
from baton_services.transfer.upstreams import Upstreams


class EncoderStage:
    def __init__(
        self, model: EncoderModel, max_batch: int, cores: CoreShare, upstreams: Upstreams, cache: PromptCache | None
    ) -> None:
        self._model = model
        self._upstreams = upstreams
        self.context_tokens = model.context_length
        self.engine = Engine[EncoderJob](Scheduler(model, max_batch, cache).step, cores, model.device)

    async def run(self, plan: RunRequest, loras: LoraSelection, caller: Caller) -> None:
        handoff = await self._upstreams.receive(plan, self._model, caller)
        job = EncoderJob(plan.encoder, handoff, self._model, plan.priority, loras)
        await serve_job(self.engine, job, plan, caller)


async def serve_job(engine: Engine[Any], job: Any, plan: RunRequest, caller: Caller) -> None:
    """Runs an encoder's job, and sends its tensors and its report."""
    with engine.submit(job, share_of(plan)) as outputs:
        async for named in outputs:
            await wire.send(named, caller)
    job.trace("encode")
    report = Report(timing=job.timing(plan.stage), cached_tokens=job.cached_tokens)
    metrics.QUEUE_WAIT.observe(report.timing.queue_s)
    metrics.PROMPT_TOKENS.inc(len(plan.encoder.prompt.ids))
    metrics.CACHED_TOKENS.inc(job.cached_tokens)
    await caller.write(RunResponse(report=report))
