"""The components that a checkpoint in diffusers' layout names, and the ControlNets beside it."""

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import diffusers
import torch
import transformers
from diffusers.configuration_utils import ConfigMixin
from diffusers.pipelines.pipeline_loading_utils import simple_get_class_obj
from torch import nn

from baton.config.checkpoint import Checkpoint, file_header
from baton.config.families import architectures_of
from baton.config.single_files import ALL, is_gguf
from baton_services.weights import parts, pretrained  # noqa: F401 (importing `parts` quietens diffusers)
from baton_services.weights.assembly import mark_sizes
from baton_services.weights.build import BuildConfig
from baton_services.weights.sources import Source, replaced

CONTROLNET = "controlnet:"  # the start of a ControlNet's name among the networks
_NO_CODE = "Baton runs no code from a checkpoint"
_CHANNELS_LAST_WEIGHTS = 1_000_000  # a smaller network has little to gain, and keeps diffusers' exact rounding


class Components:
    def __init__(self, checkpoint: Checkpoint, controlnets: Mapping[str, str]) -> None:
        self.index = checkpoint.json(checkpoint.index_file)
        self.kind = _diffusers_class(
            architectures_of(checkpoint)[0], diffusers.DiffusionPipeline, diffusers.ModularPipeline
        )
        self._sources = {name: _source_in(checkpoint, name) for name in checkpoint.components}
        if ALL in checkpoint.replacements and "safety_checker" in self._sources.keys() - checkpoint.replacements.keys():
            del self._sources["safety_checker"]  # as in diffusers, since a single file has none
            self.index["safety_checker"] = [None, None]
        if "controlnet" in self._sources:  # the checkpoint's own
            self._sources[f"{CONTROLNET}controlnet"] = self._sources.pop("controlnet")
        for name, source in controlnets.items():
            files = Checkpoint(source, "controlnet", "config.json")
            kind = _diffusers_class(files.json("config.json").get("_class_name"), diffusers.ModelMixin)
            self._sources[CONTROLNET + name] = Source(kind, files, "")
        self.networks = [name for name, source in self._sources.items() if issubclass(source.kind, nn.Module)]
        self.controlnets = tuple(name.removeprefix(CONTROLNET) for name in self.networks if name.startswith(CONTROLNET))
        self.encoders = [
            name
            for name in self.networks
            if "encoder" in name or self._sources[name].kind.__module__.startswith("transformers.")
        ]
        self.encoders = [name for name in self.encoders if not name.startswith(CONTROLNET)]

    @cached_property
    def others(self) -> dict[str, Any]:
        """The components that have no weights: schedulers, tokenizers, processors and guiders."""
        found = {name: _read_other(source) for name, source in self._sources.items() if name not in self.networks}
        if (unet := self._sources.get("unet")) and (settings := _scheduler_settings(unet)):
            found["scheduler"] = type(found["scheduler"]).from_config(found["scheduler"].config, **settings)
        return found

    def without_weights(self, name: str) -> Any:
        """Builds a network whose parameters are on the meta device."""
        return self._sources[name].without_weights()

    def weight_bytes(self, name: str, build: BuildConfig) -> int:
        network = self.without_weights(name)
        build = self.build_for(name, network, build)
        mark_sizes(self._sources[name], network, build)
        return pretrained.weight_bytes(network, build)

    def is_replaced(self, name: str) -> bool:
        return self._sources[name].base is not None

    def dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """An autoencoder that says `force_upcast` overflows in float16."""
        overflows = dtype == torch.float16 and self._sources[name].json("config.json").get("force_upcast")
        return torch.float32 if overflows else dtype

    def read(self, name: str, build: BuildConfig) -> Any:
        source = self._sources[name]
        build = replace(build, dtype=self.dtype_of(name, build.dtype))
        network = pretrained.read(source, build)
        pretrained.move(network, self.build_for(name, network, build))
        weights = sum(weight.numel() for weight in network.parameters())
        is_unet = isinstance(network, diffusers.UNet2DModel | diffusers.UNet2DConditionModel)
        if build.device.type == "cpu" and is_unet and weights >= _CHANNELS_LAST_WEIGHTS and not build.quantize:
            network.to(memory_format=torch.channels_last)  # or each convolution would reorder its input and its kernel
        return network

    def build_for(self, name: str, network: nn.Module, build: BuildConfig) -> BuildConfig:
        """Quantization leaves out autoencoders, and networks that have no blocks of linear layers."""
        is_spared = hasattr(network, "decode") or not pretrained.block_linears(network)
        return replace(build, dtype=self.dtype_of(name, build.dtype), quantize=None if is_spared else build.quantize)

    def identity(self, name: str) -> str:
        return pretrained.stored_identity(self._sources[name])


def _diffusers_class(name: Any, *bases: type) -> Any:
    kind = getattr(diffusers, str(name), None)
    if not (isinstance(kind, type) and issubclass(kind, bases)):
        raise pretrained.Unservable(f"diffusers has no {bases[0].__name__} named {name}, and {_NO_CODE}")
    return kind


def _source_in(checkpoint: Checkpoint, name: str) -> Source:
    library, class_name = checkpoint.components[name]
    # The index may also name the folder of one of diffusers' pipelines, which has classes of its own.
    if library.partition(".")[0] not in ("diffusers", "transformers") and not hasattr(diffusers.pipelines, library):
        raise pretrained.Unservable(f"its {name} is a class of {library}, and {_NO_CODE}")
    kind = simple_get_class_obj(library, class_name)
    if not (isinstance(kind, type) and hasattr(kind, "from_pretrained")):
        raise pretrained.Unservable(f"its {name} is {library}.{class_name}, which is no component of a pipeline")
    files, folder = checkpoint.locate(name)
    if files is checkpoint and folder == name and issubclass(kind, ConfigMixin):
        folder = posixpath.dirname(checkpoint.component_file(name, str(kind.config_name)))
    return replaced(Source(kind, files, folder, name), checkpoint)


def _scheduler_settings(unet: Source) -> dict[str, Any]:
    """A single file says by an empty tensor that its UNet predicts velocities, or was trained down to pure noise."""
    marks = file_header(unet.file, unet.name, unet.revision) if unet.file and not is_gguf(unet.file) else {}
    settings: dict[str, Any] = {"prediction_type": "v_prediction"} if "v_pred" in marks else {}
    return settings | ({"rescale_betas_zero_snr": True} if "ztsnr" in marks else {})


def _read_other(source: Source) -> Any:
    kind = source.kind
    if issubclass(kind, ConfigMixin):
        return kind.from_config(source.json(kind.config_name))
    if issubclass(kind, transformers.ProcessorMixin):
        kind = _without_video(kind)
    return kind.from_pretrained(**source.checkpoint.source, subfolder=source.folder)


def _without_video(kind: Any) -> Any:
    """A processor's part for videos needs torchvision, and no image pipeline uses it."""
    attributes = [name for name in kind.get_attributes() if name != "video_processor"]
    members = {"get_attributes": classmethod(lambda _: attributes), "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)
