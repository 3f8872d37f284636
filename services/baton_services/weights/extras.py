"""The libraries that only some checkpoints need."""

import importlib
from typing import Any

from baton.errors import unusable


def import_extra(name: str, needed_by: str) -> Any:
    """Each extra has the name of its library."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise unusable(f"{needed_by} needs the {name} extra: pip install 'baton-serve[{name}]'") from error
