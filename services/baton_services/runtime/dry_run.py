"""`baton serve --dry-run`: each rank's device and memory. It reads the models' configurations, and no weights."""

from dataclasses import dataclass, replace

import torch

from baton.config.checkpoint import Checkpoint
from baton.config.settings import WorkerSettings
from baton.telemetry.logs import printable
from baton_services.models import loader_of
from baton_services.parallel.degrees import check_degrees
from baton_services.parallel.ranks import ranks_for
from baton_services.runtime.device import count_gpus, local_devices
from baton_services.runtime.memory import free_memory, state_budget
from baton_services.runtime.memory_plan import (
    LARGE_GPU,
    DeviceLoad,
    advice,
    build_for,
    demanded_state,
    format_bytes,
)
from baton_services.weights.build import BuildConfig, MemoryEstimate

_HEADINGS = ("MODEL", "STAGE", "REPLICA", "RANK", "DEVICE", "DTYPE", "WEIGHTS", "KV BUDGET")


@dataclass(frozen=True)
class _Worker:
    name: tuple[str, str, int]  # the alias, the stage and the replica
    settings: WorkerSettings
    checkpoint: Checkpoint
    ranks: list[tuple[BuildConfig, MemoryEstimate]]


def print_plan(wanted: list[tuple[str, str, WorkerSettings]]) -> None:
    gpus = count_gpus()
    workers: list[_Worker] = []
    for alias, stage, settings in wanted:
        replica = sum(worker.name[:2] == (alias, stage) for worker in workers)
        workers.append(_plan((alias, stage, replica), settings, gpus))
    loads: dict[torch.device, DeviceLoad] = {}
    absent = []
    for worker in workers:
        for build, estimate in worker.ranks:
            device = build.device
            if device not in loads:
                if device.type == "cuda" and device.index >= gpus:
                    absent.append(device)
                loads[device] = DeviceLoad(LARGE_GPU if device in absent else free_memory(device))
            loads[device].weights += estimate.weight_bytes
            loads[device].state += demanded_state(worker.settings, build)

    rows = [_HEADINGS, *(row for worker in workers for row in _rows(worker, loads))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] + [""]
    if absent:
        lines.append(f"This machine lacks {', '.join(map(str, absent))}; the plan gives each {LARGE_GPU // 10**9} GB.")
    lines += _verdict(workers, loads)
    print(printable("\n".join(lines)))


def _verdict(workers: list[_Worker], loads: dict[torch.device, DeviceLoad]) -> list[str]:
    """Says that the plan fits, or else which devices are too small and which settings would help."""
    if all(load.fits for load in loads.values()):
        return ["It fits."]
    lines = []
    for device, load in loads.items():
        if not load.weights_fit:
            has, needs = format_bytes(load.free), format_bytes(load.weights)
            lines.append(f"{device} has {has} free, too little for {needs} of weights.")
    for device, load in loads.items():
        if load.weights_fit and not load.fits:
            has, needs = format_bytes(load.after_weights), format_bytes(load.state)
            lines.append(f"{device} has {has} after the weights, too little for {needs} of state.")
    too_large = {}  # one replica of each stage
    for worker in workers:
        if not all(loads[build.device].weights_fit for build, _ in worker.ranks):
            too_large[worker.name[:2]] = worker
    for (alias, stage), worker in too_large.items():
        build = worker.ranks[0][0]
        sharing = sum(any(own.device == build.device for own, _ in other.ranks) for other in workers)
        lines.append(f"{alias}: {stage}: {advice(worker.checkpoint, build, loads[build.device].free // sharing)}.")
    return lines


def _plan(name: tuple[str, str, int], settings: WorkerSettings, gpus: int) -> _Worker:
    checkpoint = Checkpoint(settings.model)
    check_degrees(checkpoint, settings)
    devices = enumerate(local_devices(settings, gpus))
    builds = [
        replace(build_for(checkpoint, settings, device), ranks=ranks_for(settings, rank)) for rank, device in devices
    ]
    # All the followers are alike, so rank 1's estimate stands for the later ones.
    estimates = [loader_of(checkpoint).estimate(checkpoint, build) for build in builds[:2]]
    ranks = [(build, estimates[min(build.ranks.rank, 1)]) for build in builds]
    return _Worker(name, settings, checkpoint, ranks)


def _rows(worker: _Worker, loads: dict[torch.device, DeviceLoad]) -> list[tuple[str, ...]]:
    leader, estimate = worker.ranks[0]
    free = max(0, min(loads[build.device].after_weights for build, _ in worker.ranks))
    budget, size = state_budget(worker.settings, leader.device, estimate, free), len(worker.ranks)
    state = f"{format_bytes(budget)} for requests" if budget else "none"
    if leader.kind == "ar":
        state = f"{format_bytes(budget)}, {budget // estimate.token_bytes:,} tokens"
    dtype = leader.precision
    return [
        (*map(str, worker.name), f"{rank} of {size}", str(build.device), dtype, format_bytes(own.weight_bytes), state)
        for rank, (build, own) in enumerate(worker.ranks)
    ]
