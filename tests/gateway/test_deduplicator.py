from itertools import accumulate

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from baton.client.events import EventReader
from baton.rpc import tensors
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import RunResponse
from baton_gateway.streaming.deduplicator import EventDeduplicator

ROWS = np.arange(24, dtype=np.float32).reshape(12, 2)


def attempt(number, cuts):
    """All the events of one worker, which splits tensors in its own way and has its own bytes for each image."""
    for piece in filter(len, np.split(ROWS, list(accumulate(cuts)))):
        first = pb.OutputChunk(name="hidden_states")
        tensors.write_chunk(tensors.RawTensor.of(piece), 0, first.tensor)
        first.tensor.data, rest = first.tensor.data[:5], first.tensor.data[5:]
        yield RunResponse(output=first)
        yield RunResponse(output={"name": "hidden_states", "tensor": {"data": rest}})
    for step in (*accumulate(cuts), 99):
        yield RunResponse(progress=pb.Progress(step=step, total=99))
    for index in range(2):
        for last in (False, True):
            yield RunResponse(image=pb.ImageChunk(data=bytes([index, number]), last=last))


@given(st.lists(st.tuples(st.lists(st.integers(1, 5), max_size=4), st.integers(0, 20)), max_size=4))
def test_the_client_gets_everything_once_wherever_the_attempts_end(lost):
    deduplicator, reader, events = EventDeduplicator(), EventReader(), []
    for number, (cuts, sent) in enumerate([*lost, ([7], None)]):
        deduplicator.begin_attempt()
        for event in list(attempt(number, cuts))[:sent]:
            events += [seen for response in deduplicator.filter(event) for seen in reader.read(response)]
    [result] = reader.read(pb.GenerateResponse(done=pb.Done()))
    assert np.array_equal(result.outputs["hidden_states"], ROWS)
    assert [(image.data[0], image.data[:2] == image.data[2:]) for image in result.images] == [(0, True), (1, True)]
    steps = [event.step for event in events]
    assert (steps, steps[-1]) == (sorted(set(steps)), 99)
