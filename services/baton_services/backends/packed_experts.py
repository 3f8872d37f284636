"""Routed experts for a CPU. Their weights are packed for oneDNN, and each thread runs whole experts."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baton_services.backends.experts import Experts, swiglu
from baton_services.backends.lora import active_loras
from baton_services.backends.packing import Packed, release_freed_memory
from baton_services.backends.threads import run_rows_in_parallel

# oneDNN builds a kernel for each number of rows, which takes longer than several products. So only a few numbers occur.
_ROW_MULTIPLE = 32
_MOST_ROWS = 512
_ROWS_FOR_A_THREAD = 1024  # with fewer, one expert would be much of a thread's share


def _padded(rows: int) -> int:
    if rows <= _ROW_MULTIPLE:
        return 1 << (rows - 1).bit_length()
    return -(-rows // _ROW_MULTIPLE) * _ROW_MULTIPLE


def _empty(rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """glibc maps a buffer of over 32 MiB anew each time. NumPy asks for huge pages, and so spares most page faults."""
    return torch.from_numpy(np.empty((rows, width * dtype.itemsize), np.uint8)).view(dtype)


class PackedExperts(nn.Module):
    """Stands in for `Experts`. A pair is a token and one of its chosen experts; each held pair gets a row."""

    def __init__(self, experts: Experts) -> None:
        """Takes the weights away from `experts` a stack at a time, so that little is in memory twice."""
        super().__init__()
        self.count, self.own, self.shapes, self.updates = experts.count, experts.own, experts.shapes, experts.updates
        self._products: dict[tuple[int, str], Packed] = {}
        for projection in self.shapes:
            for index, expert in enumerate(self.own):
                self._products[expert, projection] = Packed(getattr(experts, projection)[index], None, shared=False)
            delattr(experts, projection)
            release_freed_memory()

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, total: Tensor) -> Tensor:
        counts = chosen.flatten().bincount(minlength=self.count).tolist()
        skipped, rows = sum(counts[: self.own.start]), sum(counts[self.own.start : self.own.stop])
        pairs = chosen.flatten().argsort(stable=True)[skipped : skipped + rows]
        tokens = F.pad(pairs // chosen.shape[1], (0, _ROW_MULTIPLE))  # a piece's padding is the rows after it
        outputs = _empty(rows + 1, x.shape[1], x.dtype)
        outputs[rows] = 0  # for the pairs of other ranks
        pieces = iter(self._pieces(counts))

        def run_pieces(_: list[int]) -> None:
            """The threads share one iterator, so each takes the next piece when it is free."""
            for size, start, expert in pieces:
                own = tokens[start : start + _padded(size)]
                inner = swiglu(self._project(x.index_select(0, own), expert, "gate_and_up_proj", own))
                outputs[start : start + size] = self._project(inner, expert, "down_proj", own)[:size]

        shares = 1 if active_loras() else rows // _ROWS_FOR_A_THREAD  # a pass's adapter scales are not thread-safe
        run_rows_in_parallel(run_pieces, list(range(shares)), x.device)
        row_of_pair = torch.full((chosen.numel(),), rows).index_copy_(0, pairs, torch.arange(rows)).view_as(chosen)
        return total.add_(F.embedding_bag(row_of_pair, outputs, per_sample_weights=weights, mode="sum"))

    def _pieces(self, counts: list[int]) -> list[tuple[int, int, int]]:
        """The size, the first row and the expert of each product, the largest first."""
        pieces, end = [], 0
        for expert in self.own:
            first, end = end, end + counts[expert]
            pieces += [(min(_MOST_ROWS, end - start), start, expert) for start in range(first, end, _MOST_ROWS)]
        return sorted(pieces, reverse=True)

    def _project(self, x: Tensor, expert: int, projection: str, tokens: Tensor) -> Tensor:
        y = self._products[expert, projection](x)
        update = self.updates.get((expert, projection))
        return update.add_to(y, x, tokens) if update else y
