"""What a rank would ask of its device with each degree of offloading, and the choice among them."""

from collections.abc import Sequence
from dataclasses import replace

from baton.config.checkpoint import Checkpoint
from baton.config.choices import Offload
from baton.config.settings import WorkerSettings
from baton.errors import unusable
from baton_services.adapters.budget import adapter_budget
from baton_services.runtime.activations import Activations
from baton_services.runtime.device_load import HOST, Demand, Visit, loads_of
from baton_services.runtime.memory import is_budgeted
from baton_services.weights.build import BuildConfig, Component, MemoryEstimate

_DEGREES: tuple[Offload, ...] = ("none", "components", "blocks")  # the least first


def degrees_for(
    checkpoint: Checkpoint, settings: WorkerSettings, build: BuildConfig, estimate: MemoryEstimate
) -> tuple[Offload, ...]:
    """Those that the worker may choose from. Refuses one that it is told to use, and cannot."""
    if settings.offload == "none" or why_idle(checkpoint, settings, build):
        return ("none",)
    obstacle = ""
    if estimate.components is None:
        obstacle = f"is for diffusers' pipelines, and {checkpoint.name!r} is none; use --quantize or --tensor-parallel"
    elif settings.world_size > 1:
        obstacle = f"is for a worker of one rank, and this one has {settings.world_size}"
    elif settings.compile and settings.kind == "dit":
        obstacle = "does not work with --compile"
    if obstacle and settings.offload:
        raise unusable(f"offload: {obstacle}")
    if settings.offload:
        return (settings.offload,)
    return ("none",) if obstacle else _DEGREES


def why_idle(checkpoint: Checkpoint, settings: WorkerSettings, build: BuildConfig) -> str:
    """Why `--offload` has no effect on this worker, which it reaches along with the model's others."""
    if settings.offload in (None, "none"):
        return ""
    if build.device.type == "cpu":
        return "offload does nothing on a CPU, where the weights are in the host's memory already"
    if settings.kind == "ar" and checkpoint.has_parts:
        return "offload applies only to this model's DiT stage, so its AR stage's weights stay on the device"
    return ""


def demands_of(
    settings: WorkerSettings,
    build: BuildConfig,
    estimate: MemoryEstimate,
    activations: Activations | None,
    degrees: Sequence[Offload],
    free: int,
    host_free: int = 0,
) -> list[Demand]:
    """What the rank that `build` is for asks with each degree. On a CPU, state takes no memory until it is used."""
    own = (activations or Activations()).of_rank(build.ranks.rank)
    demand = Demand(str(build.device), free, estimate.weight_bytes, own.peak, least_activations=own.least_peak)
    demand = replace(demand, kind=settings.kind, is_lone=build.ranks.size == 1 and settings.kind != "ar")
    if is_budgeted(settings, build.device):
        demand = replace(demand, adapters=adapter_budget(settings), limit=int(settings.device_memory or 0))
        if settings.kind != "encoder":
            given = settings.kv_size or settings.request_memory
            demand = replace(demand, state=int(given or 0), shares_spare=not given)
    components = estimate.components() if estimate.components and set(degrees) != {"none"} else []
    if not components:  # an encoder stage with nothing to do has none
        return [demand]
    away = replace(demand, weights=sum(part.staying for part in components), activations=0, least_activations=0)
    away = replace(away, host_weights=sum(part.whole for part in components), host_free=host_free)
    return [
        replace(away, offload=degree, visits=[_visit(part, degree, own) for part in components])
        if degree != "none"
        else demand
        for degree in degrees
    ]


def _visit(component: Component, degree: Offload, activations: Activations) -> Visit:
    weights = component.whole if degree == "components" else component.streamed
    own = Activations(batch=activations.batch, **{component.work: getattr(activations, component.work)})
    if component.work == "decode":  # an autoencoder encodes too
        own = replace(own, decode=max(own.decode, activations.encode))
    return Visit(weights, own.peak, own.least_peak)


def least_offloading(options: Sequence[Sequence[Demand]]) -> list[Demand]:
    """Picks one of each rank's demands, which go from the least offloading to the most.

    DiT workers pick first, since their weights would travel for each step and an encoder's once for a request.
    Where nothing fits, each has the most, unless the ranks can serve as they are and the host has no room.
    """
    chosen = [own[-1] for own in options]
    for index in sorted(range(len(options)), key=lambda index: chosen[index].kind != "dit"):
        for demand in options[index]:
            chosen[index] = demand
            if loads_of(chosen)[demand.device].fits:
                break
    least = [own[0] for own in options]
    host = loads_of(chosen).get(HOST)
    if host and not host.fits and all(load.fits_tightly for load in loads_of(least).values()):
        return least
    return chosen
