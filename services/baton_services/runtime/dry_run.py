"""`baton serve --dry-run`: each rank's device and memory, and what each model does. It reads no weights."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

import torch

from baton.config.checkpoint import Checkpoint
from baton.config.families import detect_family
from baton.config.settings import WorkerSettings
from baton.launch.placement import Wanted
from baton.telemetry.logs import printable
from baton.v1.stage_pb2 import DitInfo
from baton_services.models import check_adapters, loader_of
from baton_services.parallel.degrees import check_degrees
from baton_services.parallel.ranks import ranks_for
from baton_services.runtime.activations import Activations, count_activations
from baton_services.runtime.device import CPU, count_gpus, local_devices, why_no_gpu
from baton_services.runtime.device_load import HOST, LARGE_GPU, Demand, DeviceLoad, format_bytes, loads_of
from baton_services.runtime.memory import MemoryPlan, free_memory, state_budget, usable_memory
from baton_services.runtime.memory_advice import advice
from baton_services.runtime.memory_demands import degrees_for, demands_of, least_offloading, why_idle
from baton_services.runtime.memory_plan import build_for
from baton_services.stages.dit import block_runner
from baton_services.weights.build import BuildConfig, MemoryEstimate

_HEADINGS = ("MODEL", "STAGE", "REPLICA", "RANK", "DEVICE", "DTYPE", "WEIGHTS", "ACTIVATIONS", "KV BUDGET")


@dataclass(frozen=True)
class _Worker:
    name: tuple[str, str, int]  # the alias, the stage and the replica
    settings: WorkerSettings
    checkpoint: Checkpoint
    build: BuildConfig  # rank 0's, like the next two
    estimate: MemoryEstimate
    activations: Activations | None
    options: list[list[Demand]]  # of each rank, with each degree of offloading
    demands: list[Demand] = field(default_factory=list)  # the chosen one of each rank


def print_plan(wanted: list[Wanted], describe: Callable[[str, DitInfo], str]) -> None:
    """`describe` says what a model does, given what its DiT workers would report."""
    gpus = count_gpus()
    absent: dict[torch.device, int] = {}
    free_on = cache(free_memory)

    def room_on(device: torch.device, settings: WorkerSettings) -> int:
        if device.type == "cuda" and device.index >= gpus:
            absent[device] = settings.device_memory or LARGE_GPU
            return absent[device]
        return usable_memory(settings, device, free_on(device))

    workers: list[_Worker] = []
    for alias, stage, settings in wanted:
        replica = sum(worker.name[:2] == (alias, stage) for worker in workers)
        # Without a GPU here, a size describes the card that the model is to run on, which its workers then share.
        assumed = settings.local_ranks if settings.device_memory and not gpus else gpus
        devices = [(device, room_on(device, settings)) for device in local_devices(settings, assumed)]
        workers.append(_plan((alias, stage, replica), settings, devices, free_on(CPU)))
    chosen = iter(least_offloading([options for worker in workers for options in worker.options]))
    workers = [replace(worker, demands=[next(chosen) for _ in worker.options]) for worker in workers]
    loads = loads_of(demand for worker in workers for demand in worker.demands)

    rows = [_HEADINGS, *(row for worker in workers for row in _rows(worker, loads))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] + [""]
    for alias, last in {worker.name[0]: worker for worker in workers}.items():
        lines += [describe(alias, _expected_info(last)), ""]
    lines += [_breakdown(worker) for worker in workers if worker.name[2] == 0]
    lines += _offloading(workers, loads)
    if any(settings.device != "cpu" for _, _, settings in wanted) and (cause := why_no_gpu()):
        lines.append(f"This machine's GPUs cannot be used: {cause}.")
    if absent:
        sizes = " or ".join(dict.fromkeys(f"{size / 10**9:.3g} GB" for size in absent.values()))
        lines.append(f"This machine lacks {', '.join(map(str, absent))}; the plan gives each {sizes}.")
    if not gpus and any(settings.device == "auto" and settings.device_memory for _, _, settings in wanted):
        lines.append("Served here, it would run on the CPU; --device cpu shows that plan.")
    if absent and HOST in loads and not any(worker.build.device == CPU for worker in workers):
        del loads[HOST]  # the plan is for another machine
    lines += _verdict(workers, loads)
    print(printable("\n".join(lines)))


def _plan(
    name: tuple[str, str, int], settings: WorkerSettings, devices: list[tuple[torch.device, int]], host_free: int
) -> _Worker:
    """`devices` has each rank's device, and its free bytes."""
    checkpoint = settings.open()
    check_degrees(checkpoint, settings)
    builds = [
        replace(build_for(checkpoint, settings, device), ranks=ranks_for(settings, rank))
        for rank, (device, _) in enumerate(devices)
    ]
    if name[2] == 0:  # the replicas have the same ones
        check_adapters(checkpoint, builds[0], settings.adapters)
    # All the followers are alike, so rank 1's estimate stands for the later ones.
    estimates = [loader_of(checkpoint).estimate(checkpoint, build) for build in builds[:2]]
    activations = count_activations(checkpoint, settings, builds[0])
    degrees = degrees_for(checkpoint, settings, builds[0], estimates[0])
    options = [
        demands_of(settings, build, estimates[min(build.ranks.rank, 1)], activations, degrees, free, host_free)
        for build, (_, free) in zip(builds, devices, strict=True)
    ]
    return _Worker(name, settings, checkpoint, builds[0], estimates[0], activations, options)


def _expected_info(worker: _Worker) -> DitInfo:
    if worker.build.kind != "dit":
        return DitInfo()
    if detect_family(worker.checkpoint).name != "stock":
        return DitInfo(features=block_runner.FEATURES)
    # These import diffusers, which takes seconds that the other models' plans are spared.
    from baton_services.models.stock import expected_model
    from baton_services.stages.dit.stock_runner import StockRunner

    return StockRunner(expected_model(worker.checkpoint, worker.build)).describe()


def _rows(worker: _Worker, loads: dict[str, DeviceLoad]) -> list[tuple[str, ...]]:
    own_loads = [loads[demand.device] for demand in worker.demands]
    plan = MemoryPlan(worker.estimate, min(load.default_state for load in own_loads))
    budget = state_budget(worker.settings, worker.build.device, plan, min(load.free for load in own_loads))
    state = f"{format_bytes(budget)} for requests" if budget else "none"
    if worker.build.kind == "ar":
        state = f"{format_bytes(budget)}, {budget // worker.estimate.token_bytes:,} tokens"
    rows = []
    for rank, demand in enumerate(worker.demands):
        moments = [demand, *map(demand.during, demand.visits)]
        place = (*map(str, worker.name), f"{rank} of {len(worker.demands)}", demand.device, worker.build.precision)
        activations = format_bytes(max(own.activations for own in moments)) if worker.activations else "unknown"
        rows.append((*place, format_bytes(max(own.weights for own in moments)), activations, state))
    return rows


def _breakdown(worker: _Worker) -> str:
    """What rank 0's activations are made of."""
    alias, stage, _ = worker.name
    if not worker.activations:
        return f"{alias}: {stage}: its activations cannot be counted, so no room is kept for them."
    sizes = {work: size for work, size in vars(worker.activations).items() if work != "batch"}
    parts = [f"{format_bytes(size)} to {work}" for work, size in sizes.items() if size]
    if adapters := worker.demands[0].adapters:
        parts.append(f"{format_bytes(adapters)} for adapters")
    if allowance := worker.demands[0].fullest.allowance:
        parts.append(f"{format_bytes(allowance)} for CUDA's overhead")
    return f"{alias}: {stage}: {', '.join(parts) or 'next to no activations'}."


def _offloading(workers: list[_Worker], loads: dict[str, DeviceLoad]) -> list[str]:
    lines = []
    for worker in workers:
        (alias, stage, _), own = worker.name, worker.demands[0]
        if idle := why_idle(worker.checkpoint, worker.settings, worker.build):
            lines.append(f"{alias}: {stage}: {idle}.")
        elif own.offload != "none":
            reason = "" if worker.settings.offload else ", the least that fits," if loads[own.device].fits else ""
            size = format_bytes(own.host_weights)
            lines.append(f"{alias}: {stage}: --offload {own.offload}{reason} keeps {size} in the host's memory.")
    for device, load in loads.items():
        if any(demand.visits for demand in load.demands):
            peak = format_bytes(load.free - load.spare)
            lines.append(f"Offloaded networks take turns on {device}, which holds at most {peak} beside default state.")
    if any(worker.demands[0].host_weights for worker in workers):
        host = loads[HOST]
        lines.append(f"The host needs {host.describe()}, and this one has {format_bytes(host.free)} free.")
    return list(dict.fromkeys(lines))


def _verdict(workers: list[_Worker], loads: dict[str, DeviceLoad]) -> list[str]:
    """Says that the plan fits, or else which devices are too small and which settings would help."""
    too_small = {device: load for device, load in loads.items() if not load.fits}
    if not too_small:
        return ["It fits."]
    lines = [
        f"{device} has {format_bytes(load.free)} free, and needs {load.describe()}."
        for device, load in too_small.items()
    ]
    if all(load.fits_tightly for load in too_small.values()):
        lines.append("It would start, and run passes in halves or decodes in tiles when memory runs out.")
    remedies = {}  # for one replica of each stage
    for worker in workers:
        own = next((demand for demand in worker.demands if demand.device in too_small), None)
        if own and worker.name[:2] not in remedies:
            remedies[worker.name[:2]] = advice(worker.checkpoint, worker.settings, worker.build, loads[own.device], own)
    if HOST in too_small and any(worker.demands[0].host_weights for worker in workers):
        lines.append("--quantize or a quantized checkpoint makes the offloaded weights smaller.")
    return lines + [f"{alias}: {stage}: {remedy}." for (alias, stage), remedy in remedies.items()]
