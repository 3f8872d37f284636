"""Messages from one rank's host to all the others': a JSON value, and bytes beside it."""

import json
import struct
from typing import Any

import torch
import torch.distributed as dist

_LENGTHS = struct.Struct("<2Q")  # of the JSON, and of the bytes
_MIN_FRAME = 4096
_MAX_FRAME = 1 << 19  # holds the block tables of a full batch at the longest context


class Messages:
    """A receiver must know a message's size, so each is sent in a frame whose size all the ranks know.

    What does not fit follows in a second broadcast, which is rare, since the frame grows at once and shrinks slowly.
    """

    def __init__(self, host: Any) -> None:
        self._host = host  # a gloo group
        self._frame = _MIN_FRAME

    def broadcast(self, value: Any, source: int, data: bytes = b"") -> tuple[Any, bytearray]:
        wire = bytearray(self._frame)
        if dist.get_rank() == source:
            text = json.dumps(value).encode()
            wire = bytearray((_LENGTHS.pack(len(text), len(data)) + text + data).ljust(self._frame))
        dist.broadcast(torch.frombuffer(wire, dtype=torch.uint8, count=self._frame), source, self._host)
        text_length, data_length = _LENGTHS.unpack_from(wire)
        text_end = _LENGTHS.size + text_length
        end = text_end + data_length
        if end > self._frame:
            wire = wire.ljust(end)
            dist.broadcast(torch.frombuffer(wire, dtype=torch.uint8, offset=self._frame), source, self._host)
        self._frame = min(_MAX_FRAME, max(_MIN_FRAME, 2 * end, self._frame * 63 // 64))
        return json.loads(wire[_LENGTHS.size : text_end]), wire[text_end:end]
