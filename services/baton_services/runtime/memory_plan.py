"""Plans a worker's memory from the configuration alone, together with the other workers on its devices."""

from dataclasses import asdict, replace
from typing import Any

import structlog
import torch

from baton.config.checkpoint import Checkpoint
from baton.config.families import detect_family, find_stage
from baton.config.settings import WorkerSettings
from baton.errors import unusable
from baton_services.backends.checked import Backends
from baton_services.models import loader_of
from baton_services.parallel.ranks import ranks_for
from baton_services.runtime import memory_table
from baton_services.runtime.activations import Activations, count_activations
from baton_services.runtime.device import pick_dtype
from baton_services.runtime.device_load import Demand, format_bytes, loads_of
from baton_services.runtime.memory import MemoryPlan, free_memory, is_budgeted, state_budget, usable_memory
from baton_services.runtime.memory_advice import advice
from baton_services.weights.build import BuildConfig, MemoryEstimate

log = structlog.get_logger()


def build_for(checkpoint: Checkpoint, settings: WorkerSettings, device: torch.device) -> BuildConfig:
    """Returns this rank's build configuration. Refuses a stage that the model does not have."""
    stage = find_stage(checkpoint, settings.kind, settings.stage, settings.own_prefix)
    dtype = detect_family(checkpoint).auto_dtype if settings.dtype == "auto" else settings.dtype
    return BuildConfig(
        kind=settings.kind,
        own_prefix=settings.own_prefix,
        device=device,
        dtype=pick_dtype(dtype, device),
        quantize=settings.quantize,
        compile=settings.compile,
        ranks=ranks_for(settings, settings.place.rank),
        stage=stage,
        controlnets=settings.controlnets,
        backends=Backends(settings.plain_backends),
    )


def demand_of(
    settings: WorkerSettings, build: BuildConfig, estimate: MemoryEstimate, activations: Activations | None, free: int
) -> Demand:
    """What the rank that `build` is for asks of its device. On a CPU, state takes no memory until it is used."""
    own = (activations or Activations()).of_rank(build.ranks.rank)
    demand = Demand(str(build.device), free, estimate.weight_bytes, own.peak, least_activations=own.least_peak)
    demand = replace(demand, is_lone=build.ranks.size == 1 and settings.kind != "ar")
    if not is_budgeted(settings, build.device) or settings.kind == "encoder":
        return demand
    given = settings.kv_size or settings.request_memory
    return replace(demand, state=int(given or 0), shares_spare=not given)


def check_fit(checkpoint: Checkpoint, settings: WorkerSettings, build: BuildConfig) -> MemoryPlan:
    """Refuses a worker that does not fit its devices. Every rank calls it, before any reads a weight.

    On a CPU only the weights count: no budget depends on the activations there, and counting them takes a second.
    """
    ranks, budgeted = build.ranks, is_budgeted(settings, build.device)
    estimate = loader_of(checkpoint).estimate(checkpoint, build)
    activations = count_activations(checkpoint, settings, build) if budgeted else None
    free = usable_memory(settings, build.device, free_memory(build.device))
    own = demand_of(settings, build, estimate, activations, free)
    first = settings.place.rank - settings.place.local_rank
    local = ranks.all_gather(lambda: asdict(own))[first : first + settings.local_ranks]

    def with_other_workers() -> list[dict[str, Any]]:
        if ranks.rank or not settings.memory_table:
            return local
        # On a CPU the last worker to post sees all the others, so none needs to wait.
        return [fields for row in memory_table.exchange(settings.memory_table, local, wait=budgeted) for fields in row]

    on_this_machine = ranks.all_gather(with_other_workers)[first]
    loads = loads_of(Demand(**fields) for fields in on_this_machine)
    load = loads[own.device]

    def default_state() -> int:
        if load.fits:
            return load.default_state
        if load.fits_tightly:
            log.warning("memory is tight, so passes may run in halves and decodes in tiles", needs=load.describe())
            return load.default_state
        others = len(load.demands) - sum(fields["device"] == own.device for fields in local)
        who = f"the {build.kind} worker and {others} more need" if others else f"the {build.kind} worker needs"
        remedy = advice(checkpoint, settings, build, load, own)
        raise unusable(f"{who} {load.describe()}, and {own.device} has {format_bytes(load.free)} free. {remedy}")

    plan = MemoryPlan(estimate, min(ranks.all_gather(default_state)))
    if budgeted:
        log.info("memory planned", device=own.device, free=format_bytes(load.free), needs=load.describe())
    state = state_budget(settings, build.device, plan, load.free)
    own_loads = loads_of(replace(Demand(**fields), state=state) for fields in local)
    needs = {device: sum(demand.total for demand in own.demands) for device, own in own_loads.items()}
    return replace(plan, needs=needs, free={device: loads[device].free for device in needs})
