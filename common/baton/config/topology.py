"""Pipelines as data: which stages there are, and what passes between them."""

import graphlib
from fnmatch import fnmatchcase
from typing import Annotated, Literal, Self

import grpc
from pydantic import BaseModel, Field, PositiveInt, model_validator

from baton.config.checkpoint import INDEX, Checkpoint
from baton.config.strict import Strict
from baton.errors import BatonError, unusable

Kind = Literal["ar", "encoder", "dit"]

REWRITE = "text2prompt"  # the gateway itself turns the upstream's text into the prompt of the stages after it
BRIDGES: dict[str, tuple[Kind, Kind | None]] = {  # the kinds that each joins. None is any
    "ar2diffusion": ("ar", "dit"),  # key/value state
    "tokens2diffusion": ("ar", "dit"),
    "hidden2diffusion": ("encoder", "dit"),
    REWRITE: ("ar", None),
}
_FINAL_OUTPUTS = {"ar": "text", "dit": "image"}


class Stage(Strict):
    id: str
    kind: Kind
    inputs: tuple[str, ...] = ()  # upstream stages; with none, the stage reads the prompt
    bridge: str | None = None  # turns the upstream's output into this stage's input
    final_output: Literal["text", "image"] | None = None
    # Only for a stage that rewrites the prompt.
    model: Annotated[str, Field(min_length=1)] | None = None
    system: str | None = None
    max_tokens: PositiveInt | None = None

    @property
    def reads_prompt(self) -> bool:
        return not self.inputs or self.bridge == REWRITE


class Pipeline(Strict):
    name: str
    stages: tuple[Stage, ...]

    @property
    def draws(self) -> bool:
        return any(stage.kind == "dit" for stage in self.stages)

    @property
    def chain(self) -> list[Stage]:
        """The stages that lead to the final one, upstream first."""
        by_id = {stage.id: stage for stage in self.stages}
        chain = [stage for stage in self.stages if stage.final_output]
        while chain[0].inputs:
            chain.insert(0, by_id[chain[0].inputs[0]])
        return chain

    def split(self) -> tuple["Pipeline | None", "Pipeline"]:
        """The stage that rewrites the prompt, if there is one, and the rest. Each is a pipeline of one model."""
        writer, *rest = self.chain
        if not (rest and rest[0].bridge == REWRITE):
            return None, self
        rest[0] = rest[0].model_copy(update={"inputs": (), "bridge": None})
        writing = (writer.model_copy(update={"final_output": "text"}),)
        return self.model_copy(update={"stages": writing}), self.model_copy(update={"stages": tuple(rest)})

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        kinds = {stage.id: stage.kind for stage in self.stages}
        if len(kinds) < len(self.stages):
            raise ValueError(f"two stages share an id: {[stage.id for stage in self.stages]}")
        try:
            graphlib.TopologicalSorter({stage.id: stage.inputs for stage in self.stages}).prepare()
        except graphlib.CycleError as error:
            raise ValueError(f"the stages form a cycle: {' -> '.join(error.args[1])}") from error
        for stage in self.stages:
            _check_inputs(stage, kinds)
        finals = [stage for stage in self.stages if stage.final_output]
        if len(finals) != 1:
            raise ValueError(f"{'more than one' if finals else 'no'} final stage: give exactly one a final_output")
        if finals[0].final_output != _FINAL_OUTPUTS.get(finals[0].kind):
            raise ValueError(
                f"stage {finals[0].id!r} is of kind {finals[0].kind} and cannot give {finals[0].final_output}"
            )
        if unused := [stage.id for stage in self.stages if stage not in self.chain]:
            raise ValueError(f"stage {unused[0]!r} does not lead to the final stage")
        self._check_writer()
        return self

    def _check_writer(self) -> None:
        writing, rest = self.split()
        if writing and not (writing.stages[0].model and rest.draws):
            raise ValueError(
                f"stage {writing.stages[0].id!r} rewrites the prompt, so it needs a model, and a DiT to follow"
            )
        for stage in rest.stages:
            if stage.bridge == REWRITE:
                raise ValueError(f"stage {stage.id!r}: bridge {REWRITE!r} must follow the first stage")
            if key := next((key for key in ("model", "system", "max_tokens") if getattr(stage, key) is not None), None):
                raise ValueError(f"stage {stage.id!r}: {key} is for a first stage that the bridge {REWRITE!r} follows")


def _check_inputs(stage: Stage, kinds: dict[str, Kind]) -> None:
    if unknown := [source for source in stage.inputs if source not in kinds]:
        raise ValueError(f"stage {stage.id!r} has the unknown source {unknown[0]!r}")
    if not stage.inputs and stage.bridge is None:
        return
    if stage.bridge not in BRIDGES:
        raise ValueError(
            f"stage {stage.id!r} has the unknown bridge {stage.bridge!r}; the bridges are {', '.join(BRIDGES)}"
        )
    source, target = BRIDGES[stage.bridge]
    if [kinds[name] for name in stage.inputs] != [source] or target not in (None, stage.kind):
        raise ValueError(
            f"stage {stage.id!r}: bridge {stage.bridge!r} joins one {source} stage to a {target or 'later'} stage"
        )


def _before_a_dit(name: str, kind: Kind, bridge: str) -> Pipeline:
    dit = Stage(id="dit", kind="dit", inputs=(kind,), bridge=bridge, final_output="image")
    return Pipeline(name=name, stages=(Stage(id=kind, kind=kind), dit))


PIPELINES = {
    pipeline.name: pipeline
    for pipeline in (
        _before_a_dit("hunyuan_image_3_moe", "ar", "ar2diffusion"),
        Pipeline(name="hunyuan_image3_ar", stages=(Stage(id="ar", kind="ar", final_output="text"),)),
        Pipeline(name="hunyuan_image3_dit", stages=(Stage(id="dit", kind="dit", final_output="image"),)),
        Pipeline(name="causal_lm", stages=(Stage(id="ar", kind="ar", final_output="text"),)),
        _before_a_dit("glm_image", "ar", "tokens2diffusion"),
        *(_before_a_dit(name, "encoder", "hidden2diffusion") for name in ("qwen_image", "z_image", "flux")),
    )
}


class Family(Strict):
    name: str  # of its package under `baton_services.models` and of its module under `baton_gateway.planning.families`
    architectures: tuple[str, ...]  # patterns, or diffusers' pipelines. The first family that matches has the model
    pipelines: tuple[str, ...]  # the default first


FAMILIES = (
    Family(
        name="hunyuan_image3",
        architectures=("HunyuanImage3ForCausalMM", "HunyuanImage3ForConditionalGeneration"),
        pipelines=("hunyuan_image_3_moe", "hunyuan_image3_ar", "hunyuan_image3_dit"),
    ),
    Family(name="glm_image", architectures=("GlmImagePipeline",), pipelines=("glm_image",)),
    Family(name="qwen_image", architectures=("QwenImagePipeline",), pipelines=("qwen_image",)),
    Family(name="z_image", architectures=("ZImagePipeline",), pipelines=("z_image",)),
    Family(name="flux", architectures=("FluxPipeline",), pipelines=("flux",)),
    Family(  # its worker then tries the model, and refuses one that it cannot serve
        name="causal_lm",
        architectures=("*ForCausalLM", "*LMHeadModel", "*ForConditionalGeneration"),
        pipelines=("causal_lm",),
    ),
)


class _Identity(BaseModel):
    architectures: list[str]


class _Index(BaseModel):
    name: str = Field(alias="_class_name")


def architectures_of(checkpoint: Checkpoint) -> list[str]:
    if checkpoint.has_parts:
        return [checkpoint.parse(INDEX, _Index).name]
    return checkpoint.parse("config.json", _Identity).architectures


def detect_family(checkpoint: Checkpoint) -> Family:
    named = architectures_of(checkpoint)
    for family in FAMILIES:
        if any(fnmatchcase(name, pattern) for name in named for pattern in family.architectures):
            return family
    supported = ", ".join(name for family in FAMILIES for name in family.architectures)
    raise unusable(f"model {checkpoint.name!r} has the architectures {named}; Baton serves {supported}")


def check_kind(kind: Kind, own_prefix: bool, checkpoint: Checkpoint) -> None:
    """For a worker, which knows no pipeline."""
    stages = [stage for name in detect_family(checkpoint).pipelines for stage in PIPELINES[name].stages]
    if not any(stage.kind == kind and (stage.reads_prompt or not own_prefix) for stage in stages):
        wanted = f"{kind} stage that reads prompts" if own_prefix else f"{kind} stage"
        kinds = " and ".join(dict.fromkeys(stage.kind for stage in stages))
        raise unusable(f"model {checkpoint.name!r} has no {wanted}; it has {kinds}")


def _shape(pipeline: Pipeline) -> str:
    return " then ".join(stage.kind + f" (bridge {stage.bridge})" * bool(stage.bridge) for stage in pipeline.chain)


def resolve_pipeline(choice: str | Pipeline | None, checkpoint: Checkpoint) -> Pipeline:
    family = detect_family(checkpoint)
    if isinstance(choice, Pipeline):
        shape, known = _shape(choice.split()[1]), [_shape(PIPELINES[name]) for name in family.pipelines]
        if shape not in known:
            raise unusable(f"pipeline {choice.name} runs {shape}; model {checkpoint.name!r} runs {', or '.join(known)}")
        return choice
    name = family.pipelines[0] if choice is None else choice
    if name not in family.pipelines:
        message = f"pipeline: this model has no pipeline {name!r}; its pipelines are {', '.join(family.pipelines)}"
        raise BatonError(grpc.StatusCode.NOT_FOUND, message, "pipeline")
    return PIPELINES[name]
