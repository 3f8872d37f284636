"""The networks in a checkpoint's folders."""

import logging
import warnings
from contextlib import AbstractContextManager
from typing import Any

import diffusers
import torch
import transformers
from torch import nn

from baton.config.checkpoint import INDEX, Checkpoint
from baton.errors import unusable
from baton_services.weights import pretrained
from baton_services.weights.build import BuildConfig, LoadedModel
from baton_services.weights.loader import load_weights, weight_bytes

diffusers.utils.logging.disable_default_handler()  # its lines are not JSON
diffusers.utils.logging.add_handler(logging.NullHandler())
diffusers.utils.logging.disable_progress_bar()
warnings.filterwarnings("ignore", "The `local_dir_use_symlinks` argument")  # diffusers passes it to the hub's client


class Parts:
    """Builds networks without weights and fills them later, so that the same code serves the memory estimate."""

    def __init__(self, checkpoint: Checkpoint, build: BuildConfig, reading: bool) -> None:
        self.checkpoint = checkpoint
        self.build, self._reading = build, reading
        self._own: dict[str, nn.Module] = {}  # diffusers' networks, which Baton fills
        self._read: list[nn.Module] = []  # the parts of transformers' that a stage keeps
        self._aside: list[nn.Module] = []

    def _class_of(self, folder: str, library: Any) -> Any:
        _, name = self.checkpoint.json(INDEX).get(folder) or (None, None)
        if not hasattr(library, str(name)):
            raise unusable(f"{self.checkpoint.file(INDEX)} must name a class of {library.__name__} for {folder}")
        return getattr(library, str(name))

    def scheduler(self) -> Any:
        kind, config = self._class_of("scheduler", diffusers), self.checkpoint.json("scheduler/scheduler_config.json")
        if kind is not diffusers.FlowMatchEulerDiscreteScheduler:
            raise pretrained.Unservable(f"its scheduler is {kind.__name__}; Baton has FlowMatchEulerDiscreteScheduler")
        if key := next((key for key in ("stochastic_sampling", "invert_sigmas") if config.get(key)), None):
            raise pretrained.Unservable(f"its scheduler sets {key}")
        return kind.from_config(config)

    def network(self, folder: str) -> Any:
        """Builds a diffusers network. Only its parameters start on the meta device: its position tables are real."""
        config = self.checkpoint.json(f"{folder}/config.json")
        pretrained.refuse_quantized(config, folder)
        if "temporal_downsample" in config:  # diffusers knows only its own misspelling, and would take the default
            config.setdefault("temperal_downsample", config.pop("temporal_downsample"))
        with parameters_on_meta():
            self._own[folder] = self._class_of(folder, diffusers).from_config(config).eval()
        return self._own[folder]

    def encoder(self, folder: str, kept: str = "", **options: Any) -> Any:
        """Builds a transformers network, and returns it or its submodule `kept`."""
        kind = self._class_of(folder, transformers)
        pretrained.refuse_quantized(self.checkpoint.json(f"{folder}/config.json"), folder)
        if self._reading:
            network = pretrained.read(kind, self.checkpoint, self.build, subfolder=folder, **options)
        else:
            with torch.device("meta"):
                network = kind(kind.config_class.from_pretrained(**self.checkpoint.source, subfolder=folder))
        network = network.get_submodule(kept)
        self._read.append(network)
        return network

    def set_aside(self, network: nn.Module, name: str) -> Any:
        """Takes a submodule out of what `encoder` returned. It is not quantized, and not in the stage's identity."""
        self._aside.append(network.get_submodule(name))
        network.set_submodule(name, nn.Identity())
        return self._aside[-1]

    def weight_bytes(self) -> int:
        own = sum(weight_bytes(network, self.build) for network in self._own.values())
        aside = sum(weight.numel() for module in self._aside for weight in module.parameters())
        own += aside * self.build.dtype.itemsize
        return own + sum(pretrained.weight_bytes(network, self.build) for network in self._read)

    def fill(self) -> list[LoadedModel]:
        loaded = [pretrained.place(network, self.build) for network in self._read]
        for module in self._aside:
            module.to(self.build.home)
        for folder, network in self._own.items():
            loaded.append(
                load_weights(network, self.checkpoint, self.build, "", stem=f"{folder}/diffusion_pytorch_model")
            )
            network.to(self.build.home)  # its buffers
        return loaded


def parameters_on_meta() -> AbstractContextManager[Any]:
    """Within it, a new network's parameters are on the meta device, and its buffers are real."""
    return nn.modules.module.register_module_parameter_registration_hook(_to_meta)


def _to_meta(module: nn.Module, name: str, weight: Any) -> Any:
    if weight is None or weight.is_meta:  # a weight that is tied to another stays the same object
        return None
    return nn.Parameter(weight.to("meta"), requires_grad=False)
