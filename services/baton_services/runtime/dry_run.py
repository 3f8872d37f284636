"""`baton serve --dry-run`: each rank's device and memory, and what each model does. It reads no weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch

from baton.config.checkpoint import Checkpoint
from baton.config.families import detect_family
from baton.config.settings import WorkerSettings
from baton.telemetry.logs import printable
from baton.v1.stage_pb2 import DitInfo
from baton_services.models import check_adapters, loader_of
from baton_services.parallel.degrees import check_degrees
from baton_services.parallel.ranks import ranks_for
from baton_services.runtime.activations import Activations, count_activations
from baton_services.runtime.device import count_gpus, local_devices, why_no_gpu
from baton_services.runtime.device_load import LARGE_GPU, Demand, DeviceLoad, format_bytes, loads_of
from baton_services.runtime.memory import MemoryPlan, free_memory, state_budget, usable_memory
from baton_services.runtime.memory_advice import advice
from baton_services.runtime.memory_plan import build_for, demand_of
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
    demands: list[Demand]  # of each rank


def print_plan(wanted: list[tuple[str, str, WorkerSettings]], describe: Callable[[str, DitInfo], str]) -> None:
    """`describe` says what a model does, given what its DiT workers would report."""
    gpus = count_gpus()
    absent = []

    @cache
    def free_on(device: torch.device) -> int:
        if device.type == "cuda" and device.index >= gpus:
            absent.append(device)
            return LARGE_GPU
        return free_memory(device)

    workers: list[_Worker] = []
    for alias, stage, settings in wanted:
        replica = sum(worker.name[:2] == (alias, stage) for worker in workers)
        devices = [
            (device, usable_memory(settings, device, free_on(device))) for device in local_devices(settings, gpus)
        ]
        workers.append(_plan((alias, stage, replica), settings, devices))
    loads = loads_of(demand for worker in workers for demand in worker.demands)

    rows = [_HEADINGS, *(row for worker in workers for row in _rows(worker, loads))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] + [""]
    for alias, last in {worker.name[0]: worker for worker in workers}.items():
        lines += [describe(alias, _expected_info(last)), ""]
    lines += [_breakdown(worker) for worker in workers if worker.name[2] == 0]
    if any(settings.device != "cpu" for _, _, settings in wanted) and (cause := why_no_gpu()):
        lines.append(f"This machine's GPUs cannot be used: {cause}.")
    if absent:
        lines.append(f"This machine lacks {', '.join(map(str, absent))}; the plan gives each {LARGE_GPU // 10**9} GB.")
    lines += _verdict(workers, loads)
    print(printable("\n".join(lines)))


def _plan(name: tuple[str, str, int], settings: WorkerSettings, devices: list[tuple[torch.device, int]]) -> _Worker:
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
    demands = [
        demand_of(settings, build, estimates[min(build.ranks.rank, 1)], activations, free)
        for build, (_, free) in zip(builds, devices, strict=True)
    ]
    return _Worker(name, settings, checkpoint, builds[0], estimates[0], activations, demands)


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
        place = (*map(str, worker.name), f"{rank} of {len(worker.demands)}", demand.device, worker.build.precision)
        activations = format_bytes(demand.activations) if worker.activations else "unknown"
        rows.append((*place, format_bytes(demand.weights), activations, state))
    return rows


def _breakdown(worker: _Worker) -> str:
    """What rank 0's activations are made of."""
    alias, stage, _ = worker.name
    if not worker.activations:
        return f"{alias}: {stage}: its activations cannot be counted, so no room is kept for them."
    sizes = {work: size for work, size in vars(worker.activations).items() if work != "batch"}
    parts = [f"{format_bytes(size)} to {work}" for work, size in sizes.items() if size]
    if allowance := worker.demands[0].allowance:
        parts.append(f"{format_bytes(allowance)} for CUDA's overhead")
    return f"{alias}: {stage}: {', '.join(parts) or 'next to no activations'}."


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
    return lines + [f"{alias}: {stage}: {remedy}." for (alias, stage), remedy in remedies.items()]
