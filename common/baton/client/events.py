"""What the Python client returns, and how it is read from the gateway's messages."""

import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import grpc
import PIL.Image
from google.protobuf.json_format import MessageToDict
from PIL.PngImagePlugin import PngInfo

from baton.client.files import write_file
from baton.config.limits import MAX_INT
from baton.errors import BatonError, invalid
from baton.v1 import gateway_pb2 as pb

if TYPE_CHECKING:  # numpy is slow to import, and most results have no tensors
    from numpy import float32
    from numpy.typing import NDArray

    Floats = NDArray[float32]
else:
    Floats = Any

Part = Literal["thought", "caption", "answer", "prior", "unknown"]  # the last is for a later server's
_PARTS: dict[int, Part] = {
    pb.TEXT_PART_THOUGHT: "thought",
    pb.TEXT_PART_CAPTION: "caption",
    pb.TEXT_PART_ANSWER: "answer",
    pb.TEXT_PART_PRIOR: "prior",
}
_FINISH_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}


@dataclass(frozen=True)
class Notice:
    message: str


@dataclass(frozen=True)
class TokenLogprob:
    token_id: int
    text: str
    logprob: float
    top: list["TokenLogprob"]
    utf8: list[int] = field(default_factory=list)  # its bytes, as numbers so that a result can be written as JSON


@dataclass(frozen=True)
class TextDelta:
    text: str
    token_ids: list[int]
    part: Part
    logprobs: list[TokenLogprob]


@dataclass(frozen=True)
class Progress:
    step: int
    total: int


@dataclass(frozen=True)
class Image:
    data: bytes = field(repr=False)  # the whole file
    mime_type: str
    width: int
    height: int
    frames: int = 0  # a video's
    fps: float = 0

    def to_pil(self) -> PIL.Image.Image:
        if self.mime_type == "video/mp4":
            raise invalid("format", "Pillow cannot open mp4; ask for png or webp")
        return PIL.Image.open(io.BytesIO(self.data))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the format that the file's extension names. If that fails, a file that was there stays."""
        if self.frames:
            if (kind := self.mime_type.partition("/")[2]) != Path(path).suffix.lower().removeprefix("."):
                raise invalid("format", f"this video is {kind}, so its file must end in .{kind}")
            return write_file(Path(path), self.data)
        picture, data = self.to_pil(), self.data
        # Opening it has registered its own format's extensions. Loading all the other formats would be slow.
        if PIL.Image.EXTENSION.get(Path(path).suffix.lower()) != picture.format:
            converted = io.BytesIO()
            converted.name = os.fspath(path)  # Pillow takes the format from it
            picture.save(converted, **metadata_to_keep(picture))
            data = converted.getvalue()
        write_file(Path(path), data)


def metadata_to_keep(picture: PIL.Image.Image) -> dict[str, Any]:
    """Pillow's arguments for saving it with its XMP, which has the mark that says that it was generated."""
    info = PngInfo()
    if not (xmp := picture.info.get("xmp")):
        return {"pnginfo": info}
    info.add_itxt("XML:com.adobe.xmp", xmp)
    return {"pnginfo": info, "xmp": xmp}


@dataclass(frozen=True)
class Preview:
    image: Image
    index: int  # which of the request's images it shows
    step: int


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    image_tokens: int


@dataclass(frozen=True)
class Steps:
    total: int
    computed: float
    redone: int = 0  # after a worker was lost


@dataclass(frozen=True)
class StepCacheReport:
    backend: str
    computed: list[float]  # the share of each step
    measured: dict[str, list[float]]


@dataclass(frozen=True)
class StageTiming:
    stage: str
    queue_s: float
    run_s: float
    replica: int


@dataclass(frozen=True)
class Timings:
    total_s: float
    first_token_s: float
    handoff_s: float
    queue_s: float
    stages: list[StageTiming]


@dataclass(frozen=True)
class Result:
    text: str  # all that the model wrote; a blank line separates the thought from the caption or answer
    token_ids: list[int]
    logprobs: list[TokenLogprob]
    images: list[Image]
    seed: int
    finish_reason: Literal["stop", "length", "unknown"]
    usage: Usage
    steps: Steps
    step_cache: StepCacheReport | None
    timings: Timings
    notices: list[str]
    request_id: str
    outputs: dict[str, Floats] = field(repr=False, compare=False)
    resume_token: str
    resumable_s: float
    retries: int
    prompt_is_private: bool = False  # the server asks that saved files have neither the prompt nor the text


@dataclass(frozen=True, eq=False)
class Embeddings:
    vectors: Floats  # [inputs, width]
    usage: Usage


@dataclass(frozen=True)
class Replica:
    stage: str
    ready: bool
    problem: str
    device: str
    dtype: str
    running: int
    waiting: int
    number: int
    address: str
    capacity: int
    backends: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Limits:
    context_tokens: int
    text_bytes: int
    steps: int
    sizes: list[str]
    vocabulary: int
    embedding_width: int


@dataclass(frozen=True)
class Model:
    alias: str
    pipeline: str
    ready: bool
    replicas: list[Replica]
    tasks: list[str]
    limits: Limits
    identity: str
    adapters: list[str]
    adapter_weights: dict[str, str] = field(default_factory=dict)
    controlnets: list[str] = field(default_factory=list)  # the names that a request's `control` takes
    options: dict[str, str] = field(default_factory=dict)  # those that its `options` takes, with type and default
    features: list[str] = field(default_factory=list)
    solvers: list[str] = field(default_factory=list)
    calibrated: list[str] = field(default_factory=list)  # some of "fast" and "fitted"


Event = Notice | TextDelta | Progress | Preview | Result
Record = TypeVar("Record")


def _copy(kind: type[Record], message: Any, **given: Any) -> Record:
    """Fills a dataclass from the message's fields of the same names."""
    names = [entry.name for entry in fields(kind) if entry.name not in given]  # type: ignore[arg-type]
    return kind(**{name: getattr(message, name) for name in names}, **given)


def read_model(model: pb.Model) -> Model:
    replicas = [_copy(Replica, replica, backends=dict(replica.backends)) for replica in model.replicas]
    limits = _copy(Limits, model.limits, sizes=list(model.limits.sizes))
    return _copy(
        Model,
        model,
        replicas=replicas,
        tasks=list(model.tasks),
        limits=limits,
        adapters=list(model.adapters),
        adapter_weights=dict(model.adapter_weights),
        controlnets=list(model.controlnets),
        options=dict(sorted(model.options.items())),
        features=list(model.features),
        solvers=list(model.solvers),
        calibrated=list(model.calibrated),
    )


def read_embeddings(response: pb.EmbedResponse) -> Embeddings:
    import numpy as np

    vectors = np.array([embedding.values for embedding in response.embeddings], np.float32)
    return Embeddings(vectors, _copy(Usage, response.usage))


def _read_logprobs(entries: Iterable[pb.TokenLogprob]) -> list[TokenLogprob]:
    return [_copy(TokenLogprob, entry, top=_read_logprobs(entry.top), utf8=list(entry.utf8)) for entry in entries]


def _join_outputs(chunks: list[pb.OutputChunk]) -> dict[str, Floats]:
    import numpy as np

    from baton.rpc.tensors import Decoder

    decoder, outputs = Decoder("output", MAX_INT), dict[str, list[Floats]]()
    for chunk in chunks:
        if tensor := decoder.feed(chunk.tensor):
            outputs.setdefault(chunk.name, []).append(tensor.to_array())
    chunks.clear()
    return {name: np.concatenate(parts) for name, parts in outputs.items()}


class EventReader:
    """Turns one call's responses into events, and gathers them into its result."""

    def __init__(self) -> None:
        self._notices: list[str] = []
        self._deltas: list[TextDelta] = []
        self._images: list[Image] = []
        self._pieces: list[bytes] = []
        self._outputs: list[pb.OutputChunk] = []
        self._ended = False

    def read(self, response: pb.GenerateResponse) -> Iterator[Event]:
        match response.WhichOneof("event"):
            case "notice":
                self._notices.append(response.notice.message)
                yield Notice(response.notice.message)
            case "text":
                delta = response.text
                logprobs = _read_logprobs(delta.logprobs)
                part = _PARTS.get(delta.part, "unknown")
                self._deltas.append(TextDelta(delta.text, list(delta.token_ids), part, logprobs))
                yield self._deltas[-1]
            case "progress":
                yield Progress(response.progress.step, response.progress.total)
            case "preview":
                yield Preview(
                    _copy(Image, response.preview, frames=0, fps=0), response.preview.index, response.preview.step
                )
            case "image":
                self._pieces.append(response.image.data)
                if response.image.last:
                    self._images.append(_copy(Image, response.image, data=b"".join(self._pieces)))
                    self._pieces.clear()
            case "output":
                self._outputs.append(response.output)
            case "done":
                self._ended = True
                yield self._result(response.done)

    def check_ended(self) -> None:
        if not self._ended:
            raise BatonError(grpc.StatusCode.INTERNAL, "the stream ended without a result")

    def _result(self, done: pb.Done) -> Result:
        parts = groupby((delta for delta in self._deltas if delta.text), key=lambda delta: delta.part)
        cache = done.step_cache
        report = StepCacheReport(cache.backend, list(cache.computed), MessageToDict(cache.measured))
        return _copy(
            Result,
            done,
            text="\n\n".join("".join(delta.text for delta in deltas) for _, deltas in parts),
            token_ids=[token for delta in self._deltas for token in delta.token_ids],
            logprobs=[entry for delta in self._deltas for entry in delta.logprobs],
            images=self._images,
            finish_reason=_FINISH_REASONS.get(done.finish_reason, "unknown"),
            usage=_copy(Usage, done.usage),
            steps=_copy(Steps, done.steps),
            step_cache=report if cache.backend else None,
            timings=_copy(Timings, done.timings, stages=[_copy(StageTiming, stage) for stage in done.timings.stages]),
            notices=self._notices,
            outputs=_join_outputs(self._outputs) if self._outputs else {},
        )
