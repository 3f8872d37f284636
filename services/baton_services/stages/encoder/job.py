"""One request in the encoder, and the step that serves a batch of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from baton.errors import invalid
from baton.v1.stage_pb2 import EncoderWork
from baton_services.backends.lora import Scales, use_loras_by_row
from baton_services.kv.row import LoraSelection
from baton_services.kv.store import PromptCache
from baton_services.models.interfaces import EncoderModel, Tensors
from baton_services.runtime.engine import Job, run_bisecting
from baton_services.runtime.fair_queue import size_class
from baton_services.stages.encoder.cache import CachedOutputs, key_of
from baton_services.stages.prompt import check_ids
from baton_services.transfer.copies import Download
from baton_services.transfer.handoff import Handoff
from baton_services.transfer.tensors import to_raw
from baton_services.transfer.wire import NamedTensor


@dataclass(frozen=True, eq=False)
class _Text:
    """One guidance row."""

    ids: Sequence[int]
    inputs: Tensors
    drop: int
    scales: Scales
    key: bytes | None  # None when it reads an upstream, whose tensors are too large to go into a key


class EncoderJob(Job[NamedTensor]):
    def __init__(
        self,
        work: EncoderWork,
        handoff: Handoff,
        model: EncoderModel,
        priority: int,
        loras: LoraSelection,
    ) -> None:
        super().__init__(priority)
        if unknown := set(work.send) - set(model.writes):
            raise invalid("send", f"this encoder has {', '.join(model.writes)}, and no {min(unknown)[:40]!r}")
        self.send = list(work.send)
        self.cached_tokens = 0
        self.texts: list[_Text] = []
        has_upstream = not handoff.is_empty
        handoff.add_values(work.values)
        prompts = [list(ids) for ids in (work.prompt.ids, work.prompt.unconditional_ids) if ids]
        for own_ids, own_inputs in zip_longest(prompts or [[]], handoff.take()):
            ids, inputs = own_ids or [], own_inputs or {}
            if (ids or not has_upstream) and not 0 <= work.drop < len(ids) <= model.context_length:
                raise invalid("prompt", f"has {len(ids)} tokens; this takes {work.drop + 1} to {model.context_length}")
            if missing := set(model.reads) - set(inputs):
                raise invalid("values", f"this encoder reads {min(missing)}, which is missing")
            check_ids("prompt", ids, model.vocab_size)
            key = None if has_upstream else key_of(ids, inputs, work.drop, work.prompt.cache_salt, loras.identity)
            self.texts.append(_Text(ids, inputs, work.drop, loras.scales, key))
        self.lane = size_class(sum(map(len, prompts)))

    def release(self) -> None:
        self.texts = []


class Scheduler:
    def __init__(self, model: EncoderModel, max_batch: int, cache: PromptCache | None) -> None:
        self._model = model
        self._max_batch = max_batch
        self._cache = cache

    def step(self, ready: list[EncoderJob], stalled: list[EncoderJob]) -> dict[EncoderJob, int]:
        """Encodes the first jobs in the queue.

        On a CPU it takes one, since a batch is no faster there and would keep its first request from the DiT stage.
        """
        batch = ready[: 1 if self._model.device.type == "cpu" else self._max_batch]
        for job in batch:
            job.start()
        run_bisecting(batch, self._run)
        return {job: len(job.texts) for job in batch}

    def _run(self, jobs: list[EncoderJob]) -> None:
        distinct = {text.key or text: text for job in jobs for text in job.texts}
        cached = {key: found for key, text in distinct.items() if text.key and (found := self._entry(text).get())}
        missing = {key: text for key, text in distinct.items() if key not in cached}
        outputs = cached | dict(zip(missing, self._encode(list(missing.values())), strict=True))
        for job in jobs:
            if job.texts[0].key in cached:
                job.cached_tokens = len(job.texts[0].ids)
            for row, text in enumerate(job.texts):
                tensors = outputs[text.key or text]
                job.outbox.extend(NamedTensor(name, row, 0, to_raw(tensors[name])) for name in job.send)
            job.steps_run = 1
            job.finish()

    def _encode(self, texts: list[_Text]) -> list[Tensors]:
        """Returns each text's outputs on the host, and caches them."""
        if not texts:
            return []
        with use_loras_by_row(text.scales for text in texts):
            encoded = self._model.encode([text.ids for text in texts], [text.inputs for text in texts])
        downloads = [self._download(own, text.drop) for text, own in zip(texts, encoded, strict=True)]
        outputs: list[Tensors] = [{name: download.wait() for name, download in own.items()} for own in downloads]
        for text, own in zip(texts, outputs, strict=True):
            if text.key and self._cache:
                self._entry(text).put(own)
        return outputs

    def _download(self, outputs: Tensors, drop: int) -> dict[str, Download]:
        downloads = {}
        for name, spec in self._model.writes.items():
            tensor, axis = outputs[name], spec.token_axis
            if axis is not None:
                tensor = tensor.narrow(axis, drop, tensor.shape[axis] - drop)
            downloads[name] = Download(tensor.contiguous())
        return downloads

    def _entry(self, text: _Text) -> CachedOutputs:
        assert text.key
        return CachedOutputs(text.key, len(text.ids) - text.drop, self._model, self._cache)
