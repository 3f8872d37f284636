"""For each backend: what to fit, and the settings to sweep along one threshold."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Keys = dict[str, Any]
Measured = dict[str, list[float]]  # means over the prompts


@dataclass(frozen=True)
class Recipe:
    start: float  # the first threshold to try. A higher one skips more
    settings: Callable[[float], Keys]
    measuring: Keys = field(default_factory=dict)
    fit: Callable[[Measured], Keys] | None = None


def _fit_quartic(measured: Measured) -> Keys:
    """Fits TeaCache's polynomial to each step's means over the prompts."""
    return {"coefficients": np.polyfit(measured["inputs"], measured["outputs"], 4).tolist()}


RECIPES = {
    "cache_dit": Recipe(
        0.24,
        lambda threshold: {
            "residual_diff_threshold": threshold,
            "enable_taylorseer": True,
            "max_continuous_cached_steps": 6,
        },
    ),
    "tea_cache": Recipe(0.2, lambda threshold: {"rel_l1_thresh": threshold}, {"tea_calibrate": True}, _fit_quartic),
    "mag_cache": Recipe(
        0.06,
        lambda threshold: {"mag_threshold": threshold},
        {"mag_calibrate": True},
        lambda measured: {"mag_ratios": [round(ratio, 6) for ratio in measured["mag_ratios"]]},
    ),
    "sea_cache": Recipe(0.25, lambda threshold: {"sea_threshold": threshold, "sea_max_consecutive_cached": 4}),
    "step_cache": Recipe(0.004, lambda gap: {"velocity_sim_thresholds": [round(1 - gap / 2, 9), round(1 - gap, 9)]}),
}
