"""Finds out, with no weights, which classes may do each task and whether the pipeline splits into stages.

Every network is hollow, and each call stops at its first network that is no encoder. Both stages' workers and
`--dry-run` do this, and so come to the same answer without asking each other.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from baton.errors import summary
from baton_services.stock.encoding import encode, replaying
from baton_services.stock.model import StockModel, Task
from baton_services.stock.networks import tensors_in
from baton_services.stock.pipeline_call import PipelineCall
from baton_services.stock.samples import sample_inputs
from baton_services.stock.siblings import TASK_FIELDS, in_order_for
from baton_services.weights.pretrained import Unservable


@dataclass
class Rehearsal:
    tasks: list[Task] = field(default_factory=list)  # several classes for one task are in the order of preference
    has_run: bool = True  # False when no call got through, and the tasks are told from the arguments alone
    problem: str = ""  # why none did
    why_one_stage: str = ""  # empty when it splits


@torch.inference_mode()
def rehearse(model: StockModel, may_split: bool) -> Rehearsal:
    found = Rehearsal(why_one_stage="" if may_split and model.encoders else "it has no text encoder")
    candidates = [_with_sample_options(task) for task in _candidates(model)]
    if not candidates:
        raise Unservable(summary(model.problems[0]) if model.problems else "it takes none of a request's fields")
    for task in candidates:
        try:
            _reach_denoiser(model, task)
            found.tasks.append(task)
        except Exception as error:  # a pipeline may raise anything, and most do so for a task that is not theirs
            if task.sibling.kind is model.components.kind:  # its last task is the one with the most inputs
                found.problem = summary(error)
    if not found.tasks:
        own = [task for task in candidates if _is_plainly_for(task)]
        return Rehearsal(own, has_run=False, problem=found.problem, why_one_stage="its trial failed")
    for task in found.tasks:
        found.why_one_stage = found.why_one_stage or _why_one_stage(model, task)
    return found


def _candidates(model: StockModel) -> Iterator[Task]:
    for controlnet in ("", *model.components.controlnets):
        siblings = model.siblings(controlled=bool(controlnet))
        for name in TASK_FIELDS:
            yield from (Task(name, controlnet, sibling) for sibling in in_order_for(name, siblings))


def _is_plainly_for(task: Task) -> bool:
    """Without a trial, a class that takes a mask or a strength is taken to need it."""
    arguments = task.sibling.arguments
    return task.name == "inpaint" or (
        "mask" not in arguments and (task.name == "redraw" or "strength" not in arguments)
    )


def _with_sample_options(task: Task) -> Task:
    options = task.sibling.options
    samples: dict[str, Any] = {name: option.sample for name, option in options.items() if option.parameter.is_required}
    if "use_resolution_binning" in options:  # it would make a small trial large
        samples["use_resolution_binning"] = False
    if task.controlnet and "control_mode" in options:  # a ControlNet with several modes needs one, and others ignore it
        samples["control_mode"] = options["control_mode"].sample
    return replace(task, trial_options=samples)


def _reach_denoiser(model: StockModel, task: Task) -> None:
    with model.imitating(), closing(PipelineCall(model, sample_inputs(model, task), 0)) as call:
        if not call.run_until(lambda request: request.network not in model.encoders):
            raise ValueError("it never calls a denoiser")


def _why_one_stage(model: StockModel, task: Task) -> str:
    """Records a call and replays it with no encoder. Both must then ask the same of the next network."""
    inputs = sample_inputs(model, task)
    try:
        with model.imitating():
            encoded = encode(model, inputs, 0)
        tape, _ = replaying(model, encoded.record)
        if not tape.entries:
            return "it runs another network before its encoders"
        if not all(tensor.isfinite().all() for tensor in tensors_in(tape.entries)):
            return "it reads other networks' weights as it encodes"
        with closing(PipelineCall(model, inputs, 0, tape)) as call:
            replayed = call.run_until(lambda request: request.network not in model.encoders)
            assert replayed and encoded.next_call
            wanted, got = (tensors_in([own.args, own.kwargs]) for own in (encoded.next_call, replayed))
            torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True, msg="a replay takes another course")
    except Exception as error:
        return summary(error).partition("; serve")[0].partition(": ")[2]
    return ""
