"""Baton's Python client. These names and the messages in `baton.v1` are public; every other module is private."""

from baton.client import AsyncClient, Client, Options
from baton.errors import BatonError
from baton.events import Event, Image, Model, Notice, Progress, Result, TextDelta

__all__ = [
    "AsyncClient",
    "BatonError",
    "Client",
    "Event",
    "Image",
    "Model",
    "Notice",
    "Options",
    "Progress",
    "Result",
    "TextDelta",
]
