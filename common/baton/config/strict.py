"""The base class for files that users write, in which an unknown key is an error."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


def listed(value: Any) -> Any:
    """One name may stand for a list of it."""
    return [value] if isinstance(value, str) else value
