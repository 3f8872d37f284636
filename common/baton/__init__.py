"""Baton's Python client. These names and `baton.v1`'s gateway and tensor modules are public; all else is private."""

from baton.client import AsyncClient, Client
from baton.errors import BatonError
from baton.events import (
    Embeddings,
    Event,
    Image,
    Limits,
    Model,
    Notice,
    Preview,
    Progress,
    Replica,
    Result,
    StageTiming,
    StepCacheReport,
    Steps,
    TextDelta,
    Timings,
    TokenLogprob,
    Usage,
)
from baton.requests import EmbedOptions, Options
from baton.step_caches import CacheDitConfig, MagCacheConfig, SeaCacheConfig, StepCacheConfig, TeaCacheConfig

__all__ = [
    "AsyncClient",
    "BatonError",
    "CacheDitConfig",
    "Client",
    "EmbedOptions",
    "Embeddings",
    "Event",
    "Image",
    "Limits",
    "MagCacheConfig",
    "Model",
    "Notice",
    "Options",
    "Preview",
    "Progress",
    "Replica",
    "Result",
    "SeaCacheConfig",
    "StageTiming",
    "StepCacheConfig",
    "StepCacheReport",
    "Steps",
    "TeaCacheConfig",
    "TextDelta",
    "Timings",
    "TokenLogprob",
    "Usage",
]
