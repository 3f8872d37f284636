"""The tensor codec: a header, then the bytes in chunks. It needs no torch, so the gateway and clients can use it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from baton.config.limits import MAX_REQUEST_BYTES
from baton.errors import invalid
from baton.v1 import tensor_pb2
from baton.v1.gateway_pb2 import GenerateResponse, OutputChunk
from baton.v1.stage_pb2 import RunResponse
from baton.v1.tensor_pb2 import Tensor, TensorChunk, TensorHeader

CHUNK_BYTES = 1 << 20  # well under the 4 MiB that a default gRPC receiver takes
MAX_DIMENSIONS = 16
ITEM_BYTES = {
    "float32": 4, "float16": 2, "bfloat16": 2, "float64": 8,
    "int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint8": 1, "bool": 1,
}  # fmt: skip
_WIRE_TYPES = {name: getattr(tensor_pb2, f"DATA_TYPE_{name.upper()}") for name in ITEM_BYTES}
_NAMES = {wire: name for name, wire in _WIRE_TYPES.items()}
Response = TypeVar("Response", GenerateResponse, RunResponse)


@dataclass(frozen=True)
class RawTensor:
    dtype: str  # a key of ITEM_BYTES
    shape: tuple[int, ...]
    data: NDArray[np.uint8]  # flat, row-major

    @classmethod
    def of(cls, array: NDArray[Any]) -> "RawTensor":
        little = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        return cls(array.dtype.name, array.shape, little.reshape(-1).view(np.uint8))

    def to_array(self) -> NDArray[Any]:
        """Returns the tensor as an array. bfloat16 becomes float32, since numpy does not have it."""
        if self.dtype == "bfloat16":
            return (self.data.view("<u2").astype(np.uint32) << 16).view(np.float32).reshape(self.shape)
        return self.data.view(np.dtype(self.dtype).newbyteorder("<")).reshape(self.shape)


def to_message(tensor: RawTensor) -> Tensor:
    return Tensor(dtype=_WIRE_TYPES[tensor.dtype], shape=tensor.shape, data=tensor.data.tobytes())


def from_message(field: str, message: Tensor) -> RawTensor:
    decoder = Decoder(field, 2 * MAX_REQUEST_BYTES)  # twice, since the gateway converts embeddings to float32
    decoder.begin(message)
    tensor = decoder.feed_data(message.data)
    decoder.close()
    assert tensor
    return tensor


def read_floats(field: str, message: Tensor) -> NDArray[np.float32]:
    tensor = from_message(field, message)
    if "float" not in tensor.dtype:
        raise invalid(field, f"must be a tensor of floats, got {tensor.dtype}")
    with np.errstate(over="ignore"):
        values = tensor.to_array().astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        raise invalid(field, "has NaN, infinity or a value beyond float32")
    return values


def chunk_offsets(tensor: RawTensor) -> range:
    return range(0, max(len(tensor.data), 1), CHUNK_BYTES)


def write_chunk(tensor: RawTensor, offset: int, into: TensorChunk) -> None:
    """Fills a field of the outgoing message in place. Nesting a finished chunk would serialise it at every level."""
    into.data = tensor.data[offset : offset + CHUNK_BYTES].tobytes()
    if offset == 0:
        into.header.dtype = _WIRE_TYPES[tensor.dtype]
        into.header.shape.extend(tensor.shape)


def output_responses(kind: type[Response], name: str, tensor: RawTensor) -> Iterator[Response]:
    for offset in chunk_offsets(tensor):
        response = kind(output=OutputChunk(name=name))
        write_chunk(tensor, offset, response.output.tensor)
        yield response


class Decoder:
    """Reads a stream of tensors. It allocates each one once, from its header, and copies the chunks into it."""

    def __init__(self, field: str, max_bytes: int) -> None:
        self._field = field
        self._max_bytes = max_bytes
        self._open: RawTensor | None = None
        self._filled = 0

    def feed(self, chunk: TensorChunk) -> RawTensor | None:
        """Returns the tensor that this chunk completes, if any."""
        if chunk.HasField("header"):
            self.begin(chunk.header)
        return self.feed_data(chunk.data)

    def begin(self, header: TensorHeader | Tensor) -> None:
        self.close()
        self._open, self._filled = self._allocate(header), 0

    def feed_data(self, payload: bytes | memoryview) -> RawTensor | None:
        """`feed` for the data of a chunk with no header."""
        tensor = self._open
        if tensor is None:
            raise invalid(self._field, "a tensor's first chunk has no header")
        data = np.frombuffer(payload, np.uint8)
        end = self._filled + len(data)
        if end > len(tensor.data):
            raise self._wrong_length(tensor, end)
        if tensor.dtype == "bool" and data.max(initial=0) > 1:
            raise invalid(self._field, "a bool tensor holds a byte other than 0 and 1")
        tensor.data[self._filled : end] = data
        self._filled = end
        if end < len(tensor.data):
            return None
        self._open = None
        return tensor

    def close(self) -> None:
        """Refuses a stream that ends inside a tensor."""
        if self._open is not None:
            raise self._wrong_length(self._open, self._filled)

    def _allocate(self, header: TensorHeader | Tensor) -> RawTensor:
        dtype, shape = _NAMES.get(header.dtype), tuple(header.shape)
        if dtype is None:
            raise invalid(self._field, f"unknown tensor dtype {header.dtype}")
        if len(shape) > MAX_DIMENSIONS:
            raise invalid(self._field, f"a tensor has {len(shape)} dimensions; the limit is {MAX_DIMENSIONS}")
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**60:  # numpy counts its bytes
            raise invalid(self._field, f"no tensor can have the shape {list(shape)}")
        size = math.prod(shape) * ITEM_BYTES[dtype]
        if size > self._max_bytes:
            raise invalid(self._field, f"a tensor has {size} bytes; the limit is {self._max_bytes}")
        return RawTensor(dtype, shape, np.empty(size, np.uint8))

    def _wrong_length(self, tensor: RawTensor, received: int) -> Exception:
        described = f"a {tensor.dtype} tensor of shape {list(tensor.shape)}"
        return invalid(self._field, f"{described} has {len(tensor.data)} bytes, but {received} came")
