"""A request's solver in a stock pipeline. Each call has a copy of the scheduler, which is swapped or overridden here.

A diffusion model's scheduler is swapped for another of diffusers' with the same configuration, as its users would.
A flow model keeps its own, since pipelines ask much of that class, and a `Solver` takes over its `step`.
"""

import inspect
from functools import cache, wraps
from typing import Any

import diffusers
import torch
from diffusers.schedulers.scheduling_utils import KarrasDiffusionSchedulers, SchedulerOutput
from torch import Tensor

from baton.config import choices
from baton.config.choices import FITTED, OWN
from baton_services.stages.dit.solvers import SOLVERS, SolverChoice
from baton_services.stages.dit.solvers.fitted import OTHER_SCHEDULE
from baton_services.stock.model import Findings
from baton_services.stock.notices import collected
from baton_services.stock.steps import is_flow, levels_of

_DPM = {"algorithm_type": "dpmsolver++", "solver_type": "midpoint", "solver_order": 2}
_SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "euler": ("EulerDiscreteScheduler", {}),
    "euler_ancestral": ("EulerAncestralDiscreteScheduler", {}),
    "heun": ("HeunDiscreteScheduler", {}),
    "ddim": ("DDIMScheduler", {}),
    "dpmpp_2m": ("DPMSolverMultistepScheduler", _DPM),
    "dpmpp_2m_karras": ("DPMSolverMultistepScheduler", _DPM | {"use_karras_sigmas": True}),
    "dpmpp_2m_sde": ("DPMSolverMultistepScheduler", _DPM | {"algorithm_type": "sde-dpmsolver++"}),
    "unipc": ("UniPCMultistepScheduler", {}),
    "deis": ("DEISMultistepScheduler", {}),
}
_SCALED = ("euler", "euler_ancestral", "heun")  # a pipeline must scale their latents for its network


def solvers_for(found: Findings) -> list[str]:
    scheduler, names = found.scheduler, list[str]()
    if scheduler is None:
        return [OWN]
    if is_flow(scheduler):
        is_euler = type(scheduler).__name__ == "FlowMatchEulerDiscreteScheduler" and not scheduler.config.invert_sigmas
        if is_euler or scheduler.config.get("use_flow_sigmas"):
            names = [*SOLVERS, FITTED]
    elif type(scheduler).__name__ in KarrasDiffusionSchedulers.__members__:
        names = [*(name for name in _SCHEDULERS if found.scales_input or name not in _SCALED), FITTED]
    return sorted([OWN, *names], key=choices.SOLVERS.index)


def with_solver(choice: SolverChoice, scheduler: Any) -> Any:
    """Takes one call's own copy of the scheduler."""
    name = choice.fitted.teacher if choice.fitted else choice.name
    if name != OWN and not is_flow(scheduler):
        scheduler = _swapped(scheduler, name)
    if choice.fitted or (name != OWN and is_flow(scheduler)):
        scheduler.__class__ = _overriding(type(scheduler))  # type: ignore[arg-type]
        scheduler.choice = choice
    return scheduler


def _swapped(scheduler: Any, name: str) -> Any:
    class_name, keys = _SCHEDULERS[name]
    if name == "ddim":  # its default would clip a latent model's predictions as if they were pixels
        keys = {"clip_sample": scheduler.config.get("clip_sample", False)}
    if name.startswith("dpmpp") or name == "unipc":
        keys = keys | {"final_sigmas_type": "zero"}
    swapped = getattr(diffusers, class_name).from_config(scheduler.config, **keys)
    swapped.__class__ = _tolerant(type(swapped))  # type: ignore[arg-type]
    return swapped


@cache
def _tolerant(kind: Any) -> type:
    """Some pipelines give `step` the arguments of their own scheduler, such as a generator, whatever its class."""
    taken = inspect.signature(kind.step).parameters

    @wraps(kind.step)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        return kind.step(self, *args, **{name: value for name, value in kwargs.items() if name in taken})

    return type(kind.__name__, (kind,), {"step": step})


@cache
def _overriding(kind: Any) -> type:
    """A subclass whose timesteps are the visits of its `choice`. Pipelines inspect the signatures, so those stay."""
    signature = inspect.signature(kind.step)

    @wraps(kind.set_timesteps)
    def set_timesteps(self: Any, *args: Any, **kwargs: Any) -> None:
        kind.set_timesteps(self, *args, **kwargs)
        _keep_visits(self)

    @wraps(kind.step)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.visits is None:
            return kind.step(self, *args, **kwargs)
        given = signature.bind_partial(self, *args, **{k: v for k, v in kwargs.items() if k in signature.parameters})
        _, prediction, timestep, sample, *_ = given.arguments.values()
        if kwargs.get("per_token_timesteps") is not None:
            raise ValueError("its tokens have timesteps of their own, which only its own solver takes")
        latents = _solve(self, prediction, timestep, sample)
        if is_flow(self):
            self._step_index += 1
            return SchedulerOutput(latents) if kwargs.get("return_dict", True) else (latents,)
        output = kind.step(self, *args, **kwargs)  # it keeps its place, and has the guess that a preview shows
        if isinstance(output, tuple):
            return latents, *output[1:]
        output.prev_sample = latents
        return output

    return type(kind.__name__, (kind,), {"set_timesteps": set_timesteps, "step": step})


def _keep_visits(scheduler: Any) -> None:
    fitted, steps = scheduler.choice.fitted, len(scheduler.timesteps)
    scheduler.visits = scheduler.solver = None
    if fitted and not (fitted.directions == 1 and fitted.has_levels(levels_of(scheduler))):
        if (notices := collected.get()) is not None:
            notices.append(OTHER_SCHEDULE)
        return
    scheduler.visits = visits = scheduler.choice.visits(steps)
    scheduler.timesteps = scheduler.timesteps[visits]
    if len(getattr(scheduler, "sigmas", ())) == steps + 1:
        scheduler.sigmas = scheduler.sigmas[[*visits, steps]]
    if len(visits) > steps:
        scheduler.order = 2


def _solve(scheduler: Any, prediction: Tensor, timestep: Any, sample: Tensor) -> Tensor:
    if scheduler.solver is None:
        sigmas = []  # the fitted solver reads none
        if is_flow(scheduler):
            scheduler._init_step_index(timestep)  # a strength leaves out the first steps
            sigmas = scheduler.sigmas[scheduler.step_index :].tolist()
        scheduler.solver, scheduler.passes = scheduler.choice.solver(sigmas), 0
    # Copies, since the solver keeps them and the pipeline may change its own in place.
    own_sample, own_prediction = (tensor.to(torch.float32, copy=True) for tensor in (sample, prediction))
    latents = scheduler.solver.step(scheduler.passes, own_sample, own_prediction)
    scheduler.passes += 1
    return latents.to(sample.dtype)
