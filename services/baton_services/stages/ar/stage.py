"""The AR stage's side of `Run`."""

from torch import Tensor

from baton.rpc.server import Caller
from baton.telemetry import metrics
from baton.v1.stage_pb2 import Report, RunRequest, RunResponse, Tokens
from baton_services.backends.checked import Backends
from baton_services.kv.row import LoraSelection
from baton_services.kv.store import KvStore
from baton_services.models.interfaces import SequenceModel
from baton_services.runtime.device import CoreShare
from baton_services.runtime.engine import Engine
from baton_services.runtime.fair_queue import share_of
from baton_services.stages.ar.backends import choose_backends
from baton_services.stages.ar.checks import context_tokens
from baton_services.stages.ar.job import ArJob
from baton_services.stages.ar.scheduler import Scheduler
from baton_services.stages.ar.sessions import SessionStore
from baton_services.stages.ar.upstream_input import PromptReader, extend_prompt
from baton_services.transfer import wire
from baton_services.transfer.tensors import output_messages
from baton_services.transfer.upstreams import Upstreams

# Sending a token wakes three processes, which take a core from the model. Tokens that leave together cost little more.
_CPU_WAKE_INTERVAL_S = 0.06


class ArStage:
    def __init__(
        self,
        model: SequenceModel,
        store: KvStore,
        max_batch: int,
        cores: CoreShare,
        upstreams: Upstreams,
        resume_seconds: float,
        backends: Backends,
        max_draft: int,
    ) -> None:
        self._model = model
        self._store = store
        self._upstreams = upstreams
        self._reader = PromptReader(model)
        self._sessions = SessionStore(store, resume_seconds)
        self.context_tokens = context_tokens(model, store.capacity)
        sample = choose_backends(model, store, max_batch, backends)
        scheduler = Scheduler(model, store, max_batch, self._sessions, sample, max_draft)
        self.engine = Engine[ArJob](scheduler.step, cores, model.device)
        if model.device.type == "cpu":
            self.engine.wake_interval_s = _CPU_WAKE_INTERVAL_S

    async def run(self, plan: RunRequest, loras: LoraSelection, caller: Caller) -> None:
        if plan.HasField("upstream"):
            handoff = await self._upstreams.receive(plan, self._reader, caller)
            extend_prompt(plan.ar.prompt, handoff.take())
        job = ArJob(plan.ar, self._model, self._store, plan.priority, loras, self._sessions)
        reported = False
        try:
            with self.engine.submit(job, share_of(plan)) as events:
                async for event in events:
                    if isinstance(event, Tokens) and not reported:
                        event.report.CopyFrom(_report(job, plan))
                        reported = True
                    await _send(event, plan.stage, caller)
        finally:  # a stop string ends the call early
            _record(job, plan)
        await caller.write(RunResponse(report=_report(job, plan)))


async def _send(event: Tokens | wire.NamedTensor | Tensor, stage: str, caller: Caller) -> None:
    if isinstance(event, Tokens):
        event.stage = stage
        metrics.GENERATED_TOKENS.inc(len(event.ids))
        await caller.write(RunResponse(tokens=event))
    elif isinstance(event, Tensor):
        for response in output_messages("hidden_states", event):
            await caller.write(response)
    else:
        await wire.send(event, caller)


def _record(job: ArJob, plan: RunRequest) -> None:
    job.trace("write")
    if job.steps_run:
        prompt_tokens = plan.ar.resume.length + len(plan.ar.prompt.ids)
        metrics.QUEUE_WAIT.observe(job.timing(plan.stage).queue_s)
        metrics.PROMPT_TOKENS.inc(prompt_tokens)
        metrics.CACHED_TOKENS.inc(min(job.rows[0].num_cached_tokens, prompt_tokens))


def _report(job: ArJob, plan: RunRequest) -> Report:
    return Report(timing=job.timing(plan.stage), truncated=job.truncated, cached_tokens=job.rows[0].num_cached_tokens)
