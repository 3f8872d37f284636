"""Suggests the settings with which a worker would fit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from baton.config.checkpoint import Checkpoint
from baton.config.settings import WorkerSettings
from baton.errors import BatonError
from baton_services.models import loader_of
from baton_services.parallel.ranks import ranks_for
from baton_services.runtime.activations import count_activations
from baton_services.runtime.device_load import HOST, LARGE_GPU, Demand, DeviceLoad, format_bytes
from baton_services.runtime.memory_demands import degrees_for, demands_of
from baton_services.weights.build import BuildConfig

_STATE_SHARE = 0.05  # of a worker's room, which the advice leaves for its state
_SMALL_TILE = 512


def advice(checkpoint: Checkpoint, settings: WorkerSettings, build: BuildConfig, load: DeviceLoad, own: Demand) -> str:
    """Says in a sentence what would help a worker whose rank `own` is on an overloaded device."""
    if load.fits_without_state:
        return "Give the state less" + (
            ", or lower --adapter-memory" if any(own.adapters for own in load.demands) else ""
        )
    if offloaded := next(_offloading_that_fits(checkpoint, settings, build, load, own), None):
        return f"It would fit {offloaded}"
    if fitting := list(_flags_that_fit(checkpoint, settings, build, load.room_for(own))):
        return f"It would fit with {', or with '.join(fitting)}"
    if len(load.demands) > 1 and own.device != HOST and own.fullest.total <= load.free:
        return "It would fit on a GPU of its own"
    on_gpus = replace(build, device=torch.device("cuda"), dtype=torch.bfloat16)
    if _fits(checkpoint, settings, on_gpus, LARGE_GPU):
        return f"It would fit on a GPU of {LARGE_GPU // 10**9} GB"
    if fitting := list(_flags_that_fit(checkpoint, settings, on_gpus, LARGE_GPU)):
        return f"On GPUs of {LARGE_GPU // 10**9} GB it would fit with {', or with '.join(fitting)}"
    return "No setting makes it fit"


def host_shortage(host: DeviceLoad) -> str:
    needs = f"the host has {format_bytes(host.free)} free, and needs {host.describe()} that are not on a GPU"
    return f"{needs}; --quantize or a quantized checkpoint makes them smaller"


def _offloading_that_fits(
    checkpoint: Checkpoint, settings: WorkerSettings, build: BuildConfig, load: DeviceLoad, own: Demand
) -> Iterator[str]:
    """Yields the ways to allow the offloading that the worker's settings rule out."""
    if own.offload == "blocks" or own.device == HOST:
        return
    estimate = loader_of(checkpoint).estimate(checkpoint, build)
    if not estimate.components or settings.world_size > 1:
        return
    activations = count_activations(checkpoint, settings, build)
    for demand in demands_of(settings, build, estimate, activations, ["components", "blocks"], own.free):
        if demand.fullest.total <= load.room_for(own):
            is_compiled = settings.compile and settings.kind == "dit"
            yield f"with --offload {demand.offload}" + (", and without --compile" if is_compiled else "")


def _flags_that_fit(checkpoint: Checkpoint, settings: WorkerSettings, build: BuildConfig, room: int) -> Iterator[str]:
    """Yields the flags for smaller passes, then for the fewest devices, and then for the fewest with quantization.

    On a CPU more ranks do not help, since they share its memory.
    """
    on_gpu = build.device.type == "cuda"
    smaller: dict[str, Any] = {"max_batch": 1}
    if settings.kind == "dit":
        smaller["vae_tile"] = min(_SMALL_TILE, settings.vae_tile or _SMALL_TILE)
    if settings.kind != "ar" and _fits(checkpoint, settings.model_copy(update=smaller), build, room):
        yield from _flags(settings, smaller)

    narrower = {"dtype": "bfloat16"} if build.dtype == torch.float32 else {}
    build = replace(build, dtype=torch.bfloat16) if narrower else build
    degrees = loader_of(checkpoint).degrees(checkpoint) if on_gpu else [settings.tensor_parallel]
    eight_bits = settings.quantize or ("fp8" if on_gpu else "int8")  # the same size, and fp8 is the faster on a GPU
    found = False
    for quantize in dict.fromkeys([settings.quantize, eight_bits, "int4"]):
        if found and quantize == "int4":  # it costs quality
            return
        for degree in degrees:
            changes = {"tensor_parallel": degree, **narrower, "quantize": quantize}
            if _fits(checkpoint, settings.model_copy(update=changes), build, room):
                yield from _flags(settings, changes)
                found = True
                break


def _fits(checkpoint: Checkpoint, settings: WorkerSettings, build: BuildConfig, room: int) -> bool:
    """Whether rank 0, which holds the most, fits."""
    build = replace(build, quantize=settings.quantize, ranks=ranks_for(settings, 0))
    try:
        estimate = loader_of(checkpoint).estimate(checkpoint, build)
        most = degrees_for(checkpoint, settings, build, estimate)[-1]
    except BatonError:  # the model does not take these settings
        return False
    usable = room * (1 - _STATE_SHARE)
    if most == "none" and estimate.weight_bytes > usable:
        return False
    activations = count_activations(checkpoint, settings, build)
    [demand] = demands_of(settings, build, estimate, activations, [most], room)
    return replace(demand.fullest, state=0).total <= usable


def _flags(settings: WorkerSettings, changes: dict[str, Any]) -> Iterator[str]:
    """Yields the changes as one command line, unless the settings have them all."""
    flags = [f"--{key.replace('_', '-')} {value}" for key, value in changes.items() if value != getattr(settings, key)]
    if flags:
        yield " ".join(flags).replace("fp8", "fp8 (int8 on a GPU older than Ada)")
