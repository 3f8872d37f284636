"""The AR stage's side of `Run`."""

import asyncio
from collections.abc import Iterable

from torch import Tensor

from baton.errors import invalid
from baton.rpc.server import Caller
from baton.telemetry import metrics
from baton.v1.stage_pb2 import Report, RunRequest, RunResponse, Tokens
from baton_services.kv.row import LoraSelection
from baton_services.kv.store import KvStore
from baton_services.models.interfaces import SequenceModel
from baton_services.runtime.device import CoreShare
from baton_services.runtime.engine import Engine
from baton_services.stages.ar.checks import context_tokens
from baton_services.stages.ar.job import ArJob
from baton_services.stages.ar.scheduler import Scheduler
from baton_services.stages.ar.sessions import SessionStore
from baton_services.transfer import wire
from baton_services.transfer.tensors import output_messages


class ArStage:
    def __init__(
        self, model: SequenceModel, store: KvStore, max_batch: int, cores: CoreShare, resume_seconds: float
    ) -> None:
        self._model = model
        self._store = store
        self._sessions = SessionStore(store, resume_seconds)
        self.context_tokens = context_tokens(model, store.capacity)
        self.engine = Engine[ArJob](Scheduler(model, store, max_batch, self._sessions).step, cores, model.device)

    async def run(self, plan: RunRequest, loras: LoraSelection, caller: Caller) -> None:
        if plan.HasField("upstream"):
            raise invalid("upstream", "an AR stage takes none")
        job = ArJob(plan.ar, self._model, self._store, plan.priority, loras, self._sessions)
        reported = False
        try:
            with self.engine.submit(job) as events:
                async for event in events:
                    if isinstance(event, Tokens) and not reported:
                        event.report.CopyFrom(_report(job, plan))
                        reported = True
                    if isinstance(event, wire.State) and event.wait:
                        await asyncio.to_thread(event.wait)
                    for response in _messages(event):
                        await caller.write(response)
        finally:  # a stop string ends the call early
            _record(job, plan)
        await caller.write(RunResponse(report=_report(job, plan)))


def _messages(event: Tokens | wire.State | Tensor) -> Iterable[wire.Message]:
    if isinstance(event, Tokens):
        metrics.GENERATED_TOKENS.inc(len(event.ids))
        return [RunResponse(tokens=event)]
    if isinstance(event, Tensor):
        return output_messages("hidden_states", event)
    metrics.HANDOFF_BYTES.inc(len(event.tensor.data))
    return wire.messages(event)


def _record(job: ArJob, plan: RunRequest) -> None:
    job.trace("write")
    if job.steps_run:
        prompt_tokens = plan.ar.resume.length + len(plan.ar.prompt.ids)
        metrics.QUEUE_WAIT.observe(job.timing(plan.stage).queue_s)
        metrics.PROMPT_TOKENS.inc(prompt_tokens)
        metrics.CACHED_TOKENS.inc(min(job.rows[0].reused, prompt_tokens))


def _report(job: ArJob, plan: RunRequest) -> Report:
    return Report(timing=job.timing(plan.stage), truncated=job.truncated, cached_tokens=job.rows[0].reused)
