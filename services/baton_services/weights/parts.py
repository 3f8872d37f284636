"""The networks in a checkpoint's folders."""

import logging
import warnings
from dataclasses import replace
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor, nn

from baton.config.checkpoint import INDEX, Checkpoint
from baton.errors import unusable
from baton_services.backends import fp8
from baton_services.weights import pretrained
from baton_services.weights.assembly import Assembly, assembly_for, mark_sizes
from baton_services.weights.build import BuildConfig, LoadedModel
from baton_services.weights.identity import combine, merge_digests
from baton_services.weights.loader import load_weights, weight_bytes
from baton_services.weights.sources import Source, parameters_on_meta, replaced
from baton_services.weights.storage import CHANNELS_LAST

diffusers.utils.logging.disable_default_handler()  # its lines are not JSON
diffusers.utils.logging.add_handler(logging.NullHandler())
diffusers.utils.logging.disable_progress_bar()
warnings.filterwarnings("ignore", "The `local_dir_use_symlinks` argument")  # diffusers passes it to the hub's client


class Parts:
    """Builds networks without weights and fills them later, so that the same code serves the memory estimate."""

    def __init__(self, checkpoint: Checkpoint, build: BuildConfig, reading: bool) -> None:
        self.checkpoint = checkpoint
        self.build, self._reading = build, reading
        self._own: dict[Source, nn.Module] = {}  # diffusers' networks, which Baton fills
        self._read: dict[Source, nn.Module] = {}  # the parts of transformers' that a stage keeps
        self._aside: list[nn.Module] = []

    def _class_of(self, folder: str, library: Any) -> Any:
        _, name = self.checkpoint.json(INDEX).get(folder) or (None, None)
        if not hasattr(library, str(name)):
            raise unusable(f"{self.checkpoint.file(INDEX)} must name a class of {library.__name__} for {folder}")
        return getattr(library, str(name))

    def _source(self, folder: str, library: Any) -> Source:
        return replaced(Source(self._class_of(folder, library), self.checkpoint, folder, folder), self.checkpoint)

    def scheduler(self) -> Any:
        kind, config = self._class_of("scheduler", diffusers), self.checkpoint.json("scheduler/scheduler_config.json")
        if kind is not diffusers.FlowMatchEulerDiscreteScheduler:
            raise pretrained.Unservable(f"its scheduler is {kind.__name__}; Baton has FlowMatchEulerDiscreteScheduler")
        if key := next((key for key in ("stochastic_sampling", "invert_sigmas") if config.get(key)), None):
            raise pretrained.Unservable(f"its scheduler sets {key}")
        return kind.from_config(config)

    def network(self, folder: str) -> Any:
        """Builds a diffusers network. Only its parameters start on the meta device: its position tables are real."""
        source = self._source(folder, diffusers)
        config = source.unquantized_config()
        if "temporal_downsample" in config:  # diffusers knows only its own misspelling, and would take the default
            config.setdefault("temperal_downsample", config.pop("temporal_downsample"))
        with parameters_on_meta():
            network = self._own[source] = source.kind.from_config(config).eval()
        return network

    def encoder(self, folder: str, kept: str = "", **options: Any) -> Any:
        """Builds a transformers network, and returns it or its submodule `kept`."""
        source = self._source(folder, transformers)
        if self._reading:
            network = pretrained.read(source, self.build, kept, **options)
        else:
            with torch.device("meta"):
                network = source.without_weights(torch.float32)
            if self.build.device.type != "meta":
                mark_sizes(source, network, self.build, kept)
        self._read[source] = network.get_submodule(kept)
        return self._read[source]

    def set_aside(self, network: nn.Module, name: str) -> Any:
        """Takes a submodule out of what `encoder` returned. It is not quantized, and not in the stage's identity."""
        self._aside.append(network.get_submodule(name))
        network.set_submodule(name, nn.Identity())
        return self._aside[-1]

    def weight_bytes(self) -> int:
        size = sum(pretrained.weight_bytes(network, self.build) for network in self._read.values())
        size += sum(pretrained.weight_bytes(module, replace(self.build, quantize=None)) for module in self._aside)
        for source, network in self._own.items():
            mark_sizes(source, network, self.build)
            count = pretrained.weight_bytes if pretrained.is_stored_small(network) else weight_bytes
            size += count(network, self.build)
        return size

    def fill(self) -> list[LoadedModel]:
        loaded = [pretrained.place(network, self.build, source) for source, network in self._read.items()]
        for module in self._aside:
            module.to(self.build.home)
        for source, network in self._own.items():
            loaded.append(self._fill(source, network))
            network.to(self.build.home)  # its buffers
        return loaded

    def _fill(self, source: Source, network: nn.Module) -> LoadedModel:
        if found := assembly_for(source, lambda: network):
            loaded = self._assemble(found[0], network)
        else:
            loaded = load_weights(network, source.checkpoint, self.build, "", stem=source.stem)
        if source.own_settings:
            return replace(loaded, whole_id=combine({"": (loaded.whole_id + source.own_settings).encode()}))
        return loaded

    def _assemble(self, assembly: Assembly, network: nn.Module) -> LoadedModel:
        """It quantizes each weight as it is read, so that a network need never fit in its wider dtype."""
        build = self.build
        assembly.mark_sizes(build)
        blocks = [block for block in network.modules() if getattr(block, "quantizable", False)]
        layers = {layer for block in blocks for layer in block.modules()}
        to_quantize = layers if layers and pretrained.is_to_quantize(network, build) else set()

        def finish(layer: nn.Module, tensor: Tensor) -> Tensor:
            if layer in to_quantize and tensor.ndim > 1:
                return pretrained.quantized(tensor, build)
            return tensor.to(build.home, memory_format=CHANNELS_LAST.get(tensor.ndim, torch.preserve_format))

        def fill() -> dict[str, str]:
            return {name: digest.hex() for name, digest in assembly.fill(build, finish).items()}

        weights_id = combine(merge_digests(build.ranks.all_gather(fill), build.ranks.tensor))
        if build.quantize == "fp8":
            fp8.choose_products(network, build.backends, build.device)
        count = sum(weight.numel() for weight in network.parameters())
        return LoadedModel(network, count, weights_id, weights_id, weights_id)
