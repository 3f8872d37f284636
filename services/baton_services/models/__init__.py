"""One module or package for each model family. Nothing here knows gRPC."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

import structlog

from baton.config.checkpoint import Checkpoint
from baton.config.families import detect_family
from baton_services.backends.lora import Update
from baton_services.weights.build import BuildConfig, LoadedModel, MemoryEstimate
from baton_services.weights.lora_layers import AdapterLayers
from baton_services.weights.peft_files import Target

log = structlog.get_logger()


class Loader(Protocol):
    """What a worker needs to load a family. A module with these functions is a `Loader` too."""

    def degrees(self, checkpoint: Checkpoint) -> list[int]:
        """The tensor-parallel sizes that divide the model."""

    def estimate(self, checkpoint: Checkpoint, build: BuildConfig) -> MemoryEstimate: ...

    def load(self, checkpoint: Checkpoint, build: BuildConfig) -> LoadedModel:
        """Loads only the weights that this stage and this rank need."""

    def adapter_targets(self, model: Any) -> dict[str, Target]: ...

    def read_adapter(self, source: str, targets: Mapping[str, Target]) -> tuple[Mapping[str, Update], str]: ...


def loader_of(checkpoint: Checkpoint) -> Loader:
    return pkgutil.resolve_name(detect_family(checkpoint).loader)


def check_adapters(checkpoint: Checkpoint, build: BuildConfig, adapters: Mapping[str, str]) -> None:
    """Refuses an adapter that does not fit this stage, with none of the model's weights read.

    It takes a loader's optional `meta_adapter_targets`, which gives `adapter_targets` from the configuration alone.
    """
    loader = loader_of(checkpoint)
    if adapters and (meta_targets := getattr(loader, "meta_adapter_targets", None)):
        targets = meta_targets(checkpoint, build)
        for source in adapters.values():
            loader.read_adapter(source, targets)


def load_model(
    checkpoint: Checkpoint, build: BuildConfig, adapters: Mapping[str, str] | None = None, more_adapters: bool = False
) -> LoadedModel:
    """Loads the model and its adapters, and compiles it if that is asked for. Every rank calls it.

    With `more_adapters`, others can be added later through the result's `adapter_layers`.
    """
    loader = loader_of(checkpoint)
    if adapters:
        build.ranks.all_gather(lambda: check_adapters(checkpoint, build, adapters))
    loaded = loader.load(checkpoint, build)
    build.ranks.register(loaded.model)
    if adapters or more_adapters:
        layers = AdapterLayers(loader.read_adapter, loader.adapter_targets(loaded.model), build.device, build.ranks)
        by_rank = build.ranks.all_gather(lambda: layers.install(adapters or {}, every_layer=more_adapters))
        loaded = replace(loaded, adapters=by_rank[0])
        if more_adapters:
            build.ranks.register(layers)
            loaded = replace(loaded, adapter_layers=layers)
    if build.compile and hasattr(loaded.model, "compile_blocks"):
        loaded.model.compile_blocks(build.backends)
    elif build.compile:  # under `baton serve`, the flag reaches all the stages
        log.warning("compile applies only to this model's DiT stage, so this worker runs uncompiled")
    return loaded
