"""Streams, events, and CUDA's check for calls that make the host wait."""

import warnings
from contextlib import contextmanager

import torch

from tests.support.simulated_cuda.placement import current, resolve, unchecked

_sync_debug_mode = "default"


def set_sync_debug_mode(mode):
    global _sync_debug_mode
    _sync_debug_mode = mode


def host_waits(operation):
    if current.graph:
        raise RuntimeError(f"operation not permitted when stream is capturing: {operation}")
    if _sync_debug_mode == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation: {operation}")
    if _sync_debug_mode == "warn":
        warnings.warn(f"called a synchronizing CUDA operation: {operation}", stacklevel=1)


class Event:
    def __init__(self, device, downloads, uploads):
        self._device = device
        self._downloads, self._uploads = downloads, uploads

    def query(self):
        return not self._downloads

    def synchronize(self):
        if self._device != resolve("cuda"):  # CUDA allows it, at the price of a context on the thread's own device
            raise RuntimeError(f"a thread on {resolve('cuda')} waits for an event of {self._device}")
        _finish(self._downloads)
        _finish(self._uploads)


def _finish(copies):
    with torch.inference_mode(), unchecked():
        for target, source in list(copies):
            target.copy_(source)
    copies.clear()


class Stream:
    def __init__(self, device=None):
        self.device = resolve(device or "cuda")
        self._downloads, self._uploads = [], []

    def download(self, target, source):
        """The target holds garbage until the stream's next event is awaited, so an early read shows."""
        self._downloads.append((target, source))
        return target.fill_(torch.nan if target.is_floating_point() else -1)

    def upload(self, target, source):
        """On a side stream. It spoils the target at once, and fills it when another stream waits for the event."""
        self._uploads.append((target, source))
        return target.fill_(torch.nan if target.is_floating_point() else -1)

    def wait_event(self, event):
        _finish(event._uploads)

    def wait_stream(self, other):
        """All other work is done by the time that its call returns."""

    def record_event(self):
        event = Event(self.device, self._downloads, self._uploads)
        self._downloads, self._uploads = [], []
        return event


@contextmanager
def on_stream(stream):
    before = current.stream
    current.stream = stream
    try:
        yield
    finally:
        current.stream = before
