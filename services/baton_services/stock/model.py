"""A checkpoint's components, and the pipelines that are built from them."""

import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from baton.config.step_caches import CONFIGS
from baton_services.backends.checked import Backends
from baton_services.models.interfaces import TensorSpec
from baton_services.offload.layout import component_of
from baton_services.offload.offloader import Offloader
from baton_services.stock import siblings
from baton_services.stock.hollow import hollow_out
from baton_services.stock.memo import Memo
from baton_services.stock.merging import Layouts
from baton_services.stock.networks import intercept, is_autoencoder, pose_as_float32
from baton_services.stock.siblings import Sibling
from baton_services.stock.tape import tape_blocks
from baton_services.weights.build import Component, Work
from baton_services.weights.components import CONTROLNET, Components

RECORD = "record"  # the tensor that crosses between the stages: the bytes of `record.to_bytes`
VIDEOS = "videos"  # the same for the stage that decodes
Size = tuple[int, int]  # width, height


@dataclass
class Task:
    name: str
    controlnet: str  # empty for none
    sibling: Sibling
    trial_options: dict[str, Any] = field(default_factory=dict)  # those with which it ran
    # The trial on the weights finds these. See `PipelineTask` in stage.proto.
    fixed_steps: int = 0
    own_size: Size | None = None  # what a class that takes no size drew
    scale: int = 0
    several_images: bool = False
    defers_decoding: bool = False  # see `DeferredDecoding`

    @property
    def controlnets(self) -> tuple[str, ...]:
        return (self.controlnet,) if self.controlnet else ()


@dataclass
class Findings:
    tasks: list[Task]
    splits: bool = False  # into an encoder stage and a DiT stage
    previews: bool = False
    scheduler: Any = None  # the pipeline's, if in every task it gets a prediction of the latents' shape
    scales_input: bool = False  # every task calls its `scale_model_input`
    layouts: Layouts = field(default_factory=dict)
    denoisers: list[str] = field(default_factory=list)  # the networks that run in every step
    depths: dict[str, int] = field(default_factory=dict)  # of the denoisers, if the blocks of each can be skipped
    rows_first: bool = True  # their blocks' streams can be split by row
    residual_bytes_per_pixel: float = 0  # of all a step's passes
    latent_bytes_per_pixel: float = 12

    @property
    def depth(self) -> int:
        return min(self.depths.values(), default=0)

    @property
    def step_caches(self) -> list[str]:
        return list(CONFIGS) if self.depths else ["step_cache"] if self.denoisers else []


class StockModel:
    """It starts with every network hollow. `put` gives one its weights."""

    context_length = 1 << 30  # of the record, in bytes
    compile_blocks: Callable[[Backends], None]  # only in a DiT stage that is to be compiled

    @property
    def reads(self) -> dict[str, TensorSpec]:
        names = [VIDEOS] if self.only_decodes else [RECORD] if self.findings.splits else []
        return dict.fromkeys(names, TensorSpec((None,), upper_bound=256))

    def __init__(
        self, components: Components, device: torch.device, dtype: torch.dtype, offloader: Offloader | None = None
    ) -> None:
        self.components, self.device, self.dtype = components, device, dtype
        self.offloader = offloader
        self.encoders = components.encoders
        self.networks: dict[str, Any] = {}
        self.absent: dict[str, Tensor] = {}  # each hollow network's one number
        self.is_imitating = False
        self.only_decodes = False
        self.findings = Findings([])
        self.controlnet_ids: dict[str, str] = {}  # a hash of each one's weights
        self.memo = Memo()
        self.lock = threading.Lock()  # autoencoders keep state during a call, and previews run beside the engine
        self.modules = nn.ModuleList()  # the networks that have weights
        self._pipelines: dict[tuple[type, tuple[str, ...]], Any] = {}
        self._siblings: dict[bool, list[Sibling]] = {}
        self.problems: list[Exception] = []  # why some classes could not be built
        for name in components.networks:
            network = self.networks[name] = components.without_weights(name)
            self.absent[name] = hollow_out(network, device, components.dtype_of(name, dtype))
            intercept(name, network, name in self.encoders)

    def put(self, name: str, network: Any) -> None:
        if self.offloader:  # first, so that a call which pauses, or which the memo answers, takes no turn
            self.offloader.add(self._component_of(name)[0], network)
        if len(self.networks) == 1 and network.dtype != torch.float32:
            pose_as_float32(network)
        if is_autoencoder(network) and hasattr(network, "encode"):
            network.encode = self.memo.wrap(name, network.encode)
        elif tower := _vision_tower(network):
            tower.forward = self.memo.wrap(name, tower.forward)
        intercept(name, network, name in self.encoders)
        self.networks[name] = network
        self.modules.append(network)
        del self.absent[name]
        self._pipelines.clear()

    def _component_of(self, name: str) -> tuple[str, Work]:
        """The denoisers and the ControlNets alternate within a step, so they have the device together."""
        if name in self.encoders:
            return name, "encode"
        return (name, "decode") if is_autoencoder(self.networks[name]) else ("denoisers", "denoise")

    def offloaded_sizes(self, weight_bytes: Mapping[str, int], dtype: torch.dtype) -> list[Component]:
        """`weight_bytes` has each network that a stage holds."""
        groups = defaultdict(list)
        for name in weight_bytes:
            groups[self._component_of(name)].append(name)
        sizes = []
        for (_, work), names in groups.items():
            networks = [self.components.without_weights(name) for name in names]
            sizes.append(component_of(work, networks, sum(weight_bytes[name] for name in names), dtype.itemsize))
        return sizes

    @contextmanager
    def imitating(self) -> Iterator[None]:
        """Within the block, hollow encoders run and give random values."""
        numbers = [self.absent[name] for name in self.encoders if name in self.absent]
        self.is_imitating = True
        for number in numbers:
            number.fill_(1)
        try:
            yield
        finally:
            self.is_imitating = False
            for number in numbers:
                number.fill_(torch.nan)

    def siblings(self, controlled: bool) -> list[Sibling]:
        if controlled not in self._siblings:
            self._siblings[controlled] = list(self._find_siblings(controlled))
        return self._siblings[controlled]

    def _find_siblings(self, controlled: bool) -> Iterator[Sibling]:
        configs = (getattr(network, "config", None) for network in self.networks.values())
        embeds_guidance = any(getattr(config, "guidance_embeds", False) for config in configs)
        for kind in siblings.sibling_classes(self.components.kind, controlled):
            try:
                pipeline = self.pipeline(kind, self.components.controlnets[:1] if controlled else ())
            except Exception as error:  # it needs a component that the checkpoint lacks
                self.problems.append(error)
                continue
            sibling = siblings.describe(pipeline, controlled, embeds_guidance)
            if not controlled or "control" in sibling.arguments:
                yield sibling

    def pipeline(self, kind: type, controlnets: Sequence[str]) -> Any:
        """The instance that calls make their copies of."""
        key = kind, tuple(controlnets)
        if key not in self._pipelines:
            parts = {name: part for name, part in self.networks.items() if not name.startswith(CONTROLNET)}
            parts |= self.components.others
            if chosen := [self.networks[CONTROLNET + name] for name in controlnets]:
                parts["controlnet"] = chosen if len(chosen) > 1 else chosen[0]
            build = _build_modular if siblings.is_modular(kind) else _build_classic
            self._pipelines[key] = build(kind, parts, self.components.index)
        return self._pipelines[key]


def _build_classic(kind: Any, parts: Mapping[str, Any], index: Mapping[str, Any]) -> Any:
    arguments = {}
    for name, parameter in inspect.signature(kind).parameters.items():
        if name in parts:
            arguments[name] = parts[name]
        elif name in index:
            arguments[name] = None if index[name] == [None, None] else index[name]
        elif parameter.default is parameter.empty and name in kind._optional_components:
            arguments[name] = None
    pipeline = kind(**arguments)
    for own in (pipeline, *vars(pipeline).values()):
        if hasattr(own, "set_progress_bar_config"):
            own.set_progress_bar_config(disable=True)
    return pipeline


def _build_modular(kind: Any, parts: Mapping[str, Any], index: Mapping[str, Any]) -> Any:
    """The index is cut down to its plain values, so that diffusers loads nothing that it names."""
    pipeline = kind(modular_config_dict={name: value for name, value in index.items() if not _is_component(value)})
    pipeline.register_components(**{name: part for name, part in parts.items() if name in pipeline.component_names})
    _silence(pipeline._blocks)
    tape_blocks(pipeline)
    return pipeline


def _is_component(entry: Any) -> bool:
    return isinstance(entry, list) and len(entry) > 1 and isinstance(entry[0], str | None)


def _silence(block: Any) -> None:
    block._progress_bar_config = {"disable": True}
    for inner in block.sub_blocks.values():
        _silence(inner)


def _vision_tower(network: Any) -> nn.Module | None:
    """The part of a vision-language model that sees only the picture."""
    config = getattr(network.config, "vision_config", None)
    towers = (part for part in network.modules() if type(getattr(part, "config", None)) is type(config))
    return next(towers, None) if config else None
