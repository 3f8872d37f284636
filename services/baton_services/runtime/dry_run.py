"""`baton serve --dry-run`: each rank's device and memory. It reads the models' configurations, and no weights."""

from collections import Counter
from dataclasses import dataclass, replace

import torch

from baton.config.checkpoint import Checkpoint
from baton.config.settings import WorkerSettings
from baton.telemetry.logs import printable
from baton_services.models import loader_of
from baton_services.parallel.ranks import Ranks
from baton_services.runtime.device import count_gpus, local_devices
from baton_services.runtime.memory import free_memory, state_budget
from baton_services.runtime.memory_plan import LARGE_GPU, advice, build_for, check_degree, demanded_state, format_bytes
from baton_services.weights.build import BuildConfig, MemoryEstimate

_HEADINGS = ("MODEL", "STAGE", "REPLICA", "RANK", "DEVICE", "DTYPE", "WEIGHTS", "KV BUDGET")


@dataclass(frozen=True)
class _Worker:
    name: tuple[str, str, int]  # the alias, the stage and the replica
    settings: WorkerSettings
    checkpoint: Checkpoint
    ranks: list[tuple[BuildConfig, MemoryEstimate]]


def print_plan(wanted: list[tuple[str, str, WorkerSettings]]) -> None:
    gpus, workers = count_gpus(), list[_Worker]()
    for alias, stage, settings in wanted:
        replica = sum(worker.name[:2] == (alias, stage) for worker in workers)
        workers.append(_plan((alias, stage, replica), settings, gpus))
    weights = Counter[torch.device]()
    state = Counter[torch.device]()
    for worker in workers:
        for build, estimate in worker.ranks:
            weights[build.device] += estimate.weight_bytes
            state[build.device] += demanded_state(worker.settings, build)
    absent = [device for device in weights if device.type == "cuda" and device.index >= gpus]
    room = {device: LARGE_GPU if device in absent else free_memory(device) for device in weights}
    left = {device: room[device] - weights[device] for device in room}

    rows = [_HEADINGS, *(row for worker in workers for row in _rows(worker, left))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] + [""]
    if absent:
        lines.append(f"This machine lacks {', '.join(map(str, absent))}; the plan gives each {LARGE_GPU // 10**9} GB.")
    for device in [device for device in left if left[device] < 0]:
        has, needs = format_bytes(room[device]), format_bytes(weights[device])
        lines.append(f"{device} has {has} free, too little for {needs} of weights.")
    crowded = [device for device in left if 0 <= left[device] < state[device]]
    for device in crowded:
        has, needs = format_bytes(left[device]), format_bytes(state[device])
        lines.append(f"{device} has {has} after the weights, too little for {needs} of state.")
    short = {worker.name[:2]: worker for worker in workers if min(left[own.device] for own, _ in worker.ranks) < 0}
    for (alias, stage), worker in short.items():
        build = worker.ranks[0][0]
        sharing = sum(any(own.device == build.device for own, _ in other.ranks) for other in workers)
        lines.append(f"{alias}: {stage}: {advice(worker.checkpoint, build, room[build.device] // sharing)}.")
    if not short and not crowded:
        lines.append("It fits.")
    print(printable("\n".join(lines)))


def _plan(name: tuple[str, str, int], settings: WorkerSettings, gpus: int) -> _Worker:
    checkpoint, size = Checkpoint(settings.model), settings.tensor_parallel
    check_degree(checkpoint, size)
    devices = enumerate(local_devices(settings, gpus))
    builds = [replace(build_for(checkpoint, settings, device), ranks=Ranks(rank, size)) for rank, device in devices]
    # All the followers are alike, so rank 1's estimate stands for the later ones.
    estimates = [loader_of(checkpoint).estimate(checkpoint, build) for build in builds[:2]]
    ranks = [(build, estimates[min(build.ranks.rank, 1)]) for build in builds]
    return _Worker(name, settings, checkpoint, ranks)


def _rows(worker: _Worker, left: dict[torch.device, int]) -> list[tuple[str, ...]]:
    leader, estimate = worker.ranks[0]
    free = max(0, min(left[build.device] for build, _ in worker.ranks))
    budget, size = state_budget(worker.settings, leader.device, estimate, free), len(worker.ranks)
    state = f"{format_bytes(budget)} for requests" if budget else "none"
    if leader.kind == "ar":
        state = f"{format_bytes(budget)}, {budget // estimate.token_bytes:,} tokens"
    dtype = leader.precision
    return [
        (*map(str, worker.name), f"{rank} of {size}", str(build.device), dtype, format_bytes(own.weight_bytes), state)
        for rank, (build, own) in enumerate(worker.ranks)
    ]
