"""Identifies the weights that a batch draws with, so that other weights' images do not count as done."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import typer

from baton.cli import options, stacks
from baton.client.clients import Client
from baton.client.events import Model
from baton.errors import unavailable

_WEIGHT_FILES = ("*.safetensors", "*.bin", "*config.json")
_SAMPLES, _SAMPLE_BYTES = 64, 64 << 10  # of each file. Training changes all of it, and a model is too large to read


@dataclass(frozen=True)
class Source:
    name: str  # goes into the job keys. Empty for a model that is not ready
    served: dict[str, Any] = field(default_factory=dict)  # goes into the records
    local_weights: str = ""  # the hash of a local model, whose `name` has only its path
    adapter_weights: Mapping[str, str] = field(default_factory=dict)  # hashes, by name
    controlnet_weights: Mapping[str, str] = field(default_factory=dict)

    def weights(self, adapters: Sequence[str], controlnets: Sequence[str] = ()) -> dict[str, Any]:
        """Returns the hashes that `name` leaves out, for a request with these adapters and ControlNets."""
        return options.given(
            weights=self.local_weights or None,
            adapter_weights=_known(self.adapter_weights, adapters),
            controlnet_weights=_known(self.controlnet_weights, controlnets),
        )


def _known(hashes: Mapping[str, str], names: Sequence[str]) -> dict[str, str] | None:
    return {name: found for name in names if (found := hashes.get(name))} or None


def find_sources(context: typer.Context, default_alias: str) -> Callable[[str], Source]:
    """Returns a function from an alias, or "" for the default, to its source. It loads no local model."""
    if not context.params["target"]:
        local = _local_source(context.params)
        return lambda alias: local

    def list_models(load: str | None = None) -> dict[str, Model]:
        with options.gateway_access(context) as access, Client(**access) as client:
            return {model.alias: model for model in client.models(load=load)}

    models = list_models()

    @cache
    def source_of(alias: str) -> Source:
        model = models.get(alias) or next(iter(models.values()))
        if model.ready and not any(replica.ready for replica in model.replicas):  # it loads on demand
            model = list_models(load=model.alias)[model.alias]  # only its workers know its weights
        return _remote_source(model)

    if default_alias in ("", *models) and not source_of(default_alias).name:
        raise unavailable("the model's workers are not ready; `baton status --wait SECONDS` waits for them")
    return source_of


def _remote_source(model: Model) -> Source:
    served = {"model": model.alias, "pipeline": model.pipeline, "weights": model.identity}
    name = model.identity and f"{model.identity} {model.pipeline}"
    return Source(name, served, adapter_weights=model.adapter_weights)


def _local_source(flags: dict[str, Any]) -> Source:
    served = stacks.served(flags)
    paths = (Path(source) for source in (flags["model"], flags["adapter"]) if source)
    whole = [str(path.resolve() if path.exists() else path) for path in paths]
    adapters = {options.LOCAL_ADAPTER: _hash_weights(flags["adapter"])}
    sources = options.named_controlnets(flags.get("controlnets"))
    controlnets = {name: _hash_weights(source) for name, source in sources.items()}
    name = json.dumps([served, whole], sort_keys=True)
    files = [flags["model"], *options.named_components(flags["components"]).values()]
    return Source(name, served, "+".join(filter(None, map(_hash_weights, files))), adapters, controlnets)


def _hash_weights(source: str | None) -> str:
    """Hashes a file or a folder. It returns "" for a hub name."""
    if not (source and (root := Path(source)).exists()):
        return ""
    paths = [root] if root.is_file() else sorted(path for pattern in _WEIGHT_FILES for path in root.rglob(pattern))
    digest = hashlib.sha256()
    for path in filter(Path.is_file, paths):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
