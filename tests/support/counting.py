"""Counts the operations that some code asks of its device. On the meta device it works at any size."""

from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


@dataclass(frozen=True)
class Operation:
    name: str  # such as "aten.mm"
    read: int  # the bytes of its tensor arguments
    written: int  # the bytes of its results


def _bytes(tree):
    return sum(leaf.numel() * leaf.element_size() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


class Counting(TorchDispatchMode):
    """Records each operation with a result on the device, apart from views and bare allocations."""

    def __init__(self, device="meta"):
        super().__init__()
        self.operations = []
        self._device = device

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        name = str(function.overloadpacket)
        tensors = [leaf for leaf in tree_leaves((arguments, result)) if isinstance(leaf, torch.Tensor)]
        on_device = any(tensor.device.type == self._device for tensor in tensors)
        if on_device and not (function.is_view or "empty" in name or name == "aten._unsafe_view"):
            self.operations.append(Operation(name, _bytes((arguments, options)), _bytes(result)))
        return result
