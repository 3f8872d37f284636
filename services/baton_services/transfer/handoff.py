"""A stage's named inputs for one request, gathered as they come and checked against what its model reads."""

import time
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from baton.errors import invalid
from baton.rpc.tensors import from_message
from baton.telemetry import metrics
from baton.v1.stage_pb2 import NamedValues
from baton_services.models.interfaces import Reader, TensorSpec
from baton_services.transfer.copies import upload
from baton_services.transfer.tensors import from_raw
from baton_services.transfer.wire import Message, TensorReader

_ROWS = 2  # the conditional one and the unconditional one


class Handoff:
    def __init__(self, model: Reader) -> None:
        self._model = model
        largest = max((spec.numel(model.context_length) for spec in model.reads.values()), default=0)
        self._reader = TensorReader(8 * largest)
        self._runs: list[dict[str, list[Tensor]]] = [defaultdict(list) for _ in range(_ROWS)]
        self._lengths: list[dict[str, int]] = [defaultdict(int) for _ in range(_ROWS)]  # along the token axis
        self._saw_tokens = False
        self.started_at = time.perf_counter()  # when the last token came or, with no tokens, the last tensor

    @property
    def lengths(self) -> list[int]:
        """The length of each row's longest token axis."""
        return [max(lengths.values()) for lengths in self._lengths if lengths]

    @property
    def is_empty(self) -> bool:
        return not any(self._runs)

    def note_tokens(self) -> None:
        """Notes that the upstream has generated tokens. The hand-off's time counts from the last of them."""
        self._saw_tokens = True
        self.started_at = time.perf_counter()

    def add_message(self, message: Message) -> None:
        if named := self._reader.feed(message):
            metrics.HANDOFF_BYTES.inc(len(named.tensor.data))
            self.add(named.name, named.row, named.start, from_raw(named.tensor))
            if not self._saw_tokens:
                self.started_at = time.perf_counter()

    def add_values(self, rows: Iterable[NamedValues]) -> None:
        """Adds the tensors that the family's prompter put in the plan."""
        for row, values in enumerate(rows):
            for name, message in values.tensors.items():
                self.add(name, row, 0, from_raw(from_message("values", message)))

    def add(self, name: str, row: int, start: int, run: Tensor) -> None:
        """Adds a run of one tensor's tokens, which replaces all that the tensor had from token `start` on."""
        spec = self._check(name, row, start, run)
        runs, axis = self._runs[row][name], spec.token_axis
        if axis is None:
            runs.clear()
        else:
            _truncate(runs, axis, self._lengths[row][name], start)
            self._lengths[row][name] = start + run.shape[axis]
        runs.append(run if spec.upper_bound else upload(run, self._model.device))

    def close(self, expected: Iterable[str]) -> None:
        """Checks, once the upstream has ended, that it sent each expected tensor in full."""
        self._reader.close()
        for name in expected:
            if name not in self._runs[0]:
                raise invalid("tensors", f"the upstream sent no {name}")

    def last_token(self) -> int | None:
        runs = self._runs[0].get("token_ids")
        return int(runs[-1][-1]) if runs and len(runs[-1]) else None

    def take(self) -> list[dict[str, Tensor]]:
        """Returns each row's joined tensors and forgets them. Floats are on the model's device and in its dtype."""
        rows = [{name: self._join(name, runs) for name, runs in row.items()} for row in self._runs]
        while rows and not rows[-1]:
            rows.pop()
        self.clear()
        return rows

    def clear(self) -> None:
        for row in self._runs:
            row.clear()

    def _join(self, name: str, runs: list[Tensor]) -> Tensor:
        spec = self._model.reads[name]
        if not all(run.dtype == torch.uint8 for run in runs):  # bytes stay bytes
            runs = [run.to(torch.long if spec.upper_bound else self._model.dtype) for run in runs]
        return runs[0] if len(runs) == 1 else torch.cat(runs, dim=spec.token_axis or 0)

    def _check(self, name: str, row: int, start: int, run: Tensor) -> TensorSpec:
        spec = self._model.reads.get(name)
        if spec is None:
            known = ", ".join(self._model.reads) or "none"
            raise invalid("tensors", f"this stage reads no tensor {name[:40]!r}; it reads {known}")
        fits = run.ndim == len(spec.shape) and all(
            wanted in (None, side) for wanted, side in zip(spec.shape, run.shape, strict=True)
        )
        if not fits or run.is_floating_point() != (spec.upper_bound is None):
            shape = ", ".join("tokens" if side is None else str(side) for side in spec.shape)
            wanted = f"{'integers' if spec.upper_bound else 'floats'} of shape [{shape}]"
            raise invalid("tensors", f"{name} must be {wanted}, got {run.dtype} of shape {list(run.shape)}")
        if spec.upper_bound and run.numel() and not 0 <= int(run.min()) <= int(run.max()) < spec.upper_bound:
            raise invalid("tensors", f"{name} must have values from 0 to {spec.upper_bound - 1}")
        tokens = 0 if spec.token_axis is None else run.shape[spec.token_axis]
        follows = 0 <= row < _ROWS and 0 <= start <= self._lengths[row].get(name, 0)
        if not follows or start + tokens > self._model.context_length:
            problem = f"{tokens} tokens of {name} at {start} in row {row} leave a gap or pass the context"
            raise invalid("tensors", problem)
        return spec


def _truncate(runs: list[Tensor], axis: int, length: int, keep: int) -> None:
    """Drops all but the first `keep` of the runs' `length` tokens.

    An upstream resends from an earlier token after it has deleted part of its sequence.
    """
    while length > keep:
        last = runs.pop()
        length -= last.shape[axis]
        if length < keep:
            runs.append(last.narrow(axis, 0, keep - length))
