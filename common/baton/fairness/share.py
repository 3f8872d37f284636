"""Whose work a request is."""

from typing import NamedTuple


class Share(NamedTuple):
    """An API key's name, and its weight against the other keys that have work."""

    name: str
    weight: float = 1


ANYONE = Share("")  # every request, when there are no keys
