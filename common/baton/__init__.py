"""Baton's Python client. These names and the messages in `baton.v1` are public; every other module is private."""

from baton.client import AsyncClient, Client
from baton.errors import BatonError
from baton.events import Embeddings, Event, Image, Model, Notice, Preview, Progress, Result, TextDelta
from baton.requests import Options
from baton.step_caches import CacheDitConfig, MagCacheConfig, SeaCacheConfig, StepCacheConfig, TeaCacheConfig

__all__ = [
    "AsyncClient",
    "BatonError",
    "CacheDitConfig",
    "Client",
    "Embeddings",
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
