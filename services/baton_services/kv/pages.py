"""The tensor behind a `KvStore`: [layers, 2, slots, this rank's kv heads, d]. A slot holds one token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton_services.backends.attention import attend_through
from baton_services.backends.checked import PLAIN
from baton_services.kv.forward_batch import Extent, ForwardBatch
from baton_services.kv.row import BLOCK_SIZE
from baton_services.models.interfaces import Attend, SequenceModel
from baton_services.parallel.ranks import on_all_ranks
from baton_services.transfer.copies import upload_small


@on_all_ranks
class PagedState:
    def __init__(self, model: SequenceModel, blocks: int) -> None:
        kv = model.kv_shape
        self.scratch_block = blocks  # one more, which no row owns. A padded batch writes its padding there
        slots = (blocks + 1) * BLOCK_SIZE
        shape = (kv.layers, 2, slots, len(model.ranks.shard_range(kv.heads)), kv.head_dim)
        self.state = torch.empty(shape, device=model.device, dtype=model.dtype)
        self.attention_params = model.attention_params
        self._attention = PLAIN

    @on_all_ranks
    def use_attention(self, backend: str) -> None:
        self._attention = backend

    @on_all_ranks
    def attend(self, numbers: Tensor, sizes: Sequence[int], extents: Sequence[Extent]) -> Attend:
        """The attention of one pass. The arguments are those of its `ForwardBatch`."""
        batch = ForwardBatch(numbers, sizes, extents).to(self.state.device)
        return attend_through(self._attention, batch, self.state, self.attention_params)

    @on_all_ranks
    def read(self, slots: Sequence[int]) -> Tensor:
        """Returns a copy of these slots, as [layers, 2, tokens, kv heads, d]."""
        return self.state.index_select(2, upload_small(torch.tensor(slots), self.state.device))

    @on_all_ranks
    def write(self, pieces: Sequence[tuple[int, Tensor]]) -> None:
        """Writes each (first slot, state) pair to consecutive slots."""
        for slot, piece in pieces:
            self.state.narrow(2, slot, piece.shape[2]).copy_(piece)

    @on_all_ranks
    def copy(self, source: int, target: int, count: int) -> None:
        self.write([(target, self.state.narrow(2, source, count))])
