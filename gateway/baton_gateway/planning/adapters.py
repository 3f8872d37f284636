"""Which adapters a model offers, and which of a request's each stage applies."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from baton.errors import invalid
from baton.v1.gateway_pb2 import AdapterChoice
from baton.v1.stage_pb2 import InfoResponse

Workers = Mapping[str, Sequence[InfoResponse]]  # the ready ones, by stage
_NAMES_SHOWN = 10
_MAX_NAME = 255  # as of a file


def offered_adapters(workers: Workers) -> dict[str, str]:
    """Each adapter with its hashes. A folder's is offered once all the folders have it, so it works when listed."""
    infos = [info for own in workers.values() for info in own]
    listings = [{**info.adapter_folder.marks, **info.adapters} for info in infos]
    names = _in_all([own for own, info in zip(listings, infos, strict=True) if info.HasField("adapter_folder")])
    for own in workers.values():
        names |= _in_all([info.adapters for info in own])
    return {name: "+".join(sorted({listing[name] for listing in listings if name in listing})) for name in names}


def _in_all(listings: Sequence[Iterable[str]]) -> set[str]:
    return set(listings[0]).intersection(*listings[1:]) if listings else set()


def scales_by_stage(choices: Iterable[AdapterChoice], workers: Workers) -> dict[str, dict[str, float]]:
    """Returns each stage's scales by adapter, without zeros."""
    scales: dict[str, dict[str, float]] = {stage: {} for stage in workers}
    for choice in choices:
        if choice.stage and choice.stage not in workers:
            raise invalid("adapters.stage", f"unknown stage {choice.stage[:40]!r}; the stages are {', '.join(workers)}")
        scale = choice.scale if choice.HasField("scale") else 1
        for stage in [choice.stage] if choice.stage else workers:
            name = _find(choice.name, stage, workers[stage], is_applied=bool(scale))
            if name in scales[stage]:
                raise invalid("adapters", f"name {name!r} twice for stage {stage!r}")
            scales[stage][name] = scale
    return {stage: {name: scale for name, scale in own.items() if scale} for stage, own in scales.items()}


def _find(name: str, stage: str, infos: Sequence[InfoResponse], is_applied: bool) -> str:
    """Returns the name as the workers spell it.

    A worker with a folder is asked about any name that is to be applied, since only it can say why one is not listed.
    """
    if infos and all(name in info.adapters for info in infos):
        return name
    if infos and len(name) <= _MAX_NAME:
        name = unicodedata.normalize("NFC", name)
        if all(name in info.adapters or _may_have(info, name, is_applied) for info in infos):
            return name
    known = sorted(offered_adapters({stage: infos}))
    more = f" and {len(known) - _NAMES_SHOWN} more" if len(known) > _NAMES_SHOWN else ""
    shown = ", ".join(known[:_NAMES_SHOWN]) or "none"
    raise invalid("adapters", f"unknown adapter {name[:80]!r}; stage {stage!r} has {shown}{more}")


def _may_have(info: InfoResponse, name: str, is_applied: bool) -> bool:
    return info.HasField("adapter_folder") and (is_applied or name in info.adapter_folder.marks)
