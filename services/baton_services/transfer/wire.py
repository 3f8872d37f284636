"""Key/value state on the wire.

Protobuf copies a payload several times on each side, which halves the rate of a large tensor. But every full chunk
after a tensor's first serialises to the same few bytes followed by its data. Those chunks travel as plain
memoryviews, and `serialize` and `parse` add and strip that preamble. The bytes on the wire are protobuf's own.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from baton.rpc import tensors
from baton.rpc.tensors import CHUNK_BYTES, RawTensor
from baton.v1.stage_pb2 import RunResponse, StateChunk
from baton.v1.tensor_pb2 import TensorChunk

Message = RunResponse | memoryview

_PREAMBLE = RunResponse(state=StateChunk(tensor=TensorChunk(data=bytes(CHUNK_BYTES)))).SerializeToString()[
    :-CHUNK_BYTES
]


@dataclass(frozen=True)
class State:
    row: int
    start: int
    tensor: RawTensor  # [layers, 2, kv heads, tokens, d]
    wait: Callable[[], object] | None = None  # until its data has come from the GPU


def messages(state: State) -> Iterator[Message]:
    for offset in tensors.chunk_offsets(state.tensor):
        if 0 < offset <= len(state.tensor.data) - CHUNK_BYTES:
            yield state.tensor.data[offset : offset + CHUNK_BYTES].data
        else:
            response = RunResponse(state=StateChunk() if offset else StateChunk(row=state.row, start=state.start))
            tensors.write_chunk(state.tensor, offset, response.state.tensor)
            yield response


def serialize(message: Message) -> bytes:
    return _PREAMBLE + message if isinstance(message, memoryview) else message.SerializeToString()


def parse(wire: bytes) -> Message:
    if len(wire) == len(_PREAMBLE) + CHUNK_BYTES and wire.startswith(_PREAMBLE):
        return memoryview(wire)[len(_PREAMBLE) :]
    return RunResponse.FromString(wire)


class StateReader:
    def __init__(self, max_bytes: int) -> None:
        self._decoder = tensors.Decoder("state", max_bytes)
        self._row = self._start = 0

    def feed(self, message: Message) -> State | None:
        """Returns the state that this message completes, if any."""
        if isinstance(message, memoryview):
            tensor = self._decoder.feed_data(message)
        else:
            if message.state.tensor.HasField("header"):
                self._row, self._start = message.state.row, message.state.start
            tensor = self._decoder.feed(message.state.tensor)
        return State(self._row, self._start, tensor) if tensor else None

    def close(self) -> None:
        self._decoder.close()
