"""Token sequences with their key/value state, and the forward pass that extends a batch of them."""

from collections.abc import Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.errors import check_range, invalid
from baton.v1.stage_pb2 import Prompt
from baton_services.models.interfaces import PrefixModel

PREFILL_CHUNK = 512  # a sequence's most tokens in one step, which bounds the step's time and memory


def check_ids(field: str, ids: Iterable[int], model: PrefixModel) -> None:
    ids = list(ids)
    for extreme in (min(ids, default=0), max(ids, default=0)):
        check_range(field, extreme, 0, model.vocab_size - 1)


class Sequence:
    """One or two rows of equal length: the conditional one and the unconditional one."""

    def __init__(self, prompt: Prompt, model: PrefixModel) -> None:
        self.rows = [list(prompt.ids), *([list(prompt.unconditional_ids)] if prompt.unconditional_ids else [])]
        check_range("prompt length", len(prompt.ids), 1, model.context_length)
        if len(self.rows[-1]) != len(prompt.ids):
            raise invalid("unconditional_ids", f"has {len(self.rows[-1])} tokens, and ids has {len(prompt.ids)}")
        for row in self.rows:
            check_ids("prompt", row, model)
        self.computed = 0  # the tokens whose state is in `state`
        self.state = torch.empty(0)  # [layers, 2, rows, kv heads, capacity, d]

    def __len__(self) -> int:
        return len(self.rows[0])

    @property
    def pending(self) -> int:
        return len(self) - self.computed

    def reserve(self, model: PrefixModel) -> None:
        """Makes room for every token so far. Growth is geometric, so copying costs a constant for each token."""
        if self.computed and len(self) <= self.state.shape[4]:
            return
        kv, capacity = model.kv_shape, len(self) + max(64, self.computed // 2)
        shape = (kv.layers, 2, len(self.rows), kv.heads, capacity, kv.head_dim)
        grown = torch.empty(shape, device=model.device, dtype=model.dtype)
        if self.computed:
            grown[..., : self.computed, :] = self.state[..., : self.computed, :]
        self.state = grown


def extend(model: PrefixModel, sequences: list[Sequence]) -> Tensor:
    """Computes each sequence's next chunk of pending tokens, all in one pass.

    Returns [sequences, width]: the hidden state of the last of those tokens in each conditional row.
    """
    ids: list[int] = []
    positions: list[int] = []
    spans, last = [], []
    for sequence in sequences:
        sequence.reserve(model)
        start, stop = sequence.computed, min(len(sequence), sequence.computed + PREFILL_CHUNK)
        spans.append(_Span(sequence.state, start, stop))
        last.append(len(ids) + stop - start - 1)
        for row in sequence.rows:
            ids += row[start:stop]
            positions += range(start, stop)
    inputs = torch.tensor([ids, positions], device=model.device)
    hidden = model.hidden_states(inputs[0], inputs[1], partial(_attend, spans))
    for sequence, span in zip(sequences, spans, strict=True):
        sequence.computed = span.stop
    return hidden[last]


class _Span:
    """The tokens that one sequence adds in this pass."""

    def __init__(self, state: Tensor, start: int, stop: int) -> None:
        self.stop = stop
        self.rows, self.count = state.shape[2], stop - start
        self.visible, self.new = state[..., :stop, :], state[..., start:stop, :]
        # A first chunk is plainly causal and one token sees everything. Only a later chunk needs a mask.
        self.causal = start == 0
        self.mask = None
        if start and self.count > 1:
            self.mask = torch.ones(self.count, stop, dtype=torch.bool, device=state.device).tril(start)

    def attend(self, layer: int, *qkv: Tensor) -> Tensor:
        queries, keys, values = (x.unflatten(0, (self.rows, self.count)).transpose(1, 2) for x in qkv)
        self.new[layer, 0], self.new[layer, 1] = keys, values
        keys, values = self.visible[layer]
        seen = F.scaled_dot_product_attention(queries, keys, values, self.mask, is_causal=self.causal, enable_gqa=True)
        return seen.transpose(1, 2).flatten(0, 1)


def _attend(spans: list[_Span], layer: int, *qkv: Tensor) -> Tensor:
    if len(spans) == 1:
        return spans[0].attend(layer, *qkv)
    sizes = [span.rows * span.count for span in spans]
    return torch.cat(
        [span.attend(layer, *own) for span, *own in zip(spans, *(x.split(sizes) for x in qkv), strict=True)]
    )
