"""Copies between a GPU and the host, through pinned memory and on side streams. On a CPU they do nothing."""

from functools import cache

import torch
from torch import Tensor


@cache
def _stream(device: torch.device, direction: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Download:
    def __init__(self, tensor: Tensor) -> None:
        """Starts copying the tensor to the host. Nothing may write to the tensor afterwards."""
        self.host = tensor  # its values are there after `wait`
        self._device = tensor.device
        self.arrival: torch.cuda.Event | None = None
        if tensor.is_cuda:
            stream = _stream(tensor.device, "down")
            stream.wait_stream(torch.cuda.current_stream(tensor.device))
            with torch.cuda.stream(stream):
                self.host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
                self.host.copy_(tensor, non_blocking=True)
            tensor.record_stream(stream)
            self.arrival = stream.record_event()

    @property
    def done(self) -> bool:
        return self.arrival is None or self.arrival.query()

    def wait(self) -> Tensor:
        """Any thread may call it."""
        if self.arrival:
            torch.cuda.set_device(self._device)  # or a new thread would open a context on GPU 0
            self.arrival.synchronize()
        return self.host


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies the tensor to the device without blocking the host.

    The copy overlaps the work that is already queued, and later work waits for it.
    """
    if device.type != "cuda":
        return tensor
    stream, compute = _stream(device, "up"), torch.cuda.current_stream(device)
    with torch.cuda.stream(stream):
        moved = pinned(tensor).to(device, non_blocking=True)
    compute.wait_stream(stream)
    moved.record_stream(compute)
    return moved


def upload_small(tensor: Tensor, device: torch.device) -> Tensor:
    """Like `upload`, but in turn with the queued work, which takes fewer calls."""
    return (pinned(tensor) if device.type == "cuda" else tensor).to(device, non_blocking=True)


def pinned(tensor: Tensor) -> Tensor:
    """A host tensor's copy, which a GPU can read while the host goes on. A GPU's tensor is returned as it is."""
    if tensor.is_cuda:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
