"""Baton's Python client. These names and `baton.v1`'s gateway and tensor modules are public; all else is private."""

from baton.client.clients import AsyncClient, Client
from baton.client.events import (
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
from baton.client.jobs import Job, JobError
from baton.config.options import EmbedOptions, Options
from baton.config.step_caches import CacheDitConfig, MagCacheConfig, SeaCacheConfig, StepCacheConfig, TeaCacheConfig
from baton.errors import BatonError

__all__ = [
    "AsyncClient",
    "BatonError",
    "CacheDitConfig",
    "Client",
    "EmbedOptions",
    "Embeddings",
    "Event",
    "Image",
    "Job",
    "JobError",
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
