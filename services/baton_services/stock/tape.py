"""Records the parts of a pipeline's call that run its encoders, and replays them where the encoders are absent.

A part is an outermost call of one of the pipeline's methods, such as `encode_prompt`, or one of a Modular pipeline's
top-level blocks. Its entry has what it returned, and what it assigned to the pipeline or to the Modular state.
"""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from baton_services.stock.record import Unrecordable

Entries = dict[str, tuple[Any, dict[str, Any]]]
_TAPE = "_baton_tape"  # the attribute of a Modular pipeline's copy in which its blocks find the tape


class Tape:
    def __init__(self, entries: Entries | None = None) -> None:
        """With no entries, it records."""
        self.is_recording = entries is None
        self.entries = entries or {}
        self._calls = Counter[str]()
        self._in_part = self._ran_encoder = False

    def attach(self, pipeline: Any) -> None:
        """Takes one call's own copy of the pipeline."""
        own = vars(pipeline)
        own[_TAPE] = self
        if "_blocks" not in own:
            for name in _methods_of(pipeline.__class__):
                own[name] = partial(self._method, name, getattr(pipeline, name), own)

    def note_encoder(self) -> None:
        if self.is_recording and not self._in_part:
            raise Unrecordable("the pipeline calls an encoder outside of any method of its own")
        self._ran_encoder = True

    def _method(self, name: str, method: Callable[..., Any], own: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.part(name, partial(method, *args, **kwargs), own)

    def part(self, name: str, run: Callable[[], Any], variables: dict[str, Any]) -> Any:
        if self._in_part:
            return run()
        self._calls[name] += 1
        key = f"{name} {self._calls[name]}"
        if not self.is_recording and key in self.entries:
            result, assigned = self.entries.pop(key)
            variables.update(assigned)
            return result
        before = dict(variables) if self.is_recording else {}
        self._in_part, self._ran_encoder = True, False
        try:
            result = run()
        finally:
            self._in_part = False
        if self.is_recording and self._ran_encoder:
            assigned = {name: value for name, value in variables.items() if before.get(name, ...) is not value}
            # Copies, since the pipeline goes on and may change them in place.
            self.entries[key] = pytree.tree_map_only(Tensor, torch.clone, (result, assigned))
        return result


@cache
def _methods_of(kind: type) -> list[str]:
    names = (name for name in dir(kind) if not name.startswith("__"))
    return [name for name in names if inspect.isfunction(inspect.getattr_static(kind, name))]


def tape_blocks(pipeline: Any) -> None:
    """Makes a Modular pipeline's top-level blocks, which all its copies share, go through their caller's tape."""
    for name, block in pipeline._blocks.sub_blocks.items():
        kind = type(block)

        def call(self: Any, components: Any, state: Any, name: str = name, kind: Any = kind) -> Any:
            def run() -> Any:
                kind.__call__(self, components, state)
                return state.kwargs_mapping

            if (tape := vars(components).get(_TAPE)) is None:
                return kind.__call__(self, components, state)
            state.kwargs_mapping = tape.part(name, run, state.values)
            return components, state

        block.__class__ = type(kind.__name__, (kind,), {"__call__": call})
