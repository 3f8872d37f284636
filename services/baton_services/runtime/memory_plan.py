"""Estimates a worker's memory from the configuration alone, and suggests settings when it does not fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from baton.config.checkpoint import Checkpoint
from baton.config.families import detect_family, find_stage
from baton.config.settings import WorkerSettings
from baton.errors import BatonError, unusable
from baton_services.models import loader_of
from baton_services.parallel.ranks import Ranks, ranks_for
from baton_services.runtime.device import pick_dtype
from baton_services.runtime.memory import free_memory
from baton_services.weights.build import BuildConfig, MemoryEstimate

LARGE_GPU = 80 * 10**9  # the bytes assumed for a GPU that this machine does not have
_WEIGHTS_SHARE = 0.8  # advice leaves the rest of a device to state and activations


@dataclass
class DeviceLoad:
    """The bytes that are asked of one device. A worker and `--dry-run` both judge the fit by it."""

    free: int
    weights: int = 0
    state: int = 0  # see `demanded_state`

    @property
    def after_weights(self) -> int:
        return self.free - self.weights

    @property
    def weights_fit(self) -> bool:
        return self.after_weights >= 0

    @property
    def fits(self) -> bool:
        return self.after_weights >= self.state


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
    )


def format_bytes(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def demanded_state(settings: WorkerSettings, build: BuildConfig) -> int:
    """The bytes of state that must fit beside the weights.

    Only an explicit size on a GPU counts: a default shrinks to what is left, and on a CPU unused state takes no memory.
    """
    if build.device.type != "cuda":
        return 0
    return settings.kv_size or settings.request_memory or 0


def check_fit(checkpoint: Checkpoint, settings: WorkerSettings, build: BuildConfig) -> MemoryEstimate:
    """Refuses a worker that does not fit its devices. Every rank calls it, before any reads a weight."""
    estimate = loader_of(checkpoint).estimate(checkpoint, build)
    load = DeviceLoad(free_memory(build.device), estimate.weight_bytes, demanded_state(settings, build))
    sizes = build.ranks.all_gather(lambda: estimate.weight_bytes)
    if build.device.type != "cuda":  # the ranks on this machine share its memory
        first = settings.place.rank - settings.place.local_rank
        load.weights = sum(sizes[first : first + settings.local_ranks])

    def check() -> None:
        if load.fits:
            return
        needs = f"{format_bytes(load.weights)} for weights"
        if load.state:
            needs += f" and {format_bytes(load.state)} for state"
        remedy = "Give the state less"
        if load.weights > load.free * _WEIGHTS_SHARE:
            remedy = advice(checkpoint, build, load.free)
        has = format_bytes(load.free)
        raise unusable(f"the {build.kind} worker needs {needs}, and {build.device} has {has} free. {remedy}")

    build.ranks.all_gather(check)
    return estimate


def advice(checkpoint: Checkpoint, build: BuildConfig, room: int) -> str:
    """Says which settings would make the weights fit. `room` is the bytes that one device has for this worker."""
    if fitting := list(_flags_that_fit(checkpoint, build, room)):
        return f"It would fit with {', or with '.join(fitting)}"
    on_gpus = replace(build, device=torch.device("cuda"), dtype=torch.bfloat16)
    if fitting := list(_flags_that_fit(checkpoint, on_gpus, LARGE_GPU)):
        return f"On GPUs of {LARGE_GPU // 10**9} GB it would fit with {', or with '.join(fitting)}"
    return "No setting makes it fit"


def _flags_that_fit(checkpoint: Checkpoint, build: BuildConfig, room: int) -> Iterator[str]:
    """Yields the flags that fit on the fewest devices, without int8 and then with it.

    On a CPU more ranks do not help, since they share its memory.
    """
    family, on_gpu = loader_of(checkpoint), build.device.type == "cuda"
    dtype = torch.bfloat16 if build.dtype == torch.float32 else build.dtype
    for quantize in (None, "int8"):
        for degree in family.degrees(checkpoint) if on_gpu else [1]:
            try:
                estimate = family.estimate(
                    checkpoint, replace(build, dtype=dtype, quantize=quantize, ranks=Ranks(0, degree))
                )
            except BatonError:  # the model does not take that setting
                break
            if estimate.weight_bytes <= room * _WEIGHTS_SHARE:
                flags = []
                if on_gpu:
                    flags.append(f"--tensor-parallel {degree}")
                if dtype != build.dtype:
                    flags.append("--dtype bfloat16")
                if quantize:
                    flags.append("--quantize int8")
                yield " ".join(flags)
                break
