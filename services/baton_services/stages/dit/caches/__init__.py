"""The step caches. Each module has the name of its backend, and a class `Cache`."""

import importlib
from typing import Any

from baton.config.step_caches import CacheConfig, backend_name, lacking, parse_config, read_struct
from baton.errors import invalid
from baton.v1.stage_pb2 import DitWork
from baton_services.stages.dit.caches.base import Network, StepCache


def new_cache(config: CacheConfig | None, model: Network) -> StepCache[Any]:
    kind = importlib.import_module(f"{__name__}.{config.backend}").Cache if config else StepCache
    return kind(config, model)


def config_of(work: DitWork) -> CacheConfig | None:
    config = parse_config(backend_name(work.cache_backend), read_struct(work.cache_config))
    if lacking(config):
        raise invalid("cache_config", f"has no {lacking(config)}")
    return config
