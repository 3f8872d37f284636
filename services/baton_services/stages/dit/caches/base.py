"""What the denoise loop asks of a step cache.

One object serves the guidance rows of one image that decide together. Its tensors have those rows in front, so each
branch has its own state. It lives as long as its image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, TypeVar

from torch import Tensor

from baton_services.models.interfaces import Condition, DitModel

Config = TypeVar("Config")


class Reuses(Enum):
    NOTHING = auto()
    RESIDUAL = auto()  # of the blocks between `head` and `tail`: float32 [rows, tokens, width]
    PREDICTION = auto()  # [rows, *latent shape]; no part of the model runs


@dataclass(frozen=True)
class Step:
    index: int
    total: int
    sigma: float
    guidance: float
    latents: Tensor  # [channels, *grid]
    time: float = 0


def relative_change(new: Tensor, old: Tensor, epsilon: float) -> float:
    """The largest among the rows. NaN is less than no threshold, so it means that the step is computed."""
    new, old = new.float().flatten(1), old.float().flatten(1)
    return float(((new - old).abs().mean(1) / (old.abs().mean(1) + epsilon)).max())


class StepCache(Generic[Config]):
    """By itself, it computes every step."""

    reuses = Reuses.NOTHING
    head = tail = 0  # blocks at each end that always run
    residuals_kept = 0  # the most, for admission
    row_by_row = False  # each guidance row gets an object of its own

    def __init__(self, config: Config, model: DitModel, conditions: Sequence[Condition] = ()) -> None:
        self.conditions = conditions
        self.config = config
        self.model = model
        self.measured: dict[str, list[float]] = {}
        self.skipped_in_a_row = 0
        self.setup()

    def setup(self) -> None:
        pass

    def image_part(self, residual: Tensor) -> Tensor:
        return residual[:, max(row.leading for row in self.conditions) :]

    def skips(self, step: Step) -> bool | None:
        """Called once before each step. None leaves it to `is_close`."""
        return False

    def is_close(self, probe: Tensor) -> bool:
        """`probe` is the head's residual on the image's tokens. A pass may be retried, so this changes nothing."""
        raise NotImplementedError

    def reuse(self, step: Step) -> Tensor:
        """Stands in for what the step skips. It changes nothing either."""
        raise NotImplementedError

    def store(self, step: Step, value: Tensor, probe: Tensor | None) -> None:
        """Called after a computed step, with what `reuses` names."""
