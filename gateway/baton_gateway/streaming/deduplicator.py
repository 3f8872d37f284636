"""Drops the events that an earlier attempt has sent to the client.

Tokens are not handled here: the new worker is told which ones were sent.
"""

import time
from collections import Counter
from collections.abc import Iterator

from baton.config.limits import MAX_INT
from baton.rpc import tensors
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import RunResponse

_REPEAT_S = 2


class EventDeduplicator:
    """Filters one request's events across its attempts.

    An image or a tensor is buffered until it is whole, since another worker's bytes need not continue it.
    """

    def __init__(self) -> None:
        self._steps = Counter[int | None]()  # the last one sent, by a preview's image, and under None for progress
        self._sent = Counter[str | None]()  # rows by an output's name, and images under None
        self.begin_attempt()

    def begin_attempt(self) -> None:
        self._progress_at = time.monotonic()
        self._seen = Counter[str | None]()
        self._chunks: list[pb.ImageChunk] = []
        self._decoder = tensors.Decoder("output", MAX_INT)

    def filter(self, event: RunResponse) -> Iterator[pb.GenerateResponse]:
        match event.WhichOneof("event"):
            case "progress" if self._is_later(None, event.progress.step) or self._is_long_redoing(event.progress):
                self._progress_at = time.monotonic()
                yield pb.GenerateResponse(progress=pb.Progress(step=self._steps[None], total=event.progress.total))
            case "preview" if self._is_later(event.preview.index, event.preview.step):
                yield pb.GenerateResponse(preview=event.preview)
            case "image":
                self._chunks.append(event.image)
                if event.image.last:
                    chunks, self._chunks = self._chunks, []
                    if self._count_new(None, 1):
                        yield from (pb.GenerateResponse(image=chunk) for chunk in chunks)
            case "output" if tensor := self._decoder.feed(event.output.tensor):
                if rows := self._count_new(event.output.name, tensor.shape[0]):
                    new = tensors.RawTensor.of(tensor.to_array()[-rows:])
                    yield from tensors.output_responses(pb.GenerateResponse, event.output.name, new)

    def _is_later(self, of: int | None, step: int) -> bool:
        later = step > self._steps[of]
        if later:
            self._steps[of] = step
        return later

    def _is_long_redoing(self, progress: pb.Progress) -> bool:
        """While many steps are computed again, the last one sent is repeated, so that the request looks alive."""
        return progress.step < self._steps[None] and time.monotonic() - self._progress_at >= _REPEAT_S

    def _count_new(self, of: str | None, count: int) -> int:
        self._seen[of] += count
        new = max(0, self._seen[of] - self._sent[of])
        self._sent[of] += new
        return new
