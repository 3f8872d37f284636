"""The AR stage: its step, and its side of `Run`."""

from baton.channels import Caller
from baton.errors import invalid
from baton.v1.stage_pb2 import Report, RunRequest, RunResponse
from baton_services import state_wire
from baton_services.ar.job import ArJob
from baton_services.device import Cores
from baton_services.engine import Engine
from baton_services.models.interfaces import ArModel
from baton_services.sequences import extend


def step(model: ArModel, jobs: list[ArJob]) -> None:
    """One forward pass for all the jobs, whether they prefill or decode."""
    hidden = extend(model, [job.sequence for job in jobs])
    if picking := [i for i, job in enumerate(jobs) if job.wants_logits]:
        for i, logits in zip(picking, model.logits(hidden[picking]), strict=True):
            jobs[i].pick(logits)
    for job in jobs:
        if not job.finished:
            job.emit()


class ArStage:
    def __init__(self, model: ArModel, max_batch: int | None, cores: Cores) -> None:
        self._model = model
        self.max_batch = max_batch or 32
        self.engine = Engine[ArJob](lambda jobs: step(model, jobs), self.max_batch, cores)

    async def run(self, plan: RunRequest, caller: Caller) -> None:
        if plan.HasField("upstream"):
            raise invalid("upstream", "an AR stage takes none")
        job = ArJob(plan.ar, self._model)
        with self.engine.submit(job) as events:
            async for event in events:
                if isinstance(event, state_wire.State):
                    for response in state_wire.messages(event):
                        await caller.context.write(response)
                else:
                    await caller.context.write(RunResponse(tokens=event))
        await caller.context.write(RunResponse(report=Report(timing=job.timing(plan.stage), truncated=job.truncated)))
