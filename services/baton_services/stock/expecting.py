"""What the trial on the weights can be expected to find, for `--dry-run`, from passes on the meta device."""

from contextlib import closing
from typing import Any

import torch

from baton_services.stock.activations import run_on_meta
from baton_services.stock.blocks import stacks_of
from baton_services.stock.merging import Layout, Pass
from baton_services.stock.model import Findings, StockModel, Task
from baton_services.stock.pipeline_call import PipelineCall
from baton_services.stock.rehearsal import Rehearsal
from baton_services.stock.samples import sample_inputs
from baton_services.weights.build import cast_on_meta


@torch.inference_mode()
def expected_findings(model: StockModel, rehearsal: Rehearsal, splits: bool) -> Findings:
    """`model` is hollow."""
    if not rehearsal.has_run:
        return Findings(rehearsal.tasks)
    found, on_meta = Findings([], splits=splits, previews=not rehearsal.tasks[0].sibling.makes_videos), dict[str, Any]()
    passes: list[Pass] = []
    failed = [task for task in rehearsal.tasks if not _takes_a_step(model, task, on_meta, passes, found)]
    # Where every task fails, the cause is the meta device.
    working = {task.controlnet for task in rehearsal.tasks if task not in failed}
    for task in rehearsal.tasks:
        is_known = any((own.name, own.controlnet) == (task.name, task.controlnet) for own in found.tasks)
        if not is_known and not (task in failed and task.controlnet in working):
            found.tasks.append(task)
    for own in passes:
        _note(own, model, found)
    return found


def _takes_a_step(model: StockModel, task: Task, on_meta: dict[str, Any], passes: list[Pass], found: Findings) -> bool:
    """Adds its passes to `passes`, and its scheduler to `found`."""
    try:
        with model.imitating(), closing(PipelineCall(model, sample_inputs(model, task), 0)) as call:
            request = call.run_until(lambda own: own.network not in model.encoders)
            while request and not call.steps.taken and request.method != "decode":
                if request.network not in on_meta:
                    on_meta[request.network] = model.components.without_weights(request.network)
                    cast_on_meta(on_meta[request.network], model.dtype)
                if request.is_pass:
                    passes.append(Pass(request))
                    found.scheduler, found.scales_input = call.steps.scheduler, call.steps.scales_input
                call.resume(run_on_meta(on_meta[request.network], request, model.dtype)[0])
                request = call.run_until(lambda _: True)
    except Exception as error:  # a pipeline may raise anything
        return "meta" in str(error).lower()  # it only needs real values
    return True


def _note(own: Pass, model: StockModel, found: Findings) -> None:
    name = own.call.network
    found.denoisers.append(name)
    if not own.has_own_objects:
        found.layouts[own.structure] = Layout(frozenset(), ragged=False)
    stacks = stacks_of(model.networks[name]).values()
    if stacks and "transformer" in name:  # a UNet's blocks change their shapes
        found.depths[name] = sum(map(len, stacks))
