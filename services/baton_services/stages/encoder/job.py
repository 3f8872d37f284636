"""One request in the encoder, and the step that serves a batch of them."""

import hashlib
import json
from dataclasses import dataclass

from torch import Tensor

from baton.errors import invalid
from baton.v1.stage_pb2 import EncoderWork
from baton_services.backends.lora import use_loras_by_row
from baton_services.kv.encoder_cache import Entry
from baton_services.kv.row import NO_LORAS, LoraSelection
from baton_services.kv.store import PromptCache
from baton_services.models.interfaces import EncoderModel
from baton_services.runtime.engine import Job, run_bisecting
from baton_services.stages.prompt import check_ids
from baton_services.transfer.copies import Download
from baton_services.transfer.tensors import to_raw
from baton_services.transfer.wire import State


@dataclass(frozen=True)
class _Text:
    """Equal ones have equal hidden states."""

    ids: tuple[int, ...]
    pooled: tuple[int, ...]
    drop: int
    salt: str
    loras: str

    def entry(self, model: EncoderModel, cache: PromptCache | None) -> Entry:
        name = hashlib.sha256(json.dumps(list(vars(self).values())).encode()).digest()
        return Entry(name, (len(self.ids) - self.drop + bool(self.pooled), model.kv_shape.head_dim), model, cache)


class EncoderJob(Job[State]):
    def __init__(
        self, work: EncoderWork, model: EncoderModel, priority: int = 0, loras: LoraSelection = NO_LORAS
    ) -> None:
        super().__init__(priority)
        rows = [(work.prompt.ids, work.pooled.ids), (work.prompt.unconditional_ids, work.pooled.unconditional_ids)]
        self.texts = [
            _Text(tuple(ids), tuple(pooled), work.drop, work.prompt.cache_salt, loras.identity.hex())
            for ids, pooled in rows[: 1 + bool(work.prompt.unconditional_ids)]
        ]
        self.scales, self.cached_tokens = loras.scales, 0
        for text in self.texts:
            if not 0 <= text.drop < len(text.ids) <= model.context_length:
                raise invalid(
                    "prompt", f"has {len(text.ids)} tokens; this takes {text.drop + 1} to {model.context_length}"
                )
            if bool(text.pooled) != bool(model.pooled_vocab_size):
                raise invalid("pooled", "must be given just when the model has a second encoder")
            check_ids("prompt", text.ids, model.vocab_size)
            if text.pooled:
                check_ids("pooled", text.pooled, model.pooled_vocab_size)

    def release(self) -> None:
        pass


class Scheduler:
    def __init__(self, model: EncoderModel, max_batch: int, cache: PromptCache | None) -> None:
        self._model = model
        self._max_batch = max_batch
        self._cache = cache

    def step(self, ready: list[EncoderJob], stalled: list[EncoderJob]) -> list[EncoderJob]:
        """On a CPU a batch is no faster, and would keep its first request from the DiT stage."""
        batch = ready[: 1 if self._model.device.type == "cpu" else self._max_batch]
        for job in batch:
            job.start()
        run_bisecting(batch, self._run)
        return batch

    def _run(self, jobs: list[EncoderJob]) -> None:
        scales = {text: job.scales for job in jobs for text in job.texts}
        entries = {text: text.entry(self._model, self._cache) for text in scales}
        states = {text: state for text, entry in entries.items() if (state := entry.get()) is not None}
        if missing := [text for text in scales if text not in states]:
            with use_loras_by_row(scales[text] for text in missing):
                encoded = self._model.encode([text.ids for text in missing], [text.pooled for text in missing])
            copies = [Download(state[text.drop :].contiguous()) for text, state in zip(missing, encoded, strict=True)]
            for text, copy in zip(missing, copies, strict=True):
                states[text] = copy.wait()
                entries[text].put(states[text])
        for job in jobs:
            job.cached_tokens = 0 if job.texts[0] in missing else len(job.texts[0].ids)
            job.outbox.extend(_event(row, states[text]) for row, text in enumerate(job.texts))
            job.steps_run = 1
            job.finish()


def _event(row: int, state: Tensor) -> State:
    return State(row, 0, to_raw(state[None, None, None]))
