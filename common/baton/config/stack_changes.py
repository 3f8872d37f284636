"""Edits to the stack file of a running `baton serve` or `baton gateway`."""

from collections.abc import Callable
from pathlib import Path

import structlog

from baton.config.settings import ModelSettings, Stack
from baton.config.watching import Watched

log = structlog.get_logger()


class StackChanges:
    def __init__(self, path: Path | None, build: Callable[[], Stack]) -> None:
        """`build` reads the file, if there is one, and applies the command's flags to it."""
        self._watched = Watched([path] if path else [], build)
        self.first = self._newest = self._watched.value

    def new_models(self) -> dict[str, ModelSettings] | None:
        """Returns the models once after each edit. The other keys are read only at start-up."""
        if (stack := self._watched.value) is self._newest:
            return None
        self._newest = stack
        keys = [key for key in Stack.model_fields if getattr(stack, key) != getattr(self.first, key)]
        if fixed := [key for key in keys if key != "models"]:
            log.warning("these keys of the stack file apply only after a restart", keys=fixed)
        return stack.models
