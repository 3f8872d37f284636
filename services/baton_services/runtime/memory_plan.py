"""Plans a worker's memory from the configuration alone, together with the other workers on its devices."""

from collections import Counter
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
from baton_services.runtime.activations import count_activations
from baton_services.runtime.device import pick_dtype
from baton_services.runtime.device_load import HOST, Demand, DeviceLoad, format_bytes, loads_of
from baton_services.runtime.memory import MemoryPlan, free_memory, host_memory, is_budgeted, state_budget, usable_memory
from baton_services.runtime.memory_advice import advice, host_shortage
from baton_services.runtime.memory_demands import degrees_for, demands_of, least_offloading, why_idle
from baton_services.weights.build import BuildConfig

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
        shared_file=settings.memory_table.descriptor if settings.memory_table else None,
    )


def check_fit(checkpoint: Checkpoint, settings: WorkerSettings, build: BuildConfig) -> MemoryPlan:
    """Chooses the offloading, and refuses a worker that does not fit. Every rank calls it, before any reads a weight.

    On a CPU with no limit only the weights count: no budget depends on the activations, whose count takes a second.
    """
    ranks, budgeted = build.ranks, is_budgeted(settings, build.device)
    estimate = loader_of(checkpoint).estimate(checkpoint, build)
    degrees = degrees_for(checkpoint, settings, build, estimate)
    if idle := why_idle(checkpoint, settings, build):
        log.warning(idle)
    activations = count_activations(checkpoint, settings, build) if budgeted else None
    free = usable_memory(settings, build.device, free_memory(build.device))
    options = demands_of(settings, build, estimate, activations, degrees, free, host_memory(settings))
    local, loads = _choose_together(settings, build, options, wait=budgeted)
    own = local[settings.place.local_rank]
    load = loads[own.device]

    def default_state() -> int:
        if not load.fits_tightly:
            others = len(load.demands) - sum(demand.device == own.device for demand in local)
            who = f"the {build.kind} worker and {others} more need" if others else f"the {build.kind} worker needs"
            remedy = advice(checkpoint, settings, build, load, own)
            raise unusable(f"{who} {load.describe()}, and {own.device} has {format_bytes(load.free)} free. {remedy}")
        if own.host_weights and not loads[HOST].fits:
            raise unusable(f"offload: {host_shortage(loads[HOST])}")
        if not load.fits:
            log.warning("memory is tight, so passes may run in halves and decodes in tiles", needs=load.describe())
        return load.default_state

    plan = MemoryPlan(estimate, min(ranks.all_gather(default_state)), offload=own.offload)
    if budgeted:
        sizes = {"free": format_bytes(load.free), "needs": load.describe()}
        log.info("memory planned", device=own.device, **sizes, offload=own.offload)
    if own.offload != "none" and not settings.offload:
        log.warning(
            f"the workers on {own.device} do not fit as they are, so this one runs with --offload {own.offload}"
        )
    if own.device != HOST and any(demand.limit for demand in load.demands):
        plan = replace(plan, ceiling=load.ceiling_for(own))
    needs = _needs(local, loads, state_budget(settings, build.device, plan, load.free))
    return replace(plan, needs=needs, free={device: loads[device].free for device in needs})


def _choose_together(
    settings: WorkerSettings, build: BuildConfig, options: list[Demand], wait: bool
) -> tuple[list[Demand], dict[str, DeviceLoad]]:
    """Returns the chosen demand of each of this worker's local ranks, and the loads of all the launcher's workers.

    Every worker makes the same choice from the same table. On a CPU the last to post sees all, so none needs to `wait`.
    """
    ranks, table = build.ranks, settings.memory_table
    first = settings.place.rank - settings.place.local_rank
    local = ranks.all_gather(lambda: list(map(asdict, options)))[first : first + settings.local_ranks]

    def with_other_workers() -> tuple[int, list[Any]]:
        """Where this worker's ranks start, among all."""
        if ranks.rank or not table:
            return 0, local
        rows = memory_table.exchange(table, local, wait)
        start = sum(len(row) for slot, row in rows.items() if slot < table.slot)
        return start, [rank for row in rows.values() for rank in row]

    start, everyone = ranks.all_gather(with_other_workers)[first]
    chosen = least_offloading([[Demand(**fields) for fields in rank] for rank in everyone])
    return chosen[start : start + len(local)], loads_of(chosen)


def _needs(local: list[Demand], loads: dict[str, DeviceLoad], state: int) -> dict[str, int]:
    """Only one worker counts a device's largest visit, so the needs of all its workers add up to its peak."""
    needs = Counter[str]()
    for demand in local:
        needs[demand.device] += replace(loads[demand.device].peak_of(demand), state=state).total
        if demand.host_weights:
            needs[HOST] += demand.host_weights
    return dict(needs)
