"""The receiving side of the `ar2diffusion` bridge: the AR stage's state, gathered while it decodes."""

import time

import torch
from torch import Tensor

from baton.errors import invalid
from baton.v1.stage_pb2 import Tokens
from baton_services.models.interfaces import SequenceModel
from baton_services.state_wire import Message, StateReader
from baton_services.tensors import from_raw


class Handoff:
    def __init__(self, model: SequenceModel) -> None:
        self._model = model
        kv = model.kv_shape
        largest = kv.layers * 2 * 2 * kv.heads * model.context_length * kv.head_dim * 4
        self._reader = StateReader(largest)
        self._pieces: list[Tensor] = []  # each [layers, 2, rows, kv heads, tokens, d]
        self.length = 0
        self.last_token: int | None = None
        self.started_at = time.perf_counter()  # when the last token came or, with no tokens, the last state

    def add_tokens(self, tokens: Tokens) -> None:
        if tokens.ids:
            self.last_token, self.started_at = tokens.ids[-1], time.perf_counter()

    def add_state(self, message: Message) -> None:
        if state := self._reader.feed(message):
            self.add_piece(state.start, from_raw(state.tensor))

    def add_piece(self, start: int, piece: Tensor) -> None:
        self._check(piece, start)
        while self.length > start:  # the upstream went back
            replaced = self._pieces.pop()
            self.length -= replaced.shape[4]
            if self.length < start:
                self._pieces.append(replaced[..., : start - self.length, :])
                self.length = start
        self._pieces.append(piece)
        self.length += piece.shape[4]
        if self.last_token is None:
            self.started_at = time.perf_counter()

    def close(self) -> None:
        self._reader.close()
        if not self._pieces:
            raise invalid("state", "the upstream sent none")

    def take(self) -> Tensor:
        """The whole prefix, on the model's device and in its dtype."""
        pieces, self._pieces = self._pieces, []
        return torch.cat([piece.to(self._model.device, self._model.dtype) for piece in pieces], dim=4)

    def _check(self, piece: Tensor, start: int) -> None:
        kv, shape = self._model.kv_shape, list(piece.shape)
        rows = [self._pieces[0].shape[2]] if self._pieces else [1, 2]
        fits = any(shape[:4] + shape[5:] == [kv.layers, 2, count, kv.heads, kv.head_dim] for count in rows)
        if not (fits and shape[4] and piece.is_floating_point()):
            wanted = f"[{kv.layers}, 2, rows, {kv.heads}, tokens, {kv.head_dim}]"
            raise invalid("state", f"must be floats of shape {wanted}, got {piece.dtype} of shape {shape}")
        if not 0 <= start <= self.length or start + shape[4] > self._model.context_length:
            raise invalid(
                "state", f"{shape[4]} tokens at {start} do not follow the {self.length} so far, or pass the context"
            )
