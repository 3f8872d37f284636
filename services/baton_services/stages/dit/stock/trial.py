"""Finds out at start-up, by trying, whether a pipeline can be served and whether its calls can share a pass."""

import inspect
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import PIL.Image
import structlog
import torch
from torch.utils import _pytree as pytree

from baton.errors import summary, unusable
from baton_services.models.interfaces import StockModel
from baton_services.stages.dit.stock.merging import run_alone, run_merged
from baton_services.stages.dit.stock.pipeline_call import PipelineCall

log = structlog.get_logger()

_STEPS = 4  # the fewest that every scheduler takes
_PASSED = ("num_inference_steps", "generator")
# The largest error, relative to the output's standard deviation. Rounding stays below it; a mix-up of rows' timesteps
# or values does not.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}


class _Refused(Exception):
    pass


@dataclass(frozen=True)
class Findings:
    size: tuple[int, int]
    default_steps: int
    sample_bytes: int  # of what one call gives its denoiser
    merges: bool
    previews: bool


@torch.inference_mode()
def try_pipeline(model: StockModel) -> Findings:
    name = type(model.pipeline).__name__
    try:
        return _try(model)
    except _Refused as reason:
        raise unusable(f"{name} cannot be served: {reason}") from None
    except Exception as error:  # a pipeline may raise anything
        raise unusable(f"{name} cannot be served: a trial of {_STEPS} steps failed ({summary(error)})") from error


def _try(model: StockModel) -> Findings:
    default_steps = _check_arguments(model.pipeline)
    with ExitStack() as calls:
        first, replayed, other = (calls.enter_context(closing(PipelineCall(model, _STEPS, seed))) for seed in (0, 0, 1))
        if first.done:
            raise _Refused(f"it never calls its {model.denoiser_name}")
        sample = first.denoiser_call.sample
        merges = False
        while not first.done:
            # Failover needs this: the seed and the denoiser's outputs decide all that the pipeline does.
            if replayed.done or not torch.equal(first.denoiser_call.sample, replayed.denoiser_call.sample):
                raise _Refused("it draws random numbers that do not come from the request's seed")
            output = run_alone(model, first.denoiser_call)
            if len(first.computed) == _STEPS - 1:  # as far as can be from the other call's step
                merges = _merges(model, first, other, output)
            replayed.advance(pytree.tree_map_only(torch.Tensor, torch.clone, output))
            first.advance(output)
    if not isinstance(first.result, PIL.Image.Image):
        raise _Refused("what it makes is no picture")
    width, height = first.result.size
    previews = first.denoised is not None and first.denoised.shape in ((1, 1, height, width), (1, 3, height, width))
    return Findings((width, height), default_steps, sample.nbytes, merges, previews)


def _check_arguments(pipeline: Any) -> int:
    """Returns the pipeline's default for the steps."""
    parameters = inspect.signature(pipeline.__call__).parameters
    for name, parameter in parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not is_variadic:
            raise _Refused(f"it needs the argument {name}, and Baton gives only the steps and the seed")
    for name in _PASSED:
        if name not in parameters:
            raise _Refused(f"it takes no {name}")
    return int(parameters["num_inference_steps"].default)


def _merges(model: StockModel, one: PipelineCall, other: PipelineCall, alone: Any) -> bool:
    """Compares a merged pass of two calls at different steps with their own passes. `alone` is that of the first."""
    calls = [one.denoiser_call, other.denoiser_call]
    expected = pytree.tree_leaves([alone, run_alone(model, calls[1])])
    try:
        if calls[0].key != calls[1].key:
            raise ValueError("its arguments differ from step to step in more than their values")
        for merged, wanted in zip(pytree.tree_leaves(run_merged(model, calls)), expected, strict=True):
            if not (merged - wanted).abs().max() <= _TOLERANCES[model.dtype] * wanted.std():
                raise ValueError("a merged pass gives other values than separate ones")
    except Exception as error:
        log.warning("this denoiser cannot share a pass, so requests take turns", cause=summary(error))
        return False
    return True
