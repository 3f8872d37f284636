"""How a request's strength shortens its schedule. The gateway and the DiT stage count with the same code."""

from baton.errors import invalid


def first_step(steps: int, strength: float) -> int:
    """The index of the first step that runs. It is rounded down, as in diffusers' flow-matching pipelines."""
    first = int(steps - min(steps * strength, steps))
    if first >= steps:
        raise invalid("strength", f"is {strength}, which leaves none of the {steps} steps to run")
    return first
