"""One model behind the gateway: its prompter, its pipeline and its workers."""

import asyncio
from dataclasses import replace

from baton.errors import BatonError, invalid, unusable
from baton.limits import MAX_TEXT_BYTES, RANGES
from baton.settings import ModelSettings
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import RunRequest, Upstream
from baton_gateway.prompts import Work, load_prompter
from baton_gateway.replicas import Replica
from baton_gateway.request import Request
from baton_gateway.step_caches import StepCaches


class ServedModel:
    def __init__(self, alias: str, settings: ModelSettings) -> None:
        self.alias = alias
        checkpoint, self.pipeline = settings.open()
        self.prompter = load_prompter(checkpoint, self.pipeline)
        self._fingerprint = checkpoint.fingerprint
        self._step_caches = StepCaches(settings, checkpoint) if self.pipeline.draws else None
        self._stages: list[list[Replica]] = []  # upstream first
        for stage in self.pipeline.chain:
            if stage.id not in settings.stages or not settings.stages[stage.id].addresses:
                raise unusable(
                    f"stage {stage.id!r} of model {alias!r} has no address; give --worker {stage.id}=HOST:PORT"
                )
            addresses = settings.stages[stage.id].addresses
            self._stages.append([Replica(stage, address, self._fingerprint) for address in addresses])
        self._replicas = [replica for stage in self._stages for replica in stage]

    @property
    def problem(self) -> BatonError | None:
        """Why no request can run now."""
        for stage in self._stages:
            if all(replica.problem for replica in stage):
                return stage[0].problem
        if self._weights_differ:
            return unusable(f"the workers of model {self.alias!r} hold different weights")
        return None

    @property
    def _weights_differ(self) -> bool:
        ready = [replica.info for replica in self._replicas if not replica.problem]
        by_kind = {(info.kind, info.stage_weights_id) for info in ready}
        return len({info.weights_id for info in ready}) > 1 or len(by_kind) > len(dict(by_kind))

    @property
    def _identity(self) -> str:
        ready = (replica.info for replica in self._stages[-1] if not replica.problem)
        return next((f"{self._fingerprint}-{info.stage_weights_id}" for info in ready), "")

    @property
    def _context_tokens(self) -> int:
        return min((replica.info.context_tokens for replica in self._replicas if not replica.problem), default=0)

    def work(self, request: Request) -> Work:
        """It may take a while, and any thread may call it."""
        if request.field == "messages" and "chat" not in self.prompter.tasks:
            raise invalid("messages", f"model {self.alias!r} has no chat template, so give it a prompt")
        work, context = self._work(request), self._context_tokens
        if 0 < context < work.prompt_tokens + (work.dit is None):  # here, since its ids may not even fit in a message
            problem = f"makes {work.prompt_tokens} tokens with the template; the limit is {context} with the output"
            raise invalid(request.longest_field, problem)
        return work

    def _check_ready(self) -> None:
        if problem := self.problem:
            raise BatonError(problem.code, str(problem))  # a copy, or the stored one would collect tracebacks

    def _work(self, request: Request) -> Work:
        if self._step_caches is None:
            return self.prompter.work(request)
        self._check_ready()  # only a worker knows which weights the model has
        choice = self._step_caches.choose(request, self._identity)
        steps = request.steps or (choice.config.num_inference_steps if choice.config else None)
        work = self.prompter.work(replace(request, steps=steps))
        if choice.config and work.dit:
            work.dit.cache_backend = choice.config.backend
            work.dit.cache_config.update(choice.config.model_dump(exclude_unset=True))
            work = replace(work, notices=work.notices + choice.notices(work.dit.steps))
        return work

    async def refresh(self) -> None:
        await asyncio.gather(*(replica.refresh() for replica in self._replicas))

    def route(self) -> list[Replica]:
        """The least busy ready replica of each stage, upstream first."""
        self._check_ready()
        return [min((r for r in stage if not r.problem), key=lambda r: r.in_flight) for stage in self._stages]

    def plan(self, work: Work, route: list[Replica], priority: int) -> RunRequest:
        """The last stage's work, with the plan of the stage before it nested inside."""
        *before, last = route
        return RunRequest(
            stage=last.stage.id,
            fingerprint=self._fingerprint,
            priority=priority,
            ar=work.ar if last.stage.kind == "ar" else None,
            dit=work.dit if last.stage.kind == "dit" else None,
            upstream=Upstream(address=before[-1].address, plan=self.plan(work, before, priority)) if before else None,
        )

    def describe(self) -> pb.Model:
        replicas = [replica.describe() for replica in self._replicas]
        if self._weights_differ:
            for replica in replicas:
                replica.ready, replica.problem = False, replica.problem or str(self.problem)
        sizes = [f"{width}x{height}" for width, height in self.prompter.sizes]
        steps = int(RANGES["steps"][1]) if sizes else 0
        return pb.Model(
            alias=self.alias,
            pipeline=self.pipeline.name,
            ready=not self.problem,
            replicas=replicas,
            identity=self._identity,
            tasks=self.prompter.tasks,
            limits=pb.Limits(context_tokens=self._context_tokens, text_bytes=MAX_TEXT_BYTES, steps=steps, sizes=sizes),
        )
