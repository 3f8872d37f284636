"""The receiving side of a bridge: the upstream's state and tokens, gathered as they come."""

import time

import torch
from torch import Tensor

from baton.errors import invalid
from baton.telemetry import metrics
from baton.v1.stage_pb2 import Tokens
from baton_services.models.interfaces import Stateful
from baton_services.transfer.copies import upload
from baton_services.transfer.tensors import from_raw
from baton_services.transfer.wire import Message, StateReader


class Handoff:
    def __init__(self, model: Stateful) -> None:
        self._model = model
        largest = model.context_length * model.kv_shape.values * 4
        self._reader = StateReader(largest)
        self._pieces: tuple[list[Tensor], list[Tensor]] = ([], [])  # by row; each [layers, 2, kv heads, tokens, d]
        self._lengths = [0, 0]
        self.tokens: list[int] = []
        self.started_at = time.perf_counter()  # when the last token came or, with no tokens, the last state

    @property
    def lengths(self) -> list[int]:
        return [length for length in self._lengths if length]

    def add_tokens(self, tokens: Tokens) -> None:
        if tokens.ids:
            self.tokens += tokens.ids
            self.started_at = time.perf_counter()

    def add_state(self, message: Message) -> None:
        if state := self._reader.feed(message):
            metrics.HANDOFF_BYTES.inc(len(state.tensor.data))
            self.add_piece(state.row, state.start, from_raw(state.tensor))

    def add_piece(self, row: int, start: int, piece: Tensor) -> None:
        self._check(row, start, piece)
        pieces, length = self._pieces[row], self._lengths[row]
        while length > start:  # the upstream went back
            replaced = pieces.pop()
            length -= replaced.shape[3]
            if length < start:
                pieces.append(replaced[..., : start - length, :])
        pieces.append(upload(piece, self._model.device))
        self._lengths[row] = start + piece.shape[3]
        if not self.tokens:
            self.started_at = time.perf_counter()

    def close(self, needs_state: bool = True) -> None:
        self._reader.close()
        if needs_state and not self._lengths[0]:
            raise invalid("state", "the upstream sent none")

    def take(self) -> list[Tensor]:
        """Each row's whole state, on the model's device and in its dtype."""
        rows, self._pieces, model = self._pieces, ([], []), self._model
        return [torch.cat([piece.to(model.dtype) for piece in row], dim=3) for row in rows if row]

    def _check(self, row: int, start: int, piece: Tensor) -> None:
        kv, shape = self._model.kv_shape, list(piece.shape)
        if not (
            shape[:3] + shape[4:] == [kv.layers, kv.parts, kv.heads, kv.head_dim]
            and shape[3]
            and piece.is_floating_point()
        ):
            wanted = f"[{kv.layers}, {kv.parts}, {kv.heads}, tokens, {kv.head_dim}]"
            raise invalid("state", f"must be floats of shape {wanted}, got {piece.dtype} of shape {shape}")
        if row not in (0, 1) or not 0 <= start <= self._lengths[row] or start + shape[3] > self._model.context_length:
            raise invalid("state", f"{shape[3]} tokens at {start} in row {row} leave a gap or pass the context")
