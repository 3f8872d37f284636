"""Baton's Python client. These names and `baton.v1`'s gateway and tensor modules are public; all else is private."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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
_MODULES = ("errors", "client.events", "client.jobs", "client.clients", "config.options", "config.step_caches")


def __getattr__(name: str) -> Any:
    """Imports a name when it is first used, since the command line and each service import this package too."""
    for path in _MODULES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"baton.{path}"), name):
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'baton' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
