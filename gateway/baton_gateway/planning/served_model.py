"""One model behind the gateway: what it can do, and a request's plan for it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from baton.config.checkpoint import Checkpoint
from baton.config.limits import MAX_TEXT_BYTES, RANGES
from baton.config.settings import GatewaySettings
from baton.config.topology import Pipeline
from baton.errors import check_range, invalid
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import HIDDEN_ALL, InfoResponse, Prompt, Resumption, RunRequest
from baton_gateway.planning.adapters import scales_by_stage
from baton_gateway.planning.families import NoTrueCfg, Work, load_prompter
from baton_gateway.planning.request import Request
from baton_gateway.planning.step_caches import StepCaches
from baton_gateway.routing.failover import Message, Route
from baton_gateway.routing.fleet import Fleet, RouteHints

Scales = dict[str, dict[str, float]]  # by stage, then by adapter


class ServedModel:
    def __init__(self, alias: str, settings: GatewaySettings, checkpoint: Checkpoint, pipeline: Pipeline) -> None:
        self.alias = alias
        writing, self.pipeline = pipeline.split()
        self.writer: ServedModel | None = None
        if writing:
            self.writer = ServedModel(alias, settings, Checkpoint(writing.stages[0].model), writing)
        self.prompter = load_prompter(checkpoint, self.pipeline)
        self.fleet = Fleet(alias, self.pipeline, checkpoint.fingerprint, settings)
        self._fingerprint, self._silence_s = checkpoint.fingerprint, settings.worker_timeout
        self._step_caches = StepCaches(settings.models[alias], checkpoint) if self.pipeline.draws else None

    @property
    def fleets(self) -> list[Fleet]:
        """With that of the model that rewrites its prompts."""
        return [self.writer.fleet, self.fleet] if self.writer else [self.fleet]

    @property
    def tasks(self) -> list[str]:
        own = self.prompter.tasks
        return [*own, "chat"] if self.writer and "chat" in self.writer.prompter.tasks and "chat" not in own else own

    @property
    def _infos(self) -> list[InfoResponse]:
        return [info for pool in self.fleet.pools for info in pool.infos]

    @property
    def _identity(self) -> str:
        return next((f"{self._fingerprint}-{info.stage_weights_id}" for info in self.fleet.pools[-1].infos), "")

    @property
    def _reader(self) -> InfoResponse:
        """A worker of the stage that reads the prompt."""
        return next(iter(self.fleet.pools[0].infos), InfoResponse())

    @property
    def _adapters(self) -> dict[str, set[str]]:
        """For each stage, those that all its ready workers hold."""
        held = {pool.stage.id: [set(info.adapters) for info in pool.infos] for pool in self.fleet.pools}
        return {stage: set.intersection(*names or [set()]) for stage, names in held.items()}

    @property
    def least_room(self) -> int:
        """The requests that the smallest worker takes at once."""
        return min((info.max_batch + info.max_queue for info in self._infos), default=1)

    @property
    def context_tokens(self) -> int:
        return min((info.context_tokens for info in self._infos), default=0)

    def check_task(self, task: str, field: str) -> None:
        if task not in (tasks := self.prompter.tasks):
            raise invalid(field, f"model {self.alias!r} does not do the task {task}; its tasks are {', '.join(tasks)}")

    def check_ids(self, field: str, ids: list[int]) -> None:
        for extreme in (min(ids, default=0), max(ids, default=0)):
            check_range(field, extreme, 0, self._reader.vocabulary - 1)

    def scales(self, adapters: Iterable[pb.AdapterChoice]) -> Scales:
        if adapters:
            self.fleet.check_known()
        return scales_by_stage(adapters, self._adapters)

    def work(self, request: Request, scales: Scales) -> Work:
        """It may take a while, and any thread may call it."""
        self._check_prompt(request)
        work, context = self._leniently(request, scales), self.context_tokens
        if work.ar and request.hidden_states:
            work.ar.hidden = HIDDEN_ALL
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
        self.fleet.check_known()
        if isinstance(content, list):
            return self.check_ids(request.field, content)
        if not (width := self._reader.embedding_width):
            raise invalid(request.field, f"model {self.alias!r} reads token ids in its layers, so it takes none")
        if content.shape[1] != width:
            raise invalid(request.field, f"has the width {content.shape[1]}, and this model's is {width}")

    def _leniently(self, request: Request, scales: Scales) -> Work:
        """vLLM-Omni's clients send these two whatever the model, so over HTTP each costs only a notice."""
        if (name := request.template.system_name) not in (None, *self.prompter.system_names):
            request = replace(request, template=replace(request.template, system_name=None))
            notice = f"This model has no system prompt named {name}, so it goes by its own default."
        else:
            try:
                return self._work(request, scales)
            except NoTrueCfg:
                if not request.template.lenient:
                    raise
            request = replace(request, true_cfg_scale=None)
            notice = "This model has one scale of guidance, guidance_scale, so true_cfg_scale has no effect."
        work = self._leniently(request, scales)
        return replace(work, notices=(*work.notices, notice))

    def _work(self, request: Request, scales: Scales) -> Work:
        if self._step_caches is None:
            return self.prompter.work(request)
        self.fleet.check_known()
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

    def hints(self, message: Message, prompt: Prompt, scales: Scales) -> RouteHints:
        prefix = self.fleet.prefix(prompt, scales[self.pipeline.chain[0].id])
        return RouteHints(prefix, message.data_parallel_rank if message.HasField("data_parallel_rank") else None)

    def plan(self, works: Mapping[str, Any], route: Route, priority: int, scales: Scales) -> RunRequest:
        """The last stage's work, with the plan of the stage before it nested inside. `works` are by kind."""
        plan = inner = RunRequest()
        # Filled in place, since nesting a finished plan would copy its tensors again.
        for stage, replica in reversed(route.replicas.items()):
            if replica is not route.last:
                inner.upstream.address, inner.upstream.server_name = replica.address, replica.server_name
                inner = inner.upstream.plan
            inner.stage, inner.fingerprint, inner.priority = stage, self._fingerprint, priority
            inner.silence_s, inner.retry = self._silence_s, route.retries > 0
            inner.adapters.update(scales[stage])
            getattr(inner, replica.stage.kind).CopyFrom(works[replica.stage.kind])
        return plan

    def describe(self) -> pb.Model:
        sizes = [f"{width}x{height}" for width, height in self.prompter.sizes]
        steps = int(RANGES["steps"][1]) if self.pipeline.draws else 0
        return pb.Model(
            alias=self.alias,
            pipeline=self.pipeline.name,
            ready=not any(fleet.problem for fleet in self.fleets),
            replicas=[replica for fleet in self.fleets for pool in fleet.pools for replica in pool.describe()],
            identity=self._identity,
            tasks=self.tasks,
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
