"""Pipelines as data: which stages there are, and what passes between them."""

import graphlib
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from baton.config.strict import Strict

Kind = Literal["ar", "encoder", "dit"]
# A deployment that is to fit any model names its workers by role: the stage that draws, and the one that does not.
Role = Literal["prompt", "image"]
ROLES: dict[str, tuple[Kind, ...]] = {"prompt": ("ar", "encoder"), "image": ("dit",)}

REWRITE = "text2prompt"  # the gateway itself turns the upstream's text into the prompt of the stages after it
# diffusers' own pipeline: in stages, in one worker, and with one more stage that decodes its videos.
STOCK_PIPELINES = ("stock", "stock_dit", "stock_vae")
VAE_STAGE, VAE_BRIDGE = "vae", "latents2vae"  # that stage is of the kind "dit"
_FINAL_OUTPUTS = {"ar": "text", "dit": "image"}


class Stage(Strict):
    id: str
    kind: Kind
    inputs: tuple[str, ...] = ()  # upstream stages; with none, the stage reads the prompt
    bridge: str | None = None  # the family says which tensors cross it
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
        """Returns the stage that rewrites the prompt, if there is one, and the rest.

        Each is a pipeline of one model.
        """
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
            for key in ("model", "system", "max_tokens"):
                if getattr(stage, key) is not None:
                    raise ValueError(
                        f"stage {stage.id!r}: {key} is for a first stage that the bridge {REWRITE!r} follows"
                    )


def _check_inputs(stage: Stage, kinds: dict[str, Kind]) -> None:
    if unknown := [source for source in stage.inputs if source not in kinds]:
        raise ValueError(f"stage {stage.id!r} has the unknown source {unknown[0]!r}")
    if len(stage.inputs) > 1 or bool(stage.inputs) != bool(stage.bridge):
        raise ValueError(f"stage {stage.id!r} must have one input and a bridge, or neither")
    if stage.bridge == REWRITE and kinds[stage.inputs[0]] != "ar":
        raise ValueError(f"stage {stage.id!r}: bridge {REWRITE!r} joins one ar stage to a later stage")


def chain_of(name: str, *stages: Stage) -> Pipeline:
    """A pipeline in which each stage reads the one before it. All but the first name their bridge."""
    linked = [stages[0]]
    for before, stage in pairwise(stages):
        linked.append(stage.model_copy(update={"inputs": (before.id,)}))
    linked[-1] = linked[-1].model_copy(update={"final_output": _FINAL_OUTPUTS.get(linked[-1].kind)})
    return Pipeline(name=name, stages=tuple(linked))
