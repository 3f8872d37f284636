"""One model behind the gateway: its prompter, its pipeline and its workers."""

import asyncio
import secrets
from collections.abc import Iterable
from dataclasses import replace

from baton.errors import BatonError, check_range, invalid, unusable
from baton.limits import MAX_TEXT_BYTES, RANGES
from baton.settings import ModelSettings
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import HIDDEN_ALL, ArWork, DitWork, InfoResponse, Resumption, RunRequest
from baton_gateway.adapters import scales_by_stage
from baton_gateway.prompts import Work, load_prompter
from baton_gateway.replicas import Replica
from baton_gateway.request import Request
from baton_gateway.step_caches import StepCaches

Scales = dict[str, dict[str, float]]  # by stage, then by adapter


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
            self._stages.append([Replica(stage, i, address, self._fingerprint) for i, address in enumerate(addresses)])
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
        adapters = {pair for info in ready for pair in info.adapters.items()}
        return len({info.weights_id for info in ready}) > 1 or any(len(s) > len(dict(s)) for s in (by_kind, adapters))

    @property
    def _identity(self) -> str:
        ready = (replica.info for replica in self._stages[-1] if not replica.problem)
        return next((f"{self._fingerprint}-{info.stage_weights_id}" for info in ready), "")

    @property
    def _reader(self) -> InfoResponse:
        """A worker of the stage that reads the prompt."""
        return next((replica.info for replica in self._stages[0] if not replica.problem), InfoResponse())

    @property
    def _adapters(self) -> dict[str, set[str]]:
        """For each stage, those that all its ready workers hold."""
        held = {stage[0].stage.id: [set(r.info.adapters) for r in stage if not r.problem] for stage in self._stages}
        return {stage: set.intersection(*names or [set()]) for stage, names in held.items()}

    @property
    def least_room(self) -> int:
        """The requests that the smallest worker takes at once."""
        return min((r.info.max_batch + r.info.max_queue for r in self._replicas if not r.problem), default=1)

    @property
    def context_tokens(self) -> int:
        return min((replica.info.context_tokens for replica in self._replicas if not replica.problem), default=0)

    def check_task(self, task: str, field: str) -> None:
        if task not in (tasks := self.prompter.tasks):
            raise invalid(field, f"model {self.alias!r} does not do the task {task}; its tasks are {', '.join(tasks)}")

    def check_ids(self, field: str, ids: list[int]) -> None:
        for extreme in (min(ids, default=0), max(ids, default=0)):
            check_range(field, extreme, 0, self._reader.vocabulary - 1)

    def scales(self, adapters: Iterable[pb.AdapterChoice]) -> Scales:
        if adapters:
            self.check_ready()
        return scales_by_stage(adapters, self._adapters)

    def work(self, request: Request, scales: Scales) -> Work:
        """It may take a while, and any thread may call it."""
        self._check_prompt(request)
        work, context = self._work(request, scales), self.context_tokens
        if work.ar and request.hidden_states:
            work.ar.hidden = HIDDEN_ALL
        if work.ar and request.resumable:
            work.ar.hold_as = secrets.token_hex(16)
        if work.ar and request.resume:
            work.ar.resume.CopyFrom(Resumption(name=request.resume.name, length=request.resume.length))
        if 0 < context < work.prompt_tokens + (work.dit is None):  # here, since its ids may not even fit in a message
            problem = f"makes {work.prompt_tokens} tokens with the template; the limit is {context} with the output"
            raise invalid(request.longest_field(work.prompt_tokens), problem)
        return work

    def _check_prompt(self, request: Request) -> None:
        if request.field == "messages":
            self.check_task("chat", "messages")
        if request.has_images:
            self.check_task("edit" if self.pipeline.draws else "describe", "images")
        if isinstance(content := request.turns[0].content, str):
            return
        self.check_ready()
        if isinstance(content, list):
            return self.check_ids(request.field, content)
        if not (width := self._reader.embedding_width):
            raise invalid(request.field, f"model {self.alias!r} reads token ids in its layers, so it takes none")
        if content.shape[1] != width:
            raise invalid(request.field, f"has the width {content.shape[1]}, and this model's is {width}")

    def check_ready(self) -> None:
        if problem := self.problem:
            raise BatonError(problem.code, str(problem))  # a copy, or the stored one would collect tracebacks

    def _work(self, request: Request, scales: Scales) -> Work:
        if self._step_caches is None:
            return self.prompter.work(request)
        self.check_ready()  # only a worker knows which weights the model has
        choice = self._step_caches.choose(request, self._identity)
        steps = request.steps or (choice.config.num_inference_steps if choice.config else None)
        work = self.prompter.work(replace(request, steps=steps))
        if choice.config and work.dit:
            work.dit.cache_backend = choice.config.backend
            work.dit.cache_config.update(choice.config.model_dump(exclude_unset=True))
            changed_by = "these sigmas" * ("sigmas" in work.dit.additional_information)
            changed_by = "adapters" if any(scales.values()) else changed_by
            work = replace(work, notices=work.notices + choice.notices(work.dit.steps, changed_by))
        return work

    async def refresh(self) -> None:
        await asyncio.gather(*(replica.refresh() for replica in self._replicas))

    def route(self, rank: int | None, field: str = "data_parallel_rank") -> list[Replica]:
        """A replica of each stage, upstream first: the one of this rank, or else the least busy."""
        if rank is not None:
            check_range(field, rank, 0, max(map(len, self._stages)) - 1)
        self.check_ready()
        if rank is None:
            return [min((r for r in stage if not r.problem), key=lambda r: r.in_flight) for stage in self._stages]
        route = [stage[rank % len(stage)] for stage in self._stages]
        if problem := next((replica.problem for replica in route if replica.problem), None):
            raise BatonError(problem.code, f"{field} pins the request to replica {rank}, and there {problem}")
        return route

    def plan(
        self, ar: ArWork | None, dit: DitWork | None, route: list[Replica], priority: int, scales: Scales
    ) -> RunRequest:
        """The last stage's work, with the plan of the stage before it nested inside."""
        plan = inner = RunRequest()
        for replica in reversed(route):  # filled in place, since nesting a finished plan would copy its tensors again
            if replica is not route[-1]:
                inner.upstream.address = replica.address
                inner = inner.upstream.plan
            inner.stage, inner.fingerprint, inner.priority = replica.stage.id, self._fingerprint, priority
            inner.adapters.update(scales[replica.stage.id])
            getattr(inner, replica.stage.kind).CopyFrom({"ar": ar, "dit": dit}[replica.stage.kind])
        return plan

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
            adapters=sorted(set().union(*self._adapters.values())),
            limits=pb.Limits(
                context_tokens=self.context_tokens,
                text_bytes=MAX_TEXT_BYTES,
                steps=steps,
                sizes=sizes,
                vocabulary=self._reader.vocabulary,
                embedding_width=self._reader.embedding_width,
            ),
        )
