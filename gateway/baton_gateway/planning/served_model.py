"""One model behind the gateway: what it can do, and a request's plan for it."""

from collections.abc import Iterable
from dataclasses import replace

from baton.config.checkpoint import Checkpoint
from baton.config.families import detect_family
from baton.config.limits import MAX_TEXT_BYTES
from baton.config.options import range_of
from baton.config.pipeline_tasks import controlnets_of, described_options
from baton.config.settings import GatewaySettings
from baton.config.topology import VAE_BRIDGE, Pipeline
from baton.errors import check_range, invalid
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import HIDDEN_ALL, DitInfo, InfoResponse, Prompt, Resumption
from baton_gateway.planning.adapters import offered_adapters, scales_by_stage
from baton_gateway.planning.defaults import Defaults
from baton_gateway.planning.denoising import Denoising
from baton_gateway.planning.edits import task_of
from baton_gateway.planning.families import NoTrueCfg, Work, load_prompter
from baton_gateway.planning.plan import Planner, Scales
from baton_gateway.planning.request import Request
from baton_gateway.planning.special_tokens import SpecialTokens
from baton_gateway.routing.failover import Message
from baton_gateway.routing.fleet import Fleet, RouteHints
from baton_gateway.routing.replicas import capacity_of
from baton_gateway.safeguards.filters import Filters


class ServedModel:
    def __init__(self, alias: str, settings: GatewaySettings, checkpoint: Checkpoint, pipeline: Pipeline) -> None:
        self.alias = alias
        writing, self.pipeline = pipeline.split()
        self.writer: ServedModel | None = None
        if writing:
            self.writer = ServedModel(alias, settings, Checkpoint(writing.stages[0].model), writing)
        self._family = family = detect_family(checkpoint)
        self.planner = Planner(family, self.pipeline, checkpoint.fingerprint, settings.worker_timeout)
        self.defaults = Defaults(settings.models[alias].defaults)
        self.fleet = Fleet(alias, family, self.pipeline, checkpoint, settings)
        self._fingerprint, self._has_parts = checkpoint.fingerprint, checkpoint.has_parts
        self.prompter = load_prompter(checkpoint, self.pipeline)  # after the hashes, which name a Git LFS pointer
        self._special_tokens = SpecialTokens(self.prompter)
        self._denoising = Denoising(settings.models[alias], checkpoint, self.prompter) if self.pipeline.draws else None
        self._is_stock = family.name == "stock"
        filters = settings.filters + settings.models[alias].filters
        self.filters = Filters(filters, checkpoint.fingerprint, settings.worker_timeout, self.pipeline.draws)
        self.stage_kinds = {own.id: "vae" if own.bridge == VAE_BRIDGE else own.kind for own in pipeline.stages}

    @property
    def fleets(self) -> list[Fleet]:
        """This model's fleet, after that of the model that rewrites its prompts, if there is one."""
        return [self.writer.fleet, self.fleet] if self.writer else [self.fleet]

    @property
    def tasks(self) -> list[str]:
        own = self._own_tasks
        if self.writer and "chat" in self.writer.prompter.tasks and "chat" not in own:
            return [*own, "chat"]
        return own

    @property
    def _own_tasks(self) -> list[str]:
        return self.prompter.tasks_with(self._dit_info)

    @property
    def _infos(self) -> list[InfoResponse]:
        return [info for pool in self.fleet.pools for info in pool.infos]

    @property
    def identity(self) -> str:
        return next((f"{self._fingerprint}-{info.stage_weights_id}" for info in self.fleet.main_pool.infos), "")

    @property
    def _dit_info(self) -> DitInfo:
        return next(iter(self.fleet.main_pool.infos), InfoResponse()).dit

    @property
    def _reader(self) -> InfoResponse:
        """The info of a worker of the stage that reads the prompt."""
        return next(iter(self.fleet.pools[0].infos), InfoResponse())

    @property
    def _infos_by_stage(self) -> dict[str, list[InfoResponse]]:
        return {pool.stage.id: pool.infos for pool in self.fleet.pools}

    @property
    def _features(self) -> list[str]:
        """A hand-written family has stages whenever its pipeline has. A stock pipeline's worker has tried that."""
        stages = ["stages"] if len(self.pipeline.stages) > 1 and self.pipeline.draws and not self._is_stock else []
        return [*stages, *self._dit_info.features]

    @property
    def min_capacity(self) -> int:
        """How many requests the smallest worker takes at once, running and waiting."""
        return min(map(capacity_of, self._infos), default=1)

    @property
    def context_tokens(self) -> int:
        return min((info.context_tokens for info in self._infos), default=0)

    def check_task(self, task: str, field: str) -> None:
        if task not in (tasks := self._own_tasks):
            raise invalid(field, f"model {self.alias!r} does not do the task {task}; its tasks are {', '.join(tasks)}")

    def check_ids(self, field: str, ids: list[int]) -> None:
        for extreme in (min(ids, default=0), max(ids, default=0)):
            check_range(field, extreme, 0, self._reader.vocabulary - 1)

    def scales(self, adapters: Iterable[pb.AdapterChoice]) -> Scales:
        if adapters:
            self.fleet.check_known()
        return scales_by_stage(adapters, self._infos_by_stage)

    def work(self, request: Request, scales: Scales) -> Work:
        """Turns a request into each stage's work. It may be slow, and it is thread-safe."""
        self._check_prompt(request)
        work = self._work_with_fallbacks(request, scales)
        context = self.context_tokens
        self.planner.connect(work.stages)
        if work.ar and request.hidden_states:
            work.ar.hidden = HIDDEN_ALL
        if work.ar and request.resume:
            work.ar.resume.CopyFrom(Resumption(name=request.resume.name, length=request.resume.length))
        min_output = 1 if work.dit is None else 0
        if 0 < context < work.prompt_tokens + min_output:  # checked here, since the ids may not even fit in a message
            problem = f"makes {work.prompt_tokens} tokens with the template; the limit is {context} with the output"
            raise invalid(request.longest_field(work.prompt_tokens), problem)
        return work

    def _check_prompt(self, request: Request) -> None:
        is_empty = request.field == "prompt" and not request.options.get("prompt", "").strip()
        may_be_empty = "mask" in request.options or (self._is_stock and request.files)
        if self._family.takes_prompt and is_empty and not may_be_empty:
            raise invalid("prompt", "is empty")
        if self._is_stock:  # its workers say what it takes, and its prompter checks that
            return
        if request.field == "messages":
            self.check_task("chat", "messages")
        self._check_pictures(request)
        if isinstance(content := request.turns[0].content, str):
            return
        self.fleet.check_known()
        if isinstance(content, list):
            return self.check_ids(request.field, content)
        if not (width := self._reader.embedding_width):
            raise invalid(request.field, f"model {self.alias!r} reads token ids in its layers, so it takes none")
        if content.shape[1] != width:
            raise invalid(request.field, f"has the width {content.shape[1]}, and this model's is {width}")

    def _check_pictures(self, request: Request) -> None:
        if request.has_images:
            self.check_task(*task_of(request, self._own_tasks) if self.pipeline.draws else ("describe", "images"))
        for field, remedy in (("control", "--controlnet NAME=SOURCE"), ("options", "--pipeline stock")):
            if request.options.get(field):
                advice = f"; serve it with {remedy}" if self._has_parts else ""
                raise invalid(field, f"is for a stock pipeline, and model {self.alias!r} does not run as one{advice}")

    def _work_with_fallbacks(self, request: Request, scales: Scales) -> Work:
        """Builds the work, and drops an unknown system prompt name or an unsupported true_cfg_scale with a notice.

        vLLM-Omni's clients send these two whatever the model, so over HTTP they are not errors.
        """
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
        work = self._work_with_fallbacks(request, scales)
        return replace(work, notices=(*work.notices, notice))

    def _work(self, request: Request, scales: Scales) -> Work:
        if self._denoising is None:
            work = self.prompter.work(self._special_tokens.parse(request))
            return replace(work, notices=work.notices + self._special_tokens.notices(request))
        self.fleet.check_known()
        return self._denoising.work(replace(request, dit_info=self._dit_info), self.identity, any(scales.values()))

    def route_hints(self, message: Message, prompt: Prompt, scales: Scales) -> RouteHints:
        prefix = self.fleet.prefix(prompt, scales[self.pipeline.chain[0].id])
        return RouteHints(prefix, message.data_parallel_rank if message.HasField("data_parallel_rank") else None)

    def describe(self) -> pb.Model:
        dit = self._dit_info
        sizes = [f"{width}x{height}" for width, height in self.prompter.sizes_with(dit)]
        steps = int(range_of("steps")[1]) if self.pipeline.draws else 0
        adapters = offered_adapters(self._infos_by_stage)
        return pb.Model(
            alias=self.alias,
            pipeline=self.pipeline.name,
            ready=not any(fleet.problem for fleet in self.fleets),
            replicas=[replica for fleet in self.fleets for pool in fleet.pools for replica in pool.describe()],
            identity=self.identity,
            tasks=self.tasks,
            adapters=sorted(adapters),
            adapter_weights=adapters,
            controlnets=controlnets_of(dit.tasks),
            options=described_options(dit.tasks),
            features=self._features,
            solvers=dit.solvers,
            calibrated=self._denoising.calibrated(self.identity) if self._denoising else [],
            limits=pb.Limits(
                context_tokens=self.context_tokens,
                text_bytes=MAX_TEXT_BYTES if self._family.takes_prompt else 0,
                steps=steps,
                sizes=sizes,
                vocabulary=self._reader.vocabulary,
                embedding_width=self._reader.embedding_width,
            ),
        )
