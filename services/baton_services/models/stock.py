"""Loads one of diffusers' own pipelines: a denoiser and a scheduler. `stages/dit/stock/` runs it."""

import logging
import posixpath
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import diffusers
import torch

from baton.config.builtin_families import DENOISERS
from baton.config.checkpoint import Checkpoint
from baton.config.families import architectures_of
from baton.errors import unusable
from baton_services.models.interfaces import StockModel
from baton_services.weights import pretrained
from baton_services.weights.build import META, BuildConfig, LoadedModel, MemoryEstimate, cast_on_meta
from baton_services.weights.peft_files import Target

diffusers.utils.logging.set_verbosity(logging.CRITICAL)  # its lines are not JSON
diffusers.utils.logging.disable_progress_bar()
warnings.filterwarnings("ignore", "The `local_dir_use_symlinks` argument")  # diffusers passes it to the hub's client

_CHANNELS_LAST_WEIGHTS = 1_000_000  # a smaller denoiser has little to gain, and keeps diffusers' exact rounding


def degrees(checkpoint: Checkpoint) -> list[int]:
    return [1]


def estimate(checkpoint: Checkpoint, build: BuildConfig) -> MemoryEstimate:
    if build.quantize:
        raise unusable("quantize: would do nothing, since a stock pipeline's denoiser runs as it is")
    with pretrained.loading(checkpoint, build):
        _pipeline_class(checkpoint)
        name = _denoiser_name(checkpoint)
        config = checkpoint.json(checkpoint.component_file(name, "config.json"))
        pretrained.refuse_quantized(config, name)
        with torch.device("meta"):
            denoiser = _component_class(checkpoint, name, diffusers.ModelMixin).from_config(config)

    def meta_model() -> StockModel:
        cast_on_meta(denoiser.eval(), build.dtype)
        return StockModel(None, denoiser, name, META, build.dtype)

    weights = pretrained.weight_bytes(denoiser, build)
    return MemoryEstimate(weights, token_bytes=0, context_length=0, meta_model=meta_model)


def load(checkpoint: Checkpoint, build: BuildConfig) -> LoadedModel:
    with pretrained.loading(checkpoint, build):
        name = _denoiser_name(checkpoint)
        folder = posixpath.dirname(checkpoint.component_file(name, "config.json"))
        kind = _component_class(checkpoint, name, diffusers.ModelMixin)
        # It is read in float32, so that the weights' identity does not depend on the dtype.
        denoiser = pretrained.read(kind, checkpoint, replace(build, dtype=torch.float32), subfolder=folder)
        loaded = pretrained.place(denoiser, build)
        if build.device.type == "cpu" and loaded.weights >= _CHANNELS_LAST_WEIGHTS:
            denoiser.to(memory_format=torch.channels_last)  # or each convolution would reorder its input and its kernel
        config = checkpoint.json(checkpoint.component_file("scheduler", "scheduler_config.json"))
        scheduler = _component_class(checkpoint, "scheduler", diffusers.SchedulerMixin).from_config(config)
        pipeline = _pipeline_class(checkpoint)(**{name: denoiser.to(build.dtype)}, scheduler=scheduler)
    pipeline.set_progress_bar_config(disable=True)
    return replace(loaded, model=StockModel(pipeline, denoiser, name, build.device, build.dtype))


def meta_adapter_targets(checkpoint: Checkpoint, build: BuildConfig) -> NoReturn:
    raise unusable("adapters: a stock pipeline takes none")


def adapter_targets(model: StockModel) -> NoReturn:
    raise unusable("adapters: a stock pipeline takes none")


def read_adapter(source: str, targets: Mapping[str, Target]) -> NoReturn:
    raise unusable("adapters: a stock pipeline takes none")


def _denoiser_name(checkpoint: Checkpoint) -> str:
    return next(name for name in DENOISERS if name in checkpoint.components)


def _pipeline_class(checkpoint: Checkpoint) -> Any:
    return _diffusers_class(architectures_of(checkpoint)[0], diffusers.DiffusionPipeline)


def _component_class(checkpoint: Checkpoint, name: str, base: type) -> Any:
    return _diffusers_class(checkpoint.components[name][1], base)


def _diffusers_class(name: str, base: type) -> Any:
    kind = getattr(diffusers, str(name), None)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise pretrained.Unservable(
            f"diffusers has no {base.__name__} named {name}, and Baton runs no code from a checkpoint"
        )
    return kind
