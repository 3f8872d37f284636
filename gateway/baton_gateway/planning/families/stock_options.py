"""Checks a request's `options` against those that a stock pipeline's worker reports."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from baton.config.options import range_of
from baton.config.pipeline_tasks import type_of
from baton.errors import invalid
from baton.v1.stage_pb2 import PipelineOption, PipelineTask

# An integer may be a count or a size, which the worker would allocate. So it stays near its default, or below this.
_MAX_INTEGER, _MAX_GROWTH = 4096, 4
_MAX_ENTRIES = int(range_of("steps")[1])


def checked_options(given: Mapping[str, Any], task: PipelineTask, text: Callable[[str, str], str]) -> dict[str, Any]:
    """Returns the values in the types that the pipeline wants. `text` checks and escapes a field's string."""
    known = f"{task.pipeline} takes {', '.join(sorted(task.options)) or 'none'}"
    if unknown := sorted(given.keys() - task.options.keys()):
        raise invalid("options", f"unknown option {unknown[0][:64]!r}; {known}")
    if missing := sorted(name for name, option in task.options.items() if not option.default and name not in given):
        raise invalid("options", f"{missing[0]} is missing; {task.pipeline} needs {type_of(task.options[missing[0]])}")
    checked: dict[str, Any] = {}
    for name, value in given.items():
        option = task.options[name]
        if value is None and option.default:
            checked[name] = None
        elif isinstance(value, list) and option.list and 0 < len(value) <= _MAX_ENTRIES:
            checked[name] = [_checked(name, entry, option, text) for entry in value]
        elif option.single:
            checked[name] = _checked(name, value, option, text)
        else:
            raise _wrong_type(name, value, option)
    return checked


def _checked(name: str, value: Any, option: PipelineOption, text: Callable[[str, str], str]) -> Any:
    if isinstance(value, bool):
        if "boolean" in option.types:
            return value
    elif isinstance(value, str):
        if "string" in option.types:
            return text("options", value)
    elif isinstance(value, int | float) and math.isfinite(value):
        default = json.loads(option.default or "null")
        limit = max(_MAX_INTEGER, _MAX_GROWTH * abs(default) if isinstance(default, int | float) else 0)
        if abs(value) > limit:
            raise invalid("options", f"{name} is {value:g}; the limit is {limit:g}")
        if "integer" in option.types and value == int(value):
            return int(value)
        if "number" in option.types:
            return int(value) if type(default) is int and value == int(value) else float(value)
    raise _wrong_type(name, value, option)


def _wrong_type(name: str, value: Any, option: PipelineOption) -> Exception:
    return invalid("options", f"{name} must be {type_of(option)}, got {json.dumps(value)[:60]}")
