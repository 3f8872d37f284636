"""The tensor behind a `KvStore`: [layers, 2, slots, this rank's kv heads, d]. A slot holds one token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton_services.models.interfaces import SequenceModel
from baton_services.parallel.ranks import on_all_ranks


@on_all_ranks
class PagedState:
    def __init__(self, model: SequenceModel, slots: int) -> None:
        kv = model.kv_shape
        shape = (kv.layers, 2, slots, len(model.ranks.shard_range(kv.heads)), kv.head_dim)
        self.state = torch.empty(shape, device=model.device, dtype=model.dtype)
        self.attention_params = model.attention_params

    @on_all_ranks
    def read(self, slots: Sequence[int]) -> Tensor:
        """Returns a copy of these slots, as [layers, 2, tokens, kv heads, d]."""
        return self.state.index_select(2, torch.tensor(slots).to(self.state.device, non_blocking=True))

    @on_all_ranks
    def write(self, pieces: Sequence[tuple[int, Tensor]]) -> None:
        """Writes each (first slot, state) pair to consecutive slots."""
        for slot, piece in pieces:
            self.state.narrow(2, slot, piece.shape[2]).copy_(piece)

    @on_all_ranks
    def copy(self, source: int, target: int, count: int) -> None:
        self.write([(target, self.state.narrow(2, source, count))])
