"""CUDA graphs. A capture records torch's calls, and a replay repeats them on the same storages with no Python between.

So a value that the host passed in is frozen, and a tensor that was replaced since the capture is not seen.
"""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tests.support.simulated_cuda.placement import CPU, current, device_of, tensors_in, unchecked


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _freeze(tensor):
    """A kernel takes a host scalar by value."""
    return tensor.clone() if tensor.ndim == 0 and device_of(tensor) == CPU else tensor


class Graph:
    def __init__(self):
        self._calls = []

    def record(self, function, args, kwargs, result=None):
        with unchecked():
            inputs = tensors_in(*args, *kwargs.values())
            if all(device_of(tensor) == CPU for tensor in inputs + tensors_in(result)):
                return
            known = {_address(tensor) for tensor in inputs if not hasattr(tensor, "__tensor_flatten__")}
            made = {index: tensor for index, tensor in enumerate(tensors_in(result)) if _address(tensor) not in known}
            self._calls.append((function, *tree_map_only(Tensor, _freeze, (args, kwargs)), made))

    def forget_results(self):
        """A real capture computes nothing."""
        with unchecked():
            for *_, made in self._calls:
                for tensor in made.values():
                    tensor.fill_(torch.nan if tensor.is_floating_point() else 0)

    def replay(self):
        for function, args, kwargs, made in self._calls:
            results = tensors_in(function(*args, **kwargs))
            with unchecked():
                for index, tensor in made.items():
                    tensor.copy_(results[index])


@contextmanager
def capturing(graph, pool=None, stream=None, capture_error_mode="global"):
    current.graph = graph
    try:
        yield
    finally:
        current.graph = None
    graph.forget_results()
