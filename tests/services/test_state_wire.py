import numpy as np
import pytest

from baton.rpc.tensors import CHUNK_BYTES, RawTensor
from baton.v1.stage_pb2 import RunResponse
from baton_services.transfer import wire


@pytest.mark.parametrize(("size", "plain"), [(0, 0), (CHUNK_BYTES, 0), (3 * CHUNK_BYTES, 2), (3 * CHUNK_BYTES + 5, 2)])
@pytest.mark.parametrize("parse", [wire.parse, RunResponse.FromString])
def test_the_short_cut_sends_what_protobuf_would(size, plain, parse):
    data = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)
    messages = list(wire.messages(wire.NamedTensor("kv", 1, 7, RawTensor("uint8", (size,), data))))
    assert sum(isinstance(message, memoryview) for message in messages) == plain
    sent = [wire.serialize(message) for message in messages]
    assert sent == [RunResponse.FromString(message).SerializeToString() for message in sent]
    reader = wire.TensorReader(size)
    *early, state = (reader.feed(parse(message)) for message in sent)
    assert not any(early)
    assert (state.name, state.row, state.start, state.tensor.data.tobytes()) == ("kv", 1, 7, data.tobytes())
