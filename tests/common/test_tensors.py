import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from baton.rpc import tensors
from baton.v1 import tensor_pb2 as pb
from baton_services.transfer.tensors import from_raw, to_raw
from tests.support.cases import raises

DTYPES = ["float32", "float16", "bfloat16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool"]


def chunks_of(tensor):
    raw = to_raw(tensor)
    for offset in tensors.chunk_offsets(raw):
        tensors.write_chunk(raw, offset, chunk := pb.TensorChunk())
        yield chunk


def through_the_wire(tensor):
    decoder = tensors.Decoder("tensor", 1 << 30)
    wire = [chunk.SerializeToString() for chunk in chunks_of(tensor)]
    assert max(map(len, wire)) < tensors.CHUNK_BYTES + 200
    *early, last = (decoder.feed(pb.TensorChunk.FromString(message)) for message in wire)
    decoder.close()
    assert not any(early)
    return from_raw(last)


@pytest.mark.parametrize("name", DTYPES)
@given(shape=st.lists(st.integers(0, 5), max_size=4), seed=st.integers(0, 2**32))
def test_any_bits_survive(name, shape, seed):
    dtype = getattr(torch, name)
    size = math.prod(shape) * dtype.itemsize
    bits = np.random.default_rng(seed).integers(2 if name == "bool" else 256, size=size, dtype=np.uint8)  # NaNs too
    tensor = torch.from_numpy(bits).view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype)
    received = through_the_wire(tensor)
    assert (received.dtype, list(received.shape)) == (dtype, shape)
    assert to_raw(received).data.tobytes() == bits.tobytes()


@pytest.mark.parametrize("size", [tensors.CHUNK_BYTES - 1, tensors.CHUNK_BYTES, 5 * tensors.CHUNK_BYTES + 1])
def test_sizes_around_a_chunk(size):
    tensor = (torch.arange(size) % 251).byte()
    assert torch.equal(through_the_wire(tensor), tensor)


def test_views_arrive_in_row_major_order():
    base = torch.arange(24.0).view(2, 3, 4)
    for view in (base.permute(2, 0, 1), base[1, :, ::2], base[1, 2:, 3], base[1, 1, 1], base[:1].expand(5, 3, 4)):
        assert torch.equal(through_the_wire(view), view)


def test_the_bytes_are_little_endian():
    [chunk] = chunks_of(torch.tensor([1.0, -2.0], dtype=torch.bfloat16))
    assert (chunk.header.dtype, chunk.data) == (pb.DATA_TYPE_BFLOAT16, b"\x80\x3f\x00\xc0")


def test_a_chunk_may_end_inside_an_element():
    decoder = tensors.Decoder("tensor", 100)
    assert decoder.feed(header(pb.DATA_TYPE_INT32, [1], b"\x01\x01\x00")) is None
    assert from_raw(decoder.feed(pb.TensorChunk(data=b"\x00"))).tolist() == [257]


def header(dtype, shape, data=b""):
    return pb.TensorChunk(header=pb.TensorHeader(dtype=dtype, shape=shape), data=data)


@pytest.mark.parametrize(
    ("chunks", "problem"),
    [
        ([pb.TensorChunk(data=b"x")], "no header"),
        ([header(0, [1])], "unknown tensor dtype 0"),
        ([header(99, [1])], "unknown tensor dtype 99"),
        ([header(pb.DATA_TYPE_INT8, [-1, -1])], "no tensor can have the shape"),
        ([header(pb.DATA_TYPE_INT8, [0, 2**62, 2**62])], "no tensor can have the shape"),
        ([header(pb.DATA_TYPE_INT8, [1] * 17)], "17 dimensions"),
        ([header(pb.DATA_TYPE_FLOAT32, [2**40])], "the limit is 100"),
        ([header(pb.DATA_TYPE_INT16, [2], b"12345")], "has 4 bytes, but 5 came"),
        ([header(pb.DATA_TYPE_INT16, [2], b"123")], "has 4 bytes, but 3 came"),
        ([header(pb.DATA_TYPE_INT16, [2], b"1"), header(pb.DATA_TYPE_INT8, [], b"1")], "has 4 bytes, but 1 came"),
        ([header(pb.DATA_TYPE_BOOL, [2], b"\x01\x02")], "other than 0 and 1"),
    ],
)
def test_malformed_tensors_are_refused(chunks, problem):
    decoder = tensors.Decoder("state", 100)
    with raises("INVALID_ARGUMENT", problem, field="state"):
        for chunk in chunks:
            decoder.feed(chunk)
        decoder.close()
