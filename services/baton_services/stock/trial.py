"""Finds out, on the weights, which tasks work, which calls can share a pass, and whose blocks can be skipped."""

import sys
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import PIL.Image
import structlog
import torch

from baton.errors import summary
from baton_services.stock.blocks import Plan, following
from baton_services.stock.merging import Layout, Pass, guess_layouts, run_merged
from baton_services.stock.model import Findings, StockModel, Task
from baton_services.stock.networks import NetworkCall, cloned, tensors_in
from baton_services.stock.pipeline_call import AbsentNetwork, Inputs, PipelineCall
from baton_services.stock.previews import Outputs, Preview, kind_of
from baton_services.stock.rehearsal import Rehearsal
from baton_services.stock.samples import STEPS, sample_inputs, trial_side
from baton_services.stock.steps import StepWatcher
from baton_services.stock.video import VAE, Video
from baton_services.weights.components import CONTROLNET
from baton_services.weights.pretrained import Unservable

log = structlog.get_logger()

# The largest error, relative to the output's standard deviation. Rounding stays below it; a mix-up of rows' timesteps
# or values does not.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}
_SECOND_DENOISER = "transformer_2"


class _NoPicture(Exception):
    pass


class TrialRun:
    """A trial call, and the latest pass of each structure with its output."""

    def __init__(self, model: StockModel, inputs: Inputs, seed: int, to_the_end: bool) -> None:
        self.passes: dict[Hashable, tuple[Pass, Any]] = {}
        self.steps_of: dict[str, set[int]] = defaultdict(set)  # by network
        self.preview: Preview | None = None
        outputs: Outputs = {}
        with closing(PipelineCall(model, inputs, seed)) as call:
            while (request := call.run_until(lambda own: own.is_pass)) and (to_the_end or not call.steps.taken):
                if call.steps.taken == 1 and not self.preview:
                    start = partial(PipelineCall, model, inputs, seed, None)
                    self.preview = Preview(start, call.steps.guess(), dict(outputs))
                output = call.answer(request)
                own = Pass(replace(request, args=cloned(request.args), kwargs=cloned(request.kwargs)))
                self.passes[own.structure] = own, output
                outputs[kind_of(request)] = output
                self.steps_of[request.network].add(call.steps.taken)
                call.resume(cloned(output))
            self.result, self.steps = call.result, call.steps


@torch.inference_mode()
def try_tasks(model: StockModel, rehearsal: Rehearsal, splits: bool) -> Findings:
    """Raises `AbsentNetwork` for an encoder that a pipeline runs after another network."""
    found, problem = Findings([], splits=splits), rehearsal.problem
    failures = {}
    with model.imitating():
        for task in rehearsal.tasks if rehearsal.has_run else ():
            if any((own.name, own.controlnet) == (task.name, task.controlnet) for own in found.tasks):
                continue
            try:
                found.tasks.append(_try_task(model, task, found))
            except AbsentNetwork:
                raise
            except _NoPicture:
                raise Unservable("what it makes is no picture") from None
            except Exception as error:  # a pipeline may raise anything
                problem = failures[task.controlnet] = summary(error)
                log.info("a task is left out", task=task.name, pipeline=task.sibling.name, cause=problem)
    if not found.tasks:
        return _untried(model, rehearsal, problem)
    for name in set(model.components.controlnets) - {task.controlnet for task in found.tasks}:
        cause = failures.get(name, "diffusers has no pipeline that runs the two")
        raise Unservable(f"the ControlNet {name!r} does not fit it ({cause})")
    return found


def _untried(model: StockModel, rehearsal: Rehearsal, problem: str) -> Findings:
    """A request's options may be all that the pipeline lacks. With none to give, it would fail every request."""
    if rehearsal.has_run or not any(task.sibling.options for task in rehearsal.tasks):
        raise Unservable(f"a trial of {STEPS} steps failed ({problem})")
    log.warning("the pipeline fails with its defaults, so it runs as one stage and requests take turns", cause=problem)
    return Findings(rehearsal.tasks)


def _try_task(model: StockModel, task: Task, found: Findings) -> Task:
    task = replace(task)
    whole = _run_whole(model, task)
    inputs, (width, height, frames) = sample_inputs(model, task), _size_of(whole.result, model)
    # These stop after their first step, which is as far as can be from the other's last. One asks for another step.
    steps = {"steps": STEPS + 1} if inputs.values.get("steps") == STEPS else {}
    has_second = _SECOND_DENOISER in whole.steps_of  # it takes over in later steps, so the calls must get there
    alike = TrialRun(model, sample_inputs(model, task, 1, **steps), 1, to_the_end=has_second)
    longer = TrialRun(model, sample_inputs(model, task, 2), 2, to_the_end=has_second)
    denoisers = [
        name for name, steps_of in whole.steps_of.items() if len(steps_of) > 1 or name.startswith("transformer")
    ]
    found.denoisers += [name for name in denoisers if name not in found.denoisers]
    for structure, (own, _) in whole.passes.items():
        runs = [run.passes[structure] for run in (whole, alike, longer) if structure in run.passes]
        if own.call.network in denoisers and structure not in found.layouts and (layout := _checked(model, runs)):
            found.layouts[structure] = layout
    _try_blocks(model, whole, found, width * height * frames)
    _note_scheduler(whole.steps, found)
    if not found.tasks:
        found.latent_bytes_per_pixel = whole.steps.latents.nbytes / (width * height * frames)
        with suppress(Exception):
            # A preview that passes a safety checker may still show most of a picture that does not.
            if whole.preview and not task.sibling.makes_videos and "safety_checker" not in model.networks:
                found.previews = whole.preview.draw().size == whole.result.size

    if "steps" not in inputs.values or (steps and alike.steps.planned == whole.steps.planned):
        task.fixed_steps = max(1, whole.steps.total)
    _try_pictures(model, task, (width, height))
    return task


def _run_whole(model: StockModel, task: Task) -> TrialRun:
    """Also finds out whether a video can be decoded after the call has ended."""
    if task.sibling.makes_videos:
        task.defers_decoding = True
        try:
            return TrialRun(model, sample_inputs(model, task), 0, to_the_end=True)
        except Exception as error:  # a pipeline may raise anything on the stand-in
            log.debug("the pipeline decodes its own frames", task=task.name, cause=summary(error))
            task.defers_decoding = False
    return TrialRun(model, sample_inputs(model, task), 0, to_the_end=True)


def _size_of(result: Any, model: StockModel) -> tuple[int, int, int]:
    """The width, the height and the frames."""
    if isinstance(result, PIL.Image.Image):
        return *result.size, 1
    if not isinstance(result, Video):
        raise _NoPicture
    pixels = result.pixels
    if result.decoding:
        args, kwargs = result.decoding
        pixels = tensors_in(model.networks[VAE].decode(*args, **kwargs))[0][0]
    assert pixels is not None
    return pixels.shape[3], pixels.shape[2], pixels.shape[1]


def _note_scheduler(steps: StepWatcher, found: Findings) -> None:
    if not found.tasks:
        found.scheduler, found.scales_input = steps.scheduler, True
    if not steps.taken or steps.prediction.shape != steps.sample.shape:  # as with a learned variance
        found.scheduler = None
    found.scales_input &= steps.scales_input


def _try_pictures(model: StockModel, task: Task, size: tuple[int, int]) -> None:
    side = trial_side(model, task)
    takes_size = "width" in task.sibling.arguments
    if task.name == "edit" or (task.name != "image" and not takes_size):
        calls, rows, values = _first_pass(model, sample_inputs(model, task))
    if task.name == "edit":
        with suppress(Exception):  # most that take one picture refuse two. Some take them for a batch
            more = _first_pass(model, sample_inputs(model, task, pictures=2))
            task.several_images = more[1] == rows and (more[0] > calls or more[2] > values)
    if takes_size:
        return
    if task.name != "image" and _first_pass(model, sample_inputs(model, task, side=2 * side))[2] > 2 * values:
        task.scale = max(1, size[0] // side)
    else:
        task.own_size = size


def _first_pass(model: StockModel, inputs: Inputs) -> tuple[int, int, int]:
    """The calls of any network up to the first step's last pass, and that pass's rows and its sample's values."""
    with closing(PipelineCall(model, inputs, 0)) as call:
        request: NetworkCall | None = call.run_until(lambda own: own.is_pass)
        assert request
        own = Pass(request)
        return call.calls, own.rows, sum(tensor.numel() for tensor in tensors_in(own.sample))


def _try_blocks(model: StockModel, run: TrialRun, found: Findings, pixels: int) -> None:
    """Each denoiser of each task must give its output again when its blocks' residual stands in for them."""
    if found.tasks and not found.depths:
        return
    passes = [(own, output) for own, output in run.passes.values() if own.call.network in found.denoisers]
    size = 0
    try:
        for own, output in passes:
            call = own.call
            if call.network.startswith(CONTROLNET):  # it runs whole in every step
                continue
            with following(whole := Plan(recorded=range(sys.maxsize))):
                call.function(*call.args, **call.kwargs)
            with following(first := Plan(wants_signal=True)):
                call.function(*call.args, **call.kwargs)
            if whole.count < 2 or first.signal is None or found.depths.get(call.network, whole.count) != whole.count:
                raise ValueError("it has no list of blocks that every pass runs")
            found.depths[call.network] = whole.count
            found.rows_first &= all(len(part) == own.rows for part in whole.residual.values())
            size = max(size, sum(part.nbytes // own.rows for part in whole.residual.values()))
            with following(Plan({range(whole.count): whole.residual})):
                again = call.function(*call.args, **call.kwargs)
            if not _agree(again, output, model.dtype):
                raise ValueError("a residual does not stand in for its blocks")
    except Exception as error:
        log.info("the denoiser's blocks cannot be skipped, so its only step cache is step_cache", cause=summary(error))
        found.depths = {}
    # For two guidance rows. The text's share counts as if it grew with the image, so this errs on the high side.
    per_pixel = 2 * size / pixels
    found.residual_bytes_per_pixel = max(found.residual_bytes_per_pixel, per_pixel)


def _agree(got: Any, wanted: Any, dtype: torch.dtype) -> bool:
    return all(
        own.shape == other.shape and (own - other).abs().max() <= _TOLERANCES[dtype] * other.float().std()
        for own, other in zip(tensors_in(got), tensors_in(wanted), strict=True)
    )


def _checked(model: StockModel, runs: Sequence[tuple[Pass, Any]]) -> Layout | None:
    """Returns the first layout under which a merged pass of the calls equals their own passes."""
    cause = "its calls share nothing but the network"
    for layout in guess_layouts([own for own, _ in runs]):
        group = [(own, output) for own, output in runs if own.key(layout) == runs[0][0].key(layout)]
        if len(group) < (len(runs) if layout.ragged else 2) or len(group) < 2:
            continue
        try:
            merged = run_merged([own for own, _ in group], layout)
            if not _agree(merged, [output for _, output in group], model.dtype):
                raise ValueError("a merged pass gives other values than separate ones")
            return layout
        except Exception as error:
            cause = summary(error)
    log.info("these calls cannot share a pass, so they take turns", network=runs[0][0].call.network, cause=cause)
    return None
