"""The AR stage's side of `Run`."""

from baton.channels import Caller
from baton.errors import invalid
from baton.v1.stage_pb2 import Report, RunRequest, RunResponse
from baton_services import state_wire
from baton_services.ar.checks import context_tokens
from baton_services.ar.job import ArJob
from baton_services.ar.scheduler import Scheduler
from baton_services.device import Cores
from baton_services.engine import Engine
from baton_services.kv.store import KvStore
from baton_services.models.interfaces import SequenceModel


class ArStage:
    def __init__(self, model: SequenceModel, store: KvStore, max_batch: int, cores: Cores) -> None:
        self._model = model
        self._store = store
        self.context_tokens = context_tokens(model, store.capacity)
        self.engine = Engine[ArJob](Scheduler(model, store, max_batch).step, cores)

    async def run(self, plan: RunRequest, caller: Caller) -> None:
        if plan.HasField("upstream"):
            raise invalid("upstream", "an AR stage takes none")
        job = ArJob(plan.ar, self._model, self._store, plan.priority)
        reported = False
        with self.engine.submit(job) as events:
            async for event in events:
                if isinstance(event, state_wire.State):
                    for response in state_wire.messages(event):
                        await caller.context.write(response)
                    continue
                if not reported:
                    event.report.CopyFrom(_report(job, plan))
                    reported = True
                await caller.context.write(RunResponse(tokens=event))
        await caller.context.write(RunResponse(report=_report(job, plan)))


def _report(job: ArJob, plan: RunRequest) -> Report:
    return Report(timing=job.timing(plan.stage), truncated=job.truncated, cached_tokens=job.rows[0].reused)
