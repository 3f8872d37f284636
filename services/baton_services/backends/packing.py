"""Linear layers through oneDNN, with their weights laid out once in the order in which its kernels read them.

torch's usual product lays them out again at every call, which takes most of a decode step on a CPU.
"""

import ctypes
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from baton_services.backends.checked import Backends
from baton_services.backends.half_packing import fits_float16, half_packed
from baton_services.backends.lora import active_loras

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_TYPICAL_ROWS = 16
_TRIAL_OUTPUTS = 1024  # the check copies this many rows of a weight
_KERNELS_KEPT = "128"  # each batch size has its own, and the default 1,024 would take some 200 MiB


class Packed(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, shared: bool) -> None:
        """weight: [out, in]. A tied (`shared`) weight is not reordered, or it would be in memory twice."""
        super().__init__()
        reorder = torch.ops.mkldnn._reorder_linear_weight
        self.weight = weight if shared else reorder(weight.detach().contiguous(), _TYPICAL_ROWS)
        self.bias = bias
        self._has_gelu = False

    def forward(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], self.weight.shape[0])
        after: Any = ("gelu", [], "tanh") if self._has_gelu and not active_loras() else ("none", [], "")
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, *after)

    def take_gelu(self) -> Callable[[Tensor], Tensor]:
        """Fuses the tanh GELU that follows this layer into its product.

        Returns the activation to use instead, which applies the GELU only when active adapters prevent the fusion.
        """
        self._has_gelu = True
        return lambda x: F.gelu(x, approximate="tanh") if active_loras() else x


@contextmanager
def packing_called_layers(network: nn.Module, backends: Backends | None = None) -> Iterator[None]:
    """Packs the linear layers that are called within the `with` block.

    Others are left alone, since the model's own code may read their weights.
    """
    _limit_kernels()
    inputs: dict[str, Tensor] = {}  # each layer's first

    def note(name: str, layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        inputs.setdefault(name, arguments[0] if arguments else output)

    with ExitStack() as hooks:
        for name, module in network.named_modules():
            if type(module) in (nn.Linear, Conv1D):
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        yield
    backends = backends or Backends()
    by_input = [list(group) for _, group in groupby(inputs, key=lambda name: id(inputs[name]))]
    halved = _pack_in_float16(network, by_input, backends)
    pack(network, [name for name in inputs if name not in halved], Backends() if halved else backends)


def _pack_in_float16(network: nn.Module, groups: list[list[str]], backends: Backends) -> set[str]:
    """Replaces the layers if float16 holds all their weights, and returns their names. A group shares its input."""

    def weights_of(names: Iterable[str]) -> list[Tensor]:
        return [_weight_of(network.get_submodule(name)) for name in names]

    names = list(chain(*groups))
    if not (names and all(_supported(weight) and fits_float16(weight) for weight in weights_of(names))):
        return set()
    first = network.get_submodule(names[0])
    if not _passes_check(first, backends, "fbgemm", lambda weight, bias: half_packed([weight], [bias])[0]):
        return set()

    # A tied weight's copy comes on top of it, so the other layers must save as much.
    tied = _tied(network, names)
    if 2 * sum(map(Tensor.numel, weights_of(tied))) > sum(map(Tensor.numel, weights_of(names))):
        groups = [group for group in groups if tied.isdisjoint(group)]
    for group in groups:
        biases: list[Any] = [network.get_submodule(name).bias for name in group]
        for name, layer in zip(group, half_packed(weights_of(group), biases), strict=True):
            network.set_submodule(name, layer)
    release_freed_memory()
    return set(chain(*groups))


def _tied(network: nn.Module, names: Iterable[str]) -> set[str]:
    uses = Counter(id(weight) for _, weight in network.named_parameters(remove_duplicate=False))
    return {name for name in names if uses[id(network.get_submodule(name).weight)] > 1}


def _limit_kernels() -> None:
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, _KERNELS_KEPT)


def pack(network: nn.Module, names: Iterable[str], backends: Backends | None = None, reorder: bool = True) -> bool:
    """Replaces the named layers with `Packed` ones, if oneDNN takes their weights and passes its check.

    Returns whether it did. Without `reorder` the weights keep their layout.
    """
    names = [name for name in names if _supported(_weight_of(network.get_submodule(name)))]
    make = partial(Packed, shared=False)
    if not (names and _passes_check(network.get_submodule(names[0]), backends or Backends(), "onednn", make)):
        return False
    tied = _tied(network, names)
    for name in names:
        layer: Any = network.get_submodule(name)
        packed: Any = Packed(_weight_of(layer), layer.bias, shared=name in tied or not reorder)
        packed.shard = getattr(layer, "shard", None)
        network.set_submodule(name, packed)
    release_freed_memory()
    return True


def keep_freed_memory() -> None:
    """Has glibc keep a pass's activations for the next pass, which otherwise faults in every page of them again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        mallopt(_M_TOP_PAD, 64 << 20)  # or a thread's arena would unmap its heaps of this size
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def release_freed_memory() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc would keep the memory of the old layouts
        trim(0)


def _weight_of(layer: Any) -> Tensor:
    """[out, in]."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _passes_check(layer: Any, backends: Backends, name: str, make: Callable[[Tensor, Any], nn.Module]) -> bool:
    _limit_kernels()
    weight = _weight_of(layer)[:_TRIAL_OUTPUTS]
    bias = None if layer.bias is None else layer.bias[:_TRIAL_OUTPUTS]
    x = torch.randn(_TYPICAL_ROWS, weight.shape[1], generator=torch.Generator().manual_seed(0)).to(weight.dtype)

    def trial(packed: bool) -> Tensor:
        return make(weight, bias)(x) if packed else F.linear(x, weight, bias)

    return backends.choose("linear layers", trial, False, {name: True})


def _supported(weight: Tensor) -> bool:
    if not (type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    return weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
