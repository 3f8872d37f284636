"""Prefills the prompt in a DiT stage that has no upstream."""

from torch import Tensor

from baton.v1.stage_pb2 import Prompt
from baton_services.kv.forward import forward
from baton_services.kv.prefill import StepBudget
from baton_services.kv.row import LoraSelection, blocks_for
from baton_services.kv.store import KvStore, PromptCache
from baton_services.models.interfaces import SequenceModel
from baton_services.stages.prompt import rows_of


class OwnPrefix:
    def __init__(self, prompt: Prompt, model: SequenceModel, cache: PromptCache | None, loras: LoraSelection) -> None:
        self.rows = rows_of(prompt, model, loras)
        self.lengths = [len(row.ids) for row in self.rows]
        self._model = model
        self._cache = cache
        self._store: KvStore | None = None

    def advance(self) -> list[Tensor] | None:
        """Computes a chunk. After the last, it returns each row's state [layers, 2, kv heads, tokens, d]."""
        if self._store is None:
            self._store = KvStore(self._model, sum(map(blocks_for, self.lengths)), self._cache)
        store = self._store
        forward(self._model, store, StepBudget(store).take(self.rows))
        if any(row.pending for row in self.rows):
            return None
        state = [store.read(row, 0, len(row.ids)) for row in self.rows]
        self._store = None
        for row in reversed(self.rows):
            store.release(row)
            row.features = ()
        return state
