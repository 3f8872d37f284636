"""What the denoise loop asks of a step cache.

One object serves the guidance rows of one image that decide together. Its tensors have those rows in front, so each
branch has its own state. It lives as long as its image.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

Config = TypeVar("Config")

# Takes the place of a residual that was lost with its worker. If a step ever reused it, the request would fail.
LOST = torch.tensor(torch.nan, device="cpu")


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
    time: float
    left_out: int = 0  # the schedule's first steps that a strength leaves out. `index` and `total` do not count them


class Network(Protocol):
    """The network, as the cache of one image sees it."""

    @property
    def depth(self) -> int: ...

    @property
    def signal_uses_latents(self) -> bool: ...

    def signal(self, step: Step) -> Tensor:
        """What TeaCache watches: the first block's modulated input, or the timestep's embedding."""

    def guide(self, velocities: Sequence[Tensor], guidance: float) -> Tensor: ...

    def image_part(self, residual: Tensor) -> Tensor:
        """[rows, the image's tokens, width]"""


def relative_change(new: Tensor, old: Tensor, epsilon: float) -> float:
    """The relative L1 change of the row that changed most. NaN is below no threshold, so it makes the step run."""
    new, old = new.float().flatten(1), old.float().flatten(1)
    return float(((new - old).abs().mean(1) / (old.abs().mean(1) + epsilon)).max())


class StepCache(Generic[Config]):
    """The base class, which skips nothing."""

    reuses = Reuses.NOTHING
    head = tail = 0  # blocks at each end that always run
    residuals_kept = 0  # the most that it holds at once, for the memory estimate
    remembers = 1  # the last computed steps that its stand-in is made from
    needs_signal = False  # it asks the network for its `signal`
    row_by_row = False  # each guidance row gets an object of its own

    def __init__(self, config: Config, model: Network) -> None:
        self.config = config
        self.model = model
        self.measured: dict[str, list[float]] = {}
        self.skipped_in_a_row = 0
        self.setup()

    def setup(self) -> None:
        pass

    def steps_to_refill(self, shares: Mapping[int, float]) -> set[int]:
        """A journal has no residuals. These of its steps run again, and the cache is then as it was.

        `shares` has the fraction of the blocks that ran in each of the journal's steps.
        """
        if self.reuses is not Reuses.RESIDUAL:
            return set()
        computed = [step for step, share in shares.items() if share == 1]
        return set(computed if self.measured else computed[-self.remembers :])

    def skips(self, step: Step) -> bool | None:
        """Says whether to skip the step; None leaves that to `is_close`. Called once before each step."""
        return False

    def is_close(self, probe: Tensor) -> bool:
        """Says whether to skip, from `probe`: the head blocks' residual on the image's tokens.

        It must change nothing, since a pass may be retried.
        """
        raise NotImplementedError

    def reuse(self, step: Step) -> Tensor:
        """Returns the stand-in for what the step skips. Like `is_close`, it must change nothing."""
        raise NotImplementedError

    def store(self, step: Step, value: Tensor, probe: Tensor | None) -> None:
        """Called after a computed step, with what `reuses` names."""
