"""Runs the filters that a gateway asks for: transformers' classifiers, and plug-ins.

They run on the CPU, on a thread of their own, so they take none of a GPU's memory and hold up no step.
"""

import asyncio
import importlib.metadata
import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import grpc
import PIL.Image
import structlog
import torch
from torch import Tensor

from baton.config.filters import Filter
from baton.errors import BatonError, summary, unusable
from baton.v1.stage_pb2 import FilterAnswer, FilterQuery
from baton_services.backends.threads import use_one_thread
from baton_services.transfer.tensors import picture_of

log = structlog.get_logger()

ENTRY_POINTS = "baton.filters"
_THREAD = ThreadPoolExecutor(1, "filters", use_one_thread)
_FRAME_STRIDE = 4  # of a video's frames, one in so many is checked, and the last
_WINDOW_TOKENS, _OVERLAP_TOKENS = 512, 64

Item = str | PIL.Image.Image
Check = Callable[[Item], object]  # anything true blocks, and goes into the log


async def answer(query: FilterQuery) -> FilterAnswer:
    return await asyncio.wrap_future(_THREAD.submit(_answer, query))


@torch.inference_mode()
def _answer(query: FilterQuery) -> FilterAnswer:
    settings = Filter.model_validate_json(query.filter)
    name = settings.model or settings.plugin
    try:
        check, reads = _load(settings)
    except BatonError:
        raise
    except Exception as error:  # transformers and plug-ins raise many kinds
        raise unusable(f"filters: {name} cannot be loaded ({summary(error)})") from error
    try:
        reason = next(filter(None, map(check, _items(query))), None)
    except Exception as error:
        log.exception("a filter failed", filter=name)
        raise BatonError(grpc.StatusCode.INTERNAL, "a filter failed, so the request does too; see the log") from error
    if reason:
        log.info("blocked by a filter", filter=name, reason=str(reason)[:200])
    return FilterAnswer(blocks=bool(reason), reads=reads)


def _items(query: FilterQuery) -> Iterator[Item]:
    yield from query.texts
    for picture in query.pictures:
        yield picture_of("pictures", picture)
    for file in query.files:
        for number, frame in enumerate(_frames(file)):
            if number % _FRAME_STRIDE == 0:
                yield frame
        if number % _FRAME_STRIDE:
            yield frame


def _frames(file: bytes) -> Iterator[PIL.Image.Image]:
    """A picture has one."""
    if file[4:8] == b"ftyp":
        import av  # a worker that makes mp4 has it

        with av.open(io.BytesIO(file), "r") as container:
            yield from (frame.to_image() for frame in container.decode(video=0))
        return
    opened = PIL.Image.open(io.BytesIO(file))
    for number in range(getattr(opened, "n_frames", 1)):
        opened.seek(number)
        yield opened.convert("RGB")


@lru_cache(32)
def _load(settings: Filter) -> tuple[Check, list[str]]:
    """Returns the check, and what it reads."""
    if settings.plugin:
        found = importlib.metadata.entry_points(group=ENTRY_POINTS, name=settings.plugin)
        if not found:
            raise unusable(f"filters: no package in the worker has the entry point {settings.plugin} of {ENTRY_POINTS}")
        return next(iter(found)).load(), ["text", "image"]
    classifier = _Classifier(settings)
    return classifier.check, [classifier.reads]


class _Classifier:
    def __init__(self, settings: Filter) -> None:
        import transformers as t  # slow to import

        t.logging.disable_progress_bar()  # the log is JSON
        source: dict[str, Any] = {"pretrained_model_name_or_path": settings.model, "revision": settings.revision}
        source["trust_remote_code"] = False
        config = t.AutoConfig.from_pretrained(**source)
        heads = {"image": "ForImageClassification", "text": "ForSequenceClassification"}
        architecture = "".join(config.architectures or ())
        self.reads = next((kind for kind, ending in heads.items() if ending in architecture), "")
        if not self.reads:  # transformers would give it a head with random weights
            raise unusable(f"filters: {settings.model} is no classifier of texts or of images")
        by_name = {name.lower(): number for number, name in config.id2label.items()}
        if unknown := [label for label in settings.labels if label.lower() not in by_name]:
            known = ", ".join(list(config.id2label.values())[:20])
            raise unusable(f"filters: {settings.model} has no label {unknown[0]!r}; its labels are {known}")
        self._labels = sorted({by_name[label.lower()] for label in settings.labels})
        self._threshold, self._config = settings.threshold, config
        if self.reads == "text":
            self._prepare, kind = t.AutoTokenizer.from_pretrained(**source), t.AutoModelForSequenceClassification
        else:
            self._prepare, kind = t.AutoImageProcessor.from_pretrained(**source), t.AutoModelForImageClassification  # type: ignore[assignment]
        self._network = kind.from_pretrained(**source, use_safetensors=True, dtype=torch.float32).eval()

    def check(self, item: Item) -> str | None:
        for inputs in self._inputs(item):
            score = self._score(self._network(**inputs).logits[0])
            if not score < self._threshold:  # NaN blocks too
                return f"its labels score {score:.3f}"
        return None

    def _inputs(self, item: Item) -> Iterator[dict[str, Tensor]]:
        """A long text is read in overlapping windows, so that nothing can hide behind its start."""
        if not isinstance(item, str):
            yield dict(self._prepare(item, return_tensors="pt"))
            return
        length = min(_WINDOW_TOKENS, self._prepare.model_max_length)
        windows = self._prepare(
            item,
            truncation=True,
            max_length=length,
            stride=min(_OVERLAP_TOKENS, length // 4),
            return_overflowing_tokens=True,
        )
        for ids in windows["input_ids"]:
            yield {"input_ids": torch.tensor([ids])}

    def _score(self, logits: Tensor) -> float:
        """The labels' probability together or, where several may hold at once, the highest."""
        if self._config.problem_type == "multi_label_classification" or len(logits) == 1:
            return float(logits.sigmoid()[self._labels].max())
        return float(logits.softmax(0)[self._labels].sum())
