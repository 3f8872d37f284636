"""Baton's Python client. These names and the messages in `baton.v1` are public; every other module is private."""

from baton.client import AsyncClient, Client, Options
from baton.errors import BatonError
from baton.events import Event, Image, Model, Notice, Preview, Progress, Result, TextDelta
from baton.step_caches import CacheDitConfig, MagCacheConfig, SeaCacheConfig, StepCacheConfig, TeaCacheConfig

__all__ = [
    "AsyncClient",
    "BatonError",
    "CacheDitConfig",
    "Client",
    "Event",
    "Image",
    "MagCacheConfig",
    "Model",
    "Notice",
    "Options",
    "Preview",
    "Progress",
    "Result",
    "SeaCacheConfig",
    "StepCacheConfig",
    "TeaCacheConfig",
    "TextDelta",
]
