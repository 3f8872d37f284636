"""Uploads each block on a side stream while the one before it runs.

The device has two slots, each the size of the largest block. Events order the streams: an upload waits for the last
kernel that read its slot, and a block's kernels wait for its upload. So the host never waits, and nothing is allocated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from baton_services.offload.bundle import Bundle
from baton_services.offload.layout import SLOTS


@dataclass
class _Slot:
    buffer: Tensor
    read: Any  # an event of the computing stream, after which the buffer may be overwritten
    block: Bundle | None = None
    filled: Any = None  # an event of the side stream


class BlockStream:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._side = torch.cuda.Stream(device)
        self._size = 0
        # The block that came after each the last time. Step caches skip some, and a network may have its own order.
        self._after: dict[Bundle, Bundle] = {}
        self._slots: list[_Slot] = []  # the running block's, then the next one's
        self._running: Bundle | None = None

    def add(self, blocks: Sequence[Bundle]) -> None:
        self._after.update(zip(blocks, [*blocks[1:], *blocks[:1]], strict=True))
        self._size = max((block.size for block in self._after), default=0)

    def open(self) -> None:
        buffers = [torch.empty(self._size, dtype=torch.uint8, device=self._device) for _ in range(SLOTS)]
        allocated = torch.cuda.current_stream(self._device).record_event()
        self._slots = [_Slot(buffer, allocated) for buffer in buffers]

    def close(self) -> None:
        """Call it once the device has finished its work."""
        if self._running:
            self._running.detach()
        self._slots, self._running = [], None

    def bring(self, block: Bundle) -> None:
        """Makes `block` the one whose weights are on the device."""
        if block is self._running:
            return
        computing = torch.cuda.current_stream(self._device)
        previous, own = self._slots
        if self._running:
            self._running.detach()
            self._after[self._running] = block
            previous.read = computing.record_event()
        self._slots, self._running = [own, previous], block
        self._fill(own, block)
        computing.wait_event(own.filled)
        block.attach(own.buffer)
        # Pageable memory makes the host wait, so such a block is better sent once this one's kernels are queued.
        if (following := self._after[block]) is not block and following.is_pinned:
            self._fill(previous, following)

    def _fill(self, slot: _Slot, block: Bundle) -> None:
        if slot.block is not block:
            self._side.wait_event(slot.read)
            with torch.cuda.stream(self._side):
                block.upload(slot.buffer)
            slot.block, slot.filled = block, self._side.record_event()
