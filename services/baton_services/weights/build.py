"""What a worker asks a family to build, and what it gets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from baton.config.choices import Offload, Quantization
from baton.config.topology import Kind
from baton_services.backends.checked import Backends
from baton_services.parallel.ranks import ALONE, Ranks
from baton_services.transfer.tensors import dtype_name

META = torch.device("meta")
Work = Literal["encode", "denoise", "decode"]


@dataclass(frozen=True)
class BuildConfig:
    kind: Kind
    own_prefix: bool
    device: torch.device
    dtype: torch.dtype
    quantize: Quantization | None = None  # the weights of the blocks' linear layers
    compile: bool = False
    ranks: Ranks = ALONE
    progress: Callable[[float], None] = lambda share: None  # gets the fraction of the weights read so far
    stage: str = ""  # the family's id for the stage, which tells apart several of one kind
    controlnets: Mapping[str, str] = field(default_factory=dict)  # each one's folder or hub name, by its name
    backends: Backends = field(default_factory=Backends)  # the model records in it what it has chosen
    offload: Offload = "none"
    stored: set[str] = field(default_factory=set)  # loading and estimating record in it the checkpoint's quantizations
    shared_file: int | None = None  # a launcher's, through which its workers that offload take turns on a device

    @property
    def home(self) -> torch.device:
        """Where the weights are loaded. Offloaded ones stay in the host's memory, and visit `device`."""
        return self.device if self.offload == "none" else torch.device("cpu")

    @property
    def precision(self) -> str:
        """The dtype and any quantization, such as "bfloat16+int8". It is part of the disk cache's keys."""
        kinds = [self.quantize, *(f"stored-{kind}" for kind in sorted(self.stored))]
        return "+".join([dtype_name(self.dtype), *filter(None, kinds)])


@dataclass(frozen=True)
class Component:
    """Networks that visit the device together when they are offloaded. The sizes are bytes of weights."""

    work: Work
    staying: int  # on the device at all times
    whole: int  # the others
    streamed: int  # the most of those on the device at once, when the blocks come one by one


@dataclass(frozen=True)
class MemoryEstimate:
    """What one rank will hold, from the configuration alone."""

    weight_bytes: int
    token_bytes: int  # of key/value state
    context_length: int
    max_state_bytes: int | None = None  # a ceiling for the default `kv_size`
    # Builds the stage's model on the meta device, in its dtypes, so that its activations can be counted.
    meta_model: Callable[[], Any] | None = None
    # Or else counts them itself, for a batch of so many requests. It returns the fields of `Activations`.
    count_activations: Callable[[int], dict[str, int]] | None = None
    image_side: int = 1024  # of the square picture that activations are counted for
    image_views: tuple[tuple[int, int], ...] = ()  # the height and width of each view of an input image of that size
    components: Callable[[], list[Component]] | None = None  # None if the stage cannot be offloaded


def cast_on_meta(module: nn.Module, dtype: torch.dtype) -> None:
    """Moves the module to the meta device, with its weights in the dtypes that loading would give them."""
    if getattr(module, "keeps_float32", False):
        dtype = torch.float32
    for name, weight in list(module.named_parameters(recurse=False)):
        module.register_parameter(name, nn.Parameter(weight.to(META, dtype), requires_grad=False))
    for name, buffer in list(module.named_buffers(recurse=False)):
        setattr(module, name, buffer.to(META))
    for child in module.children():
        cast_on_meta(child, dtype)


@dataclass(frozen=True)
class LoadedModel:
    model: Any  # a `SequenceModel`, an `EncoderModel`, a `DitModel` or a `StockModel`
    weights: int  # the number of parameters on this rank
    shared_id: str  # identifies the weights that all the stages hold
    stage_id: str  # identifies those that every worker of this kind holds
    whole_id: str  # identifies all that this stage holds
    adapters: dict[str, str] = field(default_factory=dict)  # a hash of each, by its name
    adapter_layers: Any = None  # an `AdapterLayers`, if adapters may be added while serving
