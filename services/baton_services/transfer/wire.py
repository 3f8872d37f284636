"""Named tensors on the wire.

Protobuf copies a payload several times on each side, which halves the rate of a large tensor. But every full chunk
after a tensor's first serialises to the same few bytes followed by its data. Those chunks travel as plain
memoryviews, and `serialize` and `parse` add and strip that preamble. The bytes on the wire are protobuf's own.
"""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from baton.rpc import tensors
from baton.rpc.server import Caller
from baton.rpc.tensors import CHUNK_BYTES, RawTensor
from baton.telemetry import metrics
from baton.v1.stage_pb2 import NamedChunk, RunResponse
from baton.v1.tensor_pb2 import TensorChunk

Message = RunResponse | memoryview

_PREAMBLE = RunResponse(tensor=NamedChunk(chunk=TensorChunk(data=bytes(CHUNK_BYTES)))).SerializeToString()
_PREAMBLE = _PREAMBLE[:-CHUNK_BYTES]


@dataclass(frozen=True)
class NamedTensor:
    """One guidance row's tensor or, when `start` is above 0, a later run of its tokens."""

    name: str
    row: int
    start: int
    tensor: RawTensor
    wait: Callable[[], object] | None = None  # blocks until its data has come from the GPU


def messages(named: NamedTensor) -> Iterator[Message]:
    for offset in tensors.chunk_offsets(named.tensor):
        if 0 < offset <= len(named.tensor.data) - CHUNK_BYTES:
            yield named.tensor.data[offset : offset + CHUNK_BYTES].data
        else:
            header = NamedChunk() if offset else NamedChunk(name=named.name, row=named.row, start=named.start)
            response = RunResponse(tensor=header)
            tensors.write_chunk(named.tensor, offset, response.tensor.chunk)
            yield response


async def send(named: NamedTensor, caller: Caller) -> None:
    if named.wait:
        await asyncio.to_thread(named.wait)
    metrics.HANDOFF_BYTES.inc(len(named.tensor.data))
    for message in messages(named):
        await caller.write(message)


def serialize(message: Message) -> bytes:
    return _PREAMBLE + message if isinstance(message, memoryview) else message.SerializeToString()


def parse(wire: bytes) -> Message:
    if len(wire) == len(_PREAMBLE) + CHUNK_BYTES and wire.startswith(_PREAMBLE):
        return memoryview(wire)[len(_PREAMBLE) :]
    return RunResponse.FromString(wire)


class TensorReader:
    def __init__(self, max_bytes: int) -> None:
        self._decoder = tensors.Decoder("tensors", max_bytes)
        self._place = "", 0, 0  # the name, the row and the start of the tensor that is being read

    def feed(self, message: Message) -> NamedTensor | None:
        """Returns the tensor that this message completes, if any."""
        if isinstance(message, memoryview):
            tensor = self._decoder.feed_data(message)
        else:
            if message.tensor.chunk.HasField("header"):
                self._place = message.tensor.name, message.tensor.row, message.tensor.start
            tensor = self._decoder.feed(message.tensor.chunk)
        return NamedTensor(*self._place, tensor) if tensor else None

    def close(self) -> None:
        self._decoder.close()
