"""Solvers: how an image's latents move, given the model's prediction. Each has a file of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.config.choices import FITTED, OWN
from baton.config.solvers import FittedConfig, parse_fitted
from baton.config.step_caches import read_struct
from baton.errors import invalid
from baton.v1.stage_pb2 import DitWork
from baton_services.stages.dit.solvers.base import Solver
from baton_services.stages.dit.solvers.euler import Euler
from baton_services.stages.dit.solvers.fitted import Fitted
from baton_services.stages.dit.solvers.heun import Heun
from baton_services.stages.dit.solvers.multistep import DpmSolver, UniPc

# For flow matching, where DDIM's update is Euler's.
SOLVERS: dict[str, type[Solver]] = {"euler": Euler, "heun": Heun, "ddim": Euler, "dpmpp_2m": DpmSolver, "unipc": UniPc}

_MULTISTEP_COPIES = 4


@dataclass(frozen=True)
class SolverChoice:
    """A request's solver."""

    name: str = OWN
    fitted: FittedConfig | None = None

    @classmethod
    def of(cls, work: DitWork) -> "SolverChoice":
        if work.solver != FITTED:
            return cls(work.solver or OWN)
        return cls(FITTED, parse_fitted(read_struct(work.solver_config), may_be_partial=work.emit_trajectory))

    def check(self, work: DitWork, allowed: Sequence[str], redraws: bool) -> None:
        for name in (self.name, self.fitted.teacher if self.fitted else OWN):
            if name not in allowed:
                raise invalid("solver", f"{name[:40]} does not fit this model; its solvers are {', '.join(allowed)}")
        if self.fitted and (redraws or work.cache_backend):
            raise invalid("solver", "fitted starts from noise alone, and takes no step cache")

    @property
    def latent_copies(self) -> int:
        """The tensors of the latents' size that it keeps."""
        if self.fitted:
            return 1 + self.fitted.directions * len(self.fitted.steps)
        return 0 if self.name == OWN else _MULTISTEP_COPIES

    def visits(self, steps: int) -> list[int]:
        return self.fitted.steps if self.fitted else SOLVERS[self.name].visits(steps)

    def solver(self, sigmas: list[float]) -> Solver:
        """`sigmas` has the noise level of each of the `visits`, and then 0."""
        return Fitted(sigmas, self.fitted) if self.fitted else SOLVERS[self.name](sigmas)


def shares_by_step(visits: Sequence[int], shares: Sequence[float], steps: int) -> list[float]:
    """Turns the passes so far into the steps that they have ended, each with the share of the model that ran in it.

    A step that no pass visits has 0. Of two passes at one level, the second counts.
    """
    ended = visits[len(shares)] if len(shares) < len(visits) else steps
    by_step = dict(zip(visits, shares, strict=False))
    return [by_step.get(step, 0) for step in range(ended)]
