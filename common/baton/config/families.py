"""Model families, and which one a checkpoint belongs to.

Each family is a `FamilySpec` behind an entry point of the group `baton.families`. So are Baton's own.
"""

import importlib.metadata
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from typing import Literal

import grpc
from pydantic import BaseModel, Field

from baton.config.checkpoint import Checkpoint
from baton.config.topology import REWRITE, VAE_BRIDGE, Kind, Pipeline
from baton.errors import BatonError, summary, unusable

log = logging.getLogger(__name__)  # it may be used before logging is set up, when structlog would write to stdout

ENTRY_POINTS = "baton.families"


@dataclass(frozen=True)
class FamilySpec:
    """Describes a model family.

    Every process imports it, so it refers to its code by name, and its module must not import torch.
    """

    name: str
    architectures: tuple[str, ...]  # class names in config.json or model_index.json, or patterns of them
    pipelines: tuple[Pipeline, ...]  # the default first
    prompter: str  # MODULE:NAME of the gateway's `BasePrompter` subclass
    loader: str  # MODULE:NAME or MODULE of the workers' `Loader`
    bridges: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the tensors that cross each
    takes_prompt: bool = True
    auto_dtype: Literal["auto", "float32"] = "auto"  # what `--dtype auto` means. "auto" is the fastest on the device
    # Returns the family as it is for one checkpoint, or raises if that cannot be served. No weights have been fetched.
    for_checkpoint: Callable[[Checkpoint], "FamilySpec"] | None = None

    def own_stage_ids(self, pipeline: Pipeline) -> dict[str, str]:
        """Maps the pipeline's stage ids, which a stack file may choose, to the family's own, which workers use."""
        for own in self.pipelines:
            if _shape(own) == _shape(pipeline):
                return {stage.id: same.id for stage, same in zip(pipeline.chain, own.chain, strict=True)}
        known = ", or ".join(map(_shape, self.pipelines))
        raise unusable(f"pipeline {pipeline.name} runs {_shape(pipeline)}; a {self.name} model runs {known}")


@cache
def installed_families() -> list[FamilySpec]:
    """Loads the families from their entry points. One that cannot be imported is logged and skipped."""
    families = []
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            family = entry.load()
            if not isinstance(family, FamilySpec):
                raise TypeError(f"{entry.value} is not a FamilySpec")
        except Exception as error:
            log.warning("the model family %s cannot be loaded: %s", entry.name, summary(error))
        else:
            families.append(family)
    if not families:
        raise unusable(f"no package has the entry point {ENTRY_POINTS}; install Baton again with pip")
    return families


class _Config(BaseModel):
    architectures: list[str]


class _Index(BaseModel):
    name: str = Field(alias="_class_name")


def architectures_of(checkpoint: Checkpoint) -> list[str]:
    if checkpoint.has_parts:
        return [checkpoint.parse(checkpoint.index_file, _Index).name]
    return checkpoint.parse("config.json", _Config).architectures


def detect_family(checkpoint: Checkpoint) -> FamilySpec:
    """Returns the family whose pattern matches most of the architecture's name, so an exact name beats a wildcard."""
    named = architectures_of(checkpoint)
    matches = [
        (len(pattern.replace("*", "")), family)
        for family in installed_families()
        for pattern in family.architectures
        if any(fnmatchcase(name, pattern) for name in named) and checkpoint.family in (None, family.name)
    ]
    if not matches and checkpoint.family:
        raise unusable(
            f"model {checkpoint.name!r} has the architectures {named}, which {checkpoint.family} does not serve"
        )
    if not matches:
        supported = ", ".join(pattern for family in installed_families() for pattern in family.architectures)
        raise unusable(f"model {checkpoint.name!r} has the architectures {named}; Baton serves {supported}")
    longest = max(length for length, _ in matches)
    best = {family.name: family for length, family in matches if length == longest}
    if len(best) > 1:
        raise unusable(f"the families {' and '.join(sorted(best))} both serve {named}; uninstall one")
    [family] = best.values()
    if checkpoint.replacements and not checkpoint.has_parts and family.name != "causal_lm":
        raise unusable(f"components: would do nothing, since a {family.name} model has no network to replace")
    return family.for_checkpoint(checkpoint) if family.for_checkpoint else family


def find_stage(checkpoint: Checkpoint, kind: Kind, stage_id: str | None, own_prefix: bool) -> str:
    """Returns the family's id for the stage that a worker is to run. A worker is not told its pipeline."""
    family = detect_family(checkpoint)
    stages = [stage for pipeline in family.pipelines for stage in pipeline.chain]
    fitting = [stage for stage in stages if stage.kind == kind and stage_id in (None, stage.id)]
    if stage_id is None:
        fitting = [stage for stage in fitting if stage.bridge != VAE_BRIDGE]
    if own_prefix:
        fitting = [stage for stage in fitting if stage.reads_prompt and family.takes_prompt]
    ids = list(dict.fromkeys(stage.id for stage in fitting))
    if len(ids) > 1:
        raise unusable(f"model {checkpoint.name!r} has several {kind} stages; give --stage {' or '.join(ids)}")
    if not ids:
        wanted = f"{kind} stage {stage_id!r}" if stage_id else f"{kind} stage"
        if own_prefix:
            wanted += " that reads prompts"
        known = " and ".join(dict.fromkeys(stage.id for stage in stages))
        raise unusable(f"model {checkpoint.name!r} has no {wanted}; it has {known}")
    return ids[0]


def resolve_pipeline(choice: str | Pipeline | None, checkpoint: Checkpoint) -> Pipeline:
    family = detect_family(checkpoint)
    if isinstance(choice, Pipeline):
        _check_own_pipeline(choice, family)
        return choice
    by_name = {pipeline.name: pipeline for pipeline in family.pipelines}
    if choice is None:
        return family.pipelines[0]
    if choice not in by_name:
        message = f"pipeline: this model has no pipeline {choice!r}; its pipelines are {', '.join(by_name)}"
        raise BatonError(grpc.StatusCode.NOT_FOUND, message, "pipeline")
    return by_name[choice]


def _check_own_pipeline(pipeline: Pipeline, family: FamilySpec) -> None:
    """Checks a pipeline that a stack file defines inline against the model's family."""
    writer, rest = pipeline.split()
    if writer and not family.takes_prompt:
        raise unusable(f"stage {writer.stages[0].id!r} rewrites the prompt, and this model takes none")
    bridges = dict.fromkeys(name for installed in installed_families() for name in installed.bridges)
    for stage in rest.stages:
        if stage.bridge and stage.bridge not in bridges:
            known = ", ".join([*bridges, REWRITE])
            raise unusable(f"stage {stage.id!r} has the unknown bridge {stage.bridge!r}; the bridges are {known}")
    family.own_stage_ids(rest)


def _shape(pipeline: Pipeline) -> str:
    stages = (f"{stage.kind} (bridge {stage.bridge})" if stage.bridge else stage.kind for stage in pipeline.chain)
    return " then ".join(stages)
