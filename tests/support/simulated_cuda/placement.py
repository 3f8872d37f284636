"""Which device a tensor is on. The mark is on the storage, so views share it."""

import threading
import weakref

import torch
from torch import Tensor

CPU = torch.device("cpu")
real_device = torch._C.TensorBase.device.__get__
unchecked = torch._C.DisableTorchFunction


class _ThreadState(threading.local):
    """What CUDA and torch keep for each thread."""

    device_index = 0
    stream = None
    autocast_dtype = None
    graph = None  # the one that is being captured


class _Usage:
    """The bytes of this process's marked storages, on all its devices."""

    held = peak = 0
    limit = float("inf")
    _lock = threading.RLock()  # the collector may free a storage at any line

    def follow(self, storage):
        self._add(storage.nbytes())
        weakref.finalize(storage, self._add, -storage.nbytes())
        if self.held > self.limit:
            raise torch.OutOfMemoryError("CUDA out of memory")

    def _add(self, size):
        with self._lock:
            self.held += size
            self.peak = max(self.peak, self.held)


current, usage = _ThreadState(), _Usage()


def tensors_in(*values):
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += tensors_in(*value)
    return tensors


def _storages(tensor):
    if hasattr(tensor, "__tensor_flatten__"):  # torchao's tensors are where their parts are
        names, _ = tensor.__tensor_flatten__()
        return [storage for name in names for storage in _storages(getattr(tensor, name))]
    if tensor.is_mkldnn:
        return []
    return [tensor.untyped_storage()]


def device_of(tensor):
    with unchecked():
        for storage in _storages(tensor):
            if hasattr(storage, "simulated_device"):
                return storage.simulated_device
        return real_device(tensor)


def place(result, device):
    """Marks the unmarked tensors of an operation's result, and returns the result."""
    if device.type != "cuda":
        return result
    with unchecked():
        for tensor in tensors_in(result):
            if device_of(tensor) == CPU:
                for storage in _storages(tensor):
                    storage.simulated_device = device
                    usage.follow(storage)
    return result


def pin(tensor):
    tensor.untyped_storage().simulated_pin = True
    return tensor


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "simulated_pin")


def resolve(device):
    """A bare `cuda` is the calling thread's device."""
    if isinstance(device, int):
        return torch.device("cuda", device)
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", current.device_index)
    return device


def backing(device):
    """Where the values of a tensor on that device really are."""
    return CPU if device.type == "cuda" else device
