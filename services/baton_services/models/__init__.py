"""One module or package for each model family. Nothing here knows gRPC."""

import importlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol, cast

from baton.checkpoint import Checkpoint
from baton.topology import detect_family
from baton_services.models.adapters import Factors
from baton_services.models.build import Build, Loaded, Outline
from baton_services.models.peft_files import Target, install_adapters


class Family(Protocol):
    def degrees(self, checkpoint: Checkpoint) -> list[int]:
        """The numbers of ranks that divide the model."""

    def outline(self, checkpoint: Checkpoint, build: Build) -> Outline: ...

    def load(self, checkpoint: Checkpoint, build: Build) -> Loaded:
        """The model holds only what its stage and its rank need."""

    def adapter_targets(self, model: Any) -> dict[str, Target]: ...

    def read_adapter(self, source: str, targets: Mapping[str, Target]) -> tuple[dict[str, Factors], str]: ...


def family_of(checkpoint: Checkpoint) -> Family:
    """Its module's `FAMILY`, or else the module."""
    module = importlib.import_module(f"{__name__}.{detect_family(checkpoint).name}")
    return cast(Family, getattr(module, "FAMILY", module))


def load_model(checkpoint: Checkpoint, build: Build, adapters: Mapping[str, str] | None = None) -> Loaded:
    """Every rank calls it."""
    family = family_of(checkpoint)
    loaded = family.load(checkpoint, build)
    build.ranks.register(loaded.model)
    if adapters:
        targets = family.adapter_targets(loaded.model)
        identities = build.ranks.together(
            lambda: install_adapters(adapters, family.read_adapter, targets, build.device)
        )[0]
        loaded = replace(loaded, adapters=identities)
    if build.compile:
        loaded.model.compile_blocks()
    return loaded
