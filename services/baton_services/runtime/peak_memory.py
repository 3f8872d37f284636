"""Counts the most memory that some code holds at once. On the meta device it works at any size."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_AUTOCAST = {F.conv2d: torch.float16, F.scaled_dot_product_attention: torch.float16, F.group_norm: torch.float32}


class PeakMemory(TorchDispatchMode):
    """Follows the storages that operations make on the meta device, until each is freed.

    Use it under `torch.inference_mode`, where composite operations arrive whole. Attention and RMS norms then count
    as the fused kernels that a GPU has, which allocate only their results. The others are broken into their parts.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0  # in bytes
        self._live = 0

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function is aten._local_scalar_dense.default and arguments[0].is_meta:
            return torch.ones((), dtype=arguments[0].dtype).item()  # it has no value, and a library's checks want True
        if function is aten.scaled_dot_product_attention.default:
            result = _attention_output(*arguments[:3])
        elif function is aten.rms_norm.default:
            result = torch.empty_like(arguments[0])
        else:
            with self:
                result = function.decompose(*arguments, **options)
            if result is not NotImplemented:
                return result
            result = function(*arguments, **options)
        given = _storages((arguments, options))
        for key, storage in _storages(result).items():
            if key not in given:
                self._follow(storage)
        return result

    def _follow(self, storage: torch.UntypedStorage) -> None:
        self._live += storage.nbytes()
        self.peak = max(self.peak, self._live)
        weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size: int) -> None:
        self._live -= size


class _Autocast(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if dtype := _AUTOCAST.get(function):
            arguments, options = tree_map_only(Tensor, lambda tensor: tensor.to(dtype), (arguments, options))
        return function(*arguments, **options)


def with_autocast(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Runs an autoencoder with the casts of CUDA's float16 autocast, which the meta device does not have."""
    with _Autocast():
        return forward(x)


def _attention_output(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """[..., heads, tokens, d], laid out with the tokens before the heads, as the fused kernels write it."""
    *batch, heads, tokens, _ = queries.shape
    return queries.new_empty(*batch, tokens, heads, values.shape[-1]).transpose(-2, -3)


def _storages(tree: Any) -> dict[int, torch.UntypedStorage]:
    storages = (leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_meta)
    return {id(storage): storage for storage in storages}
