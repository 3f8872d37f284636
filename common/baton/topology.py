"""Pipelines as data: which stages there are, and what passes between them."""

import graphlib
from fnmatch import fnmatchcase
from typing import Literal, Self

import grpc
from pydantic import BaseModel, ConfigDict, model_validator

from baton.checkpoint import Checkpoint
from baton.errors import BatonError, unusable

Kind = Literal["ar", "dit"]

BRIDGES: dict[str, tuple[Kind, Kind]] = {"ar2diffusion": ("ar", "dit")}  # the kinds that each joins
_FINAL_OUTPUTS = {"ar": "text", "dit": "image"}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Stage(Strict):
    id: str
    kind: Kind
    inputs: tuple[str, ...] = ()  # upstream stages; with none, the stage reads the prompt
    bridge: str | None = None  # turns the upstream's output into this stage's input
    final_output: Literal["text", "image"] | None = None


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
        if finals[0].final_output != _FINAL_OUTPUTS[finals[0].kind]:
            raise ValueError(
                f"stage {finals[0].id!r} is of kind {finals[0].kind} and cannot give {finals[0].final_output}"
            )
        if unused := [stage.id for stage in self.stages if stage not in self.chain]:
            raise ValueError(f"stage {unused[0]!r} does not lead to the final stage")
        return self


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
    if [kinds[name] for name in stage.inputs] != [source] or stage.kind != target:
        raise ValueError(f"stage {stage.id!r}: bridge {stage.bridge!r} joins one {source} stage to a {target} stage")


PIPELINES = {
    pipeline.name: pipeline
    for pipeline in (
        Pipeline(
            name="hunyuan_image_3_moe",
            stages=(
                Stage(id="ar", kind="ar"),
                Stage(id="dit", kind="dit", inputs=("ar",), bridge="ar2diffusion", final_output="image"),
            ),
        ),
        Pipeline(name="hunyuan_image3_ar", stages=(Stage(id="ar", kind="ar", final_output="text"),)),
        Pipeline(name="hunyuan_image3_dit", stages=(Stage(id="dit", kind="dit", final_output="image"),)),
        Pipeline(name="causal_lm", stages=(Stage(id="ar", kind="ar", final_output="text"),)),
    )
}


class Family(Strict):
    name: str  # of its package under `baton_services.models` and of its module under `baton_gateway.prompts`
    architectures: tuple[str, ...]  # patterns. The first family that matches has the model
    pipelines: tuple[str, ...]  # the default first


FAMILIES = (
    Family(
        name="hunyuan_image3",
        architectures=("HunyuanImage3ForCausalMM", "HunyuanImage3ForConditionalGeneration"),
        pipelines=("hunyuan_image_3_moe", "hunyuan_image3_ar", "hunyuan_image3_dit"),
    ),
    Family(  # its worker then tries the model, and refuses one that it cannot serve
        name="causal_lm",
        architectures=("*ForCausalLM", "*LMHeadModel", "*ForConditionalGeneration"),
        pipelines=("causal_lm",),
    ),
)


class _Identity(BaseModel):
    architectures: list[str]


def detect_family(checkpoint: Checkpoint) -> Family:
    named = checkpoint.parse("config.json", _Identity).architectures
    for family in FAMILIES:
        if any(fnmatchcase(name, pattern) for name in named for pattern in family.architectures):
            return family
    supported = ", ".join(name for family in FAMILIES for name in family.architectures)
    raise unusable(f"model {checkpoint.name!r} has the architectures {named}; Baton serves {supported}")


def resolve_pipeline(choice: str | Pipeline | None, checkpoint: Checkpoint) -> Pipeline:
    family = detect_family(checkpoint)
    if isinstance(choice, Pipeline):
        kinds = {stage.kind for name in family.pipelines for stage in PIPELINES[name].stages}
        if lacking := [stage.kind for stage in choice.stages if stage.kind not in kinds]:
            raise unusable(f"pipeline {choice.name} has a {lacking[0]} stage, and model {checkpoint.name!r} has none")
        return choice
    name = family.pipelines[0] if choice is None else choice
    if name not in family.pipelines:
        message = f"pipeline: this model has no pipeline {name!r}; its pipelines are {', '.join(family.pipelines)}"
        raise BatonError(grpc.StatusCode.NOT_FOUND, message, "pipeline")
    return PIPELINES[name]
