"""The solvers' names, and a fitted solver's weights. docs/solvers.md explains them; they run in the DiT worker."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, model_validator

from baton.config.choices import OWN, SOLVERS
from baton.errors import describe_errors, invalid

MAX_PASSES = 32  # of a fitted solver

_SPELLINGS = {name.replace("_", ""): name for name in SOLVERS} | {"": OWN, "default": OWN, "eulera": "euler_ancestral"}
_SPELLINGS |= dict.fromkeys(("dpmpp", "dpmsolver", "dpmsolverpp"), "dpmpp_2m")
_LEVEL_ROUNDING = 1e-3


def solver_name(given: str) -> str:
    """Returns the solver's canonical name. It also reads ComfyUI's and A1111's, and diffusers' class names."""
    letters = re.sub(r"[\s_-]|discrete|multistep|scheduler|flowmatch", "", given.lower().replace("+", "p"))
    if letters not in _SPELLINGS:
        raise invalid("solver", f"unknown solver {given[:40]!r}; the solvers are {', '.join(SOLVERS)}")
    return _SPELLINGS[letters]


class FittedConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    teacher: str = OWN  # the solver whose schedule `steps` counts in
    steps: Annotated[list[NonNegativeInt], Field(min_length=1, max_length=MAX_PASSES)]  # those that have a pass
    levels: list[float]  # their noise levels
    # For each pass, the next latents: a weight for the first noise, then `directions` weights for each pass so far.
    weights: list[list[float]]

    @property
    def directions(self) -> int:
        """1 is a pass's guided prediction. 2 adds the difference between its guidance rows."""
        return len(self.weights[0]) - 1 if self.weights else 1

    def has_levels(self, levels: list[float]) -> bool:
        """Whether the weights were fitted on this schedule, which in some models changes with the size."""
        pairs = zip(self.steps, self.levels, strict=True)
        return all(step < len(levels) and abs(levels[step] - level) < _LEVEL_ROUNDING for step, level in pairs)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.teacher not in (OWN, "ddim"):
            raise ValueError("teacher must be own or ddim")
        if self.steps[0] or any(a >= b for a, b in pairwise(self.steps)):
            raise ValueError("steps must rise from 0")
        if len(self.levels) != len(self.steps) or len(self.weights) > len(self.steps):
            raise ValueError("each of the steps needs one level and one list of weights")
        lengths = [1 + self.directions * passes for passes in range(1, len(self.weights) + 1)]
        if self.directions not in (1, 2) or list(map(len, self.weights)) != lengths:
            raise ValueError("each list of weights needs one for the noise, and one or two for each pass so far")
        return self


def parse_fitted(keys: Mapping[str, Any], may_be_partial: bool = False) -> FittedConfig:
    """A calibration runs a solver whose later passes have no weights yet."""
    try:
        config = FittedConfig.model_validate(keys)
    except ValidationError as error:
        raise invalid("solver_config", describe_errors(error)) from error
    if len(config.weights) < len(config.steps) and not may_be_partial:
        raise invalid("solver_config", f"has weights for {len(config.weights)} of its {len(config.steps)} steps")
    return config
