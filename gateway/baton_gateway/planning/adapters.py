"""Which of a request's adapters each stage applies."""

from collections.abc import Iterable, Mapping

from baton.errors import invalid
from baton.v1.gateway_pb2 import AdapterChoice


def scales_by_stage(choices: Iterable[AdapterChoice], held: Mapping[str, set[str]]) -> dict[str, dict[str, float]]:
    """Returns each stage's scales by adapter, without zeros. `held` names the adapters that each stage has loaded."""
    scales: dict[str, dict[str, float]] = {stage: {} for stage in held}
    for choice in choices:
        if choice.stage and choice.stage not in held:
            raise invalid("adapters.stage", f"unknown stage {choice.stage[:40]!r}; the stages are {', '.join(held)}")
        for stage in [choice.stage] if choice.stage else held:
            if choice.name not in held[stage]:
                known = ", ".join(sorted(held[stage])) or "none"
                raise invalid("adapters", f"unknown adapter {choice.name[:80]!r}; stage {stage!r} has {known}")
            if choice.name in scales[stage]:
                raise invalid("adapters", f"name {choice.name!r} twice for stage {stage!r}")
            scales[stage][choice.name] = choice.scale if choice.HasField("scale") else 1
    return {stage: {name: scale for name, scale in own.items() if scale} for stage, own in scales.items()}
