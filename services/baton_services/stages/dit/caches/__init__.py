"""The step caches. Each module has the name of its backend, and a class `Cache`."""

import importlib
from collections.abc import Sequence
from typing import Any

from baton.config.step_caches import CacheConfig
from baton_services.models.interfaces import Condition, DitModel
from baton_services.stages.dit.caches.base import StepCache


def new_cache(config: CacheConfig | None, model: DitModel, conditions: Sequence[Condition] = ()) -> StepCache[Any]:
    kind = importlib.import_module(f"{__name__}.{config.backend}").Cache if config else StepCache
    return kind(config, model, conditions)
