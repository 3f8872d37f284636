"""A `Loader` from a first stage and a `Dit`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from baton.config.checkpoint import Checkpoint
from baton_services.backends.checked import Backends
from baton_services.backends.lora import Update
from baton_services.backends.packing import Packed
from baton_services.models import causal_lm
from baton_services.offload.layout import component_of
from baton_services.offload.offloader import offloader_for
from baton_services.weights import diffusers_lora, pretrained
from baton_services.weights.build import META, BuildConfig, Component, LoadedModel, MemoryEstimate, cast_on_meta
from baton_services.weights.identity import combine
from baton_services.weights.parts import Parts
from baton_services.weights.peft_files import Target, target_of

_MAX_STATE = 4 << 30  # some 80 of GLM-Image's priors


@dataclass(frozen=True)
class DiffusersLoader:
    first: Callable[[Parts], Any]  # each makes a model with `ready` and `adaptable`
    dit: Callable[[Parts], Any]
    lora_files: diffusers_lora.LoraFiles
    compiles = True  # a `Dit` has `compile_blocks`
    splits_steps = True  # and runs on guidance and sequence ranks

    def degrees(self, checkpoint: Checkpoint) -> list[int]:
        return [1]

    def estimate(self, checkpoint: Checkpoint, build: BuildConfig) -> MemoryEstimate:
        with pretrained.loading(checkpoint, build):
            parts = Parts(checkpoint, build, reading=False)
            model = self._maker(build)(parts)
            token_bytes = model.kv_shape.values * build.dtype.itemsize if build.kind == "ar" else 0
            meta_model = partial(self._meta_model, checkpoint, build)
            size = parts.weight_bytes()
            components = partial(_components, model, size, build.dtype.itemsize) if build.kind != "ar" else None
            return MemoryEstimate(
                size, token_bytes, model.context_length, _MAX_STATE, meta_model, components=components
            )

    @torch.inference_mode()
    def load(self, checkpoint: Checkpoint, build: BuildConfig) -> LoadedModel:
        with pretrained.loading(checkpoint, build):
            parts = Parts(checkpoint, build, reading=True)
            model = self._maker(build)(parts)
            filled = parts.fill()
            weights_id = combine({str(number): part.whole_id.encode() for number, part in enumerate(filled)})
            model = model.ready(build)
            if offloader := offloader_for(build):
                model.offload(offloader)
            # The stages have no weights in common.
            return LoadedModel(model, sum(part.weights for part in filled), "", weights_id, weights_id)

    def meta_adapter_targets(self, checkpoint: Checkpoint, build: BuildConfig) -> dict[str, Target]:
        with pretrained.loading(checkpoint, build):
            return self.adapter_targets(self._maker(build)(Parts(checkpoint, build, reading=False)))

    def adapter_targets(self, model: Any) -> dict[str, Target]:
        targets = {}
        dtype = getattr(model, "dtype", torch.float32)  # a model that is not `ready` has none
        for prefix, network in model.adaptable.items():
            for name, layer in network.named_modules(prefix=prefix):
                if isinstance(layer, nn.Linear | Packed):
                    targets[name] = target_of(layer, dtype)
        return targets

    def read_adapter(self, source: str, targets: Mapping[str, Target]) -> tuple[dict[str, Update], str]:
        return diffusers_lora.read(source, targets, self.lora_files)

    def _meta_model(self, checkpoint: Checkpoint, build: BuildConfig) -> Any:
        build = replace(build, device=META, quantize=None, compile=False, backends=Backends(), offload="none")
        model = self._maker(build)(Parts(checkpoint, build, reading=False))
        if build.kind == "ar":  # its `ready` would probe the weights
            return causal_lm.meta_model(model._network, model.kv_shape, model.context_length, build.dtype)
        cast_on_meta(model.eval(), build.dtype)
        return model.ready(build)

    def _maker(self, build: BuildConfig) -> Callable[[Parts], Any]:
        return self.dit if build.kind == "dit" else self.first


def _components(model: Any, weight_bytes: int, itemsize: int) -> list[Component]:
    """An autoencoder is never quantized, and the stage's other networks have the rest of the bytes."""
    groups = model.components()
    autoencoder = itemsize * sum(weight.numel() for own in groups.get("decode", []) for weight in own.parameters())
    return [
        component_of(work, networks, autoencoder if work == "decode" else weight_bytes - autoencoder, itemsize)
        for work, networks in groups.items()
    ]
