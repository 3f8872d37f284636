"""Streams, events, and CUDA's check for calls that make the host wait."""

from contextlib import contextmanager

import torch

from tests.support.simulated_cuda.placement import current, resolve, unchecked

_waits_are_errors = False


def set_sync_debug_mode(mode):
    global _waits_are_errors
    _waits_are_errors = mode == "error"


def host_waits(operation):
    if _waits_are_errors:
        raise RuntimeError(f"called a synchronizing CUDA operation: {operation}")


class Event:
    def __init__(self, downloads):
        self._downloads = downloads

    def query(self):
        return not self._downloads

    def synchronize(self):
        with torch.inference_mode(), unchecked():
            for target, source in list(self._downloads):
                target.copy_(source)
        self._downloads.clear()


class Stream:
    def __init__(self, device=None):
        self.device = resolve(device or "cuda")
        self._downloads = []

    def download(self, target, source):
        """The target holds garbage until the stream's next event is awaited, so an early read shows."""
        self._downloads.append((target, source))
        return target.fill_(torch.nan if target.is_floating_point() else -1)

    def wait_stream(self, other):
        """All other work is done by the time that its call returns."""

    def record_event(self):
        event = Event(self._downloads)
        self._downloads = []
        return event


@contextmanager
def on_stream(stream):
    before = current.stream
    current.stream = stream
    try:
        yield
    finally:
        current.stream = before
