"""The `Runner` for a stock pipeline."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import PIL.Image
import torch
from torch import Tensor

from baton.config.choices import FITTED, OWN
from baton.config.step_caches import backend_name
from baton.errors import invalid
from baton.v1.gateway_pb2 import ImageChunk
from baton.v1.stage_pb2 import DitInfo, DitWork, SizeChoice, VideoFormat
from baton_services.backends.lora import Scales, use_loras_by_row
from baton_services.backends.threads import run_rows_in_parallel
from baton_services.models.interfaces import Tensors
from baton_services.stages.dit.caches import config_of, new_cache
from baton_services.stages.dit.caches.base import StepCache
from baton_services.stages.dit.journal import UNSENT_PASSES
from baton_services.stages.dit.runner import pixels_of, seeds_of
from baton_services.stages.dit.solvers import SolverChoice
from baton_services.stages.dit.stock_cache import StockView
from baton_services.stages.dit.stock_image import StockImage
from baton_services.stages.dit.stock_solvers import solvers_for, with_solver
from baton_services.stages.dit.tiles import decode_within_memory
from baton_services.stages.dit.video_files import encode_video, import_av, pieces_of
from baton_services.stages.pipeline_inputs import describe_task, inputs_of
from baton_services.stock.activations import GPU_PASS_PIXELS
from baton_services.stock.blocks import Plan, following, following_together
from baton_services.stock.encoding import replaying
from baton_services.stock.merging import Layout, Pass, run_merged
from baton_services.stock.model import RECORD, StockModel
from baton_services.stock.networks import NetworkCall
from baton_services.stock.pipeline_call import HANG_SECONDS, Inputs, PipelineCall
from baton_services.stock.previews import Preview
from baton_services.stock.samples import latent_scale
from baton_services.stock.steps import StepWatcher, is_flow
from baton_services.stock.video import Video

_LATENT_COPIES = 12  # the sample, the prediction, a multistep scheduler's history, and previews on their way
_INPUT_COPIES = 10  # a picture's bytes, and its floats with and without the mask
_CALL_BYTES = 256 << 10  # a paused thread's stack, and its copy of the scheduler
_TEXT_BYTES = 16 << 20  # two guidance rows of 512 tokens from a large encoder
_WHOLE = 1 << 30  # a tile's side that no image reaches


class StockRunner:
    def __init__(self, model: StockModel, vae_tile: int | None = None, hang_seconds: float = HANG_SECONDS) -> None:
        self.model = model
        self._vae_tile, self._hang_seconds = vae_tile, hang_seconds
        if any(task.sibling.makes_videos for task in model.findings.tasks):
            import_av()

    def describe(self) -> DitInfo:
        found = self.model.findings
        has = {"stages": found.splits, "batching": bool(found.layouts), "previews": found.previews}
        tasks = [describe_task(self.model, task) for task in found.tasks]
        features = [*(name for name in has if has[name]), *found.step_caches]
        return DitInfo(features=features, tasks=tasks, solvers=solvers_for(found))

    def check(self, work: DitWork) -> None:
        if work.additional_information or work.emit_latents or work.HasField("redrawing"):
            raise invalid("work", "a stock pipeline keeps its latents to itself")
        if work.cache_backend and backend_name(work.cache_backend) not in self.model.findings.step_caches:
            raise invalid("cache_backend", f"this model's network does not allow {work.cache_backend}")
        if self._new_cache(work).row_by_row:
            raise invalid("cache_config", "independent_branches is not for a stock pipeline, which hides its branches")
        if work.previews and not self.model.findings.previews:
            raise invalid("previews", "this pipeline has none")
        found, choice = self.model.findings, SolverChoice.of(work)
        siblings = (task.sibling for task in found.tasks if task.sibling.name == work.call.pipeline)
        redraws = bool(work.call.images) and any("strength" in own.arguments for own in siblings)
        choice.check(work, solvers_for(found), redraws)
        if redraws and choice.name == "heun" and is_flow(found.scheduler):  # some would count its passes as steps
            raise invalid("solver", "heun cannot start from a picture in this pipeline")
        if work.emit_trajectory and FITTED not in solvers_for(found):
            raise invalid("outputs", "this pipeline's steps have no trajectory")

    def _new_cache(self, work: DitWork) -> StepCache[Any]:
        return new_cache(config_of(work), StockView(self.model.findings.depth))

    def image_bytes(self, work: DitWork, size: SizeChoice, rows: int) -> int:
        found, kept = self.model.findings, self._new_cache(work).residuals_kept
        residuals = (kept + 1) * found.residual_bytes_per_pixel if kept else 0  # and those of the step under way
        copies = _LATENT_COPIES + 2 * SolverChoice.of(work).latent_copies  # in float32
        if work.sends_journal:
            copies += 2 * UNSENT_PASSES
        latents = int((copies * found.latent_bytes_per_pixel + residuals) * pixels_of(size))
        pictures = sum(len(pixels.data) for pixels in (*work.call.images, *work.call.control))
        return _CALL_BYTES + latents + _INPUT_COPIES * pictures + (_TEXT_BYTES if self.model.encoders else 0)

    def batch_key(self, size: SizeChoice) -> Hashable:
        return size.width, size.height, size.frames

    def start(self, work: DitWork, size: SizeChoice, rows: Sequence[Tensors], scales: Scales) -> list[StockImage]:
        inputs = inputs_of(work.call, self.model, scales)
        if (choice := SolverChoice.of(work)).name != OWN:
            inputs = replace(inputs, with_solver=partial(with_solver, choice))
        record = rows[0][RECORD].numpy().tobytes() if RECORD in rows[0] else None
        images = []
        with ExitStack() as on_failure:
            for seed in seeds_of(work):
                start = partial(self._start_call, inputs, record, seed)
                images.append(StockImage(start, work, size))
                on_failure.callback(images[-1].close)
                images[-1].begin()
            on_failure.pop_all()
        return images

    def _start_call(self, inputs: Inputs, record: bytes | None, seed: int, steps: StepWatcher) -> PipelineCall:
        tape, notices = replaying(self.model, record) if record else (None, [])
        call = PipelineCall(self.model, inputs, seed, tape, steps, notices)
        call.is_for_caller = True
        scale = latent_scale(self.model.pipeline(inputs.sibling.kind, inputs.controlnets))
        call.decode = partial(_decode, tile=(self._vae_tile or _WHOLE) // scale, scale=scale)
        call.hang_seconds = self._hang_seconds
        return call

    def predict(self, states: Sequence[StockImage]) -> list[Any]:
        """Runs one pass for each group of calls that can be merged.

        It never raises, since a network may have changed a request's own cache, and so cannot run for it again.
        """
        waiting = {state: request for state in states if (request := state.request) and self._may_merge(state)}
        groups: dict[tuple[Hashable, Layout | None], dict[StockImage, Pass]] = defaultdict(dict)
        outputs: dict[StockImage, Any] = {}
        for state, request in waiting.items():
            own = Pass(request) if len(waiting) > 1 and self.model.findings.layouts else None
            if own and (layout := self.model.findings.layouts.get(own.structure)):
                groups[(own.key(layout), _plan_key(state.plan, own)), layout][state] = own
        for (_, layout), group in groups.items():
            assert layout
            for passes in self._within_a_pass(group):
                if len(passes) > 1:
                    outputs |= self._run_together(passes, layout)
        return [outputs[state] if state in outputs else _run_alone(state) for state in states]

    def _may_merge(self, state: StockImage) -> bool:
        return self.model.findings.rows_first if state.plan else not state.will_skip

    def _within_a_pass(self, group: dict[StockImage, Pass]) -> list[dict[StockImage, Pass]]:
        passes: list[dict[StockImage, Pass]] = []
        room = 0
        for state, own in group.items():
            pixels = own.rows * state.pixels if self.model.device.type != "cpu" else 0
            if pixels > room or not passes:
                passes.append({})
                room = GPU_PASS_PIXELS
            passes[-1][state] = own
            room -= pixels
        return passes

    def _run_together(self, group: dict[StockImage, Pass], layout: Layout) -> dict[StockImage, Any]:
        """On a CPU, the threads take equal shares of the calls if they can, which beats sharing each operation.

        A share that fails gets no outputs, so its calls then run alone.
        """
        states, outputs = list(group), dict[StockImage, Any]()

        def run_share(indexes: list[int]) -> None:
            share = [states[index] for index in indexes]
            if len(share) == 1:
                outputs[share[0]] = _run_alone(share[0])
                return
            passes = [group[state] for state in share]
            plans, rows = [state.plan for state in share if state.plan], [own.rows for own in passes]
            with suppress(Exception), use_loras_by_row([passes[0].call.scales]):
                with following_together(plans, rows):
                    merged = run_merged(passes, layout)
                outputs.update(zip(share, merged, strict=True))

        indexes = list(range(len(states)))
        if len(states) % torch.get_num_threads():
            run_share(indexes)
        else:
            run_rows_in_parallel(run_share, indexes, self.model.device)
        return outputs

    def video_file(self, video: Video, wanted: VideoFormat, on_frame: Callable[[], None]) -> ImageChunk:
        task = self.model.findings.tasks[0]
        scale = latent_scale(self.model.pipeline(task.sibling.kind, task.controlnets))
        pieces = pieces_of(video, self.model, self._vae_tile and self._vae_tile // scale, scale)
        return encode_video(video, pieces, wanted, on_frame)

    def decode(self, result: PIL.Image.Image | Preview) -> PIL.Image.Image:
        return result.draw() if isinstance(result, Preview) else result


def _plan_key(plan: Plan | None, own: Pass) -> Hashable:
    """Passes with plans must skip the same blocks. Their texts get no padding, which a residual would keep."""
    return plan and (tuple(plan.skipped), plan.recorded, max(own.text_lengths, default=0))


def _run_alone(state: StockImage) -> Any:
    if not state.request:
        return None
    if state.cache and state.will_skip and not state.plan:
        return state.cache.output
    try:
        with following(state.plan):
            return state.call.answer(state.request)
    except Exception as error:
        return error


def _decode(call: NetworkCall, tile: int, scale: int) -> Any:
    """Runs an autoencoder's `decode`, in tiles if the image is larger than one or if memory runs out."""
    if not (call.args and isinstance(call.args[0], Tensor) and call.args[0].ndim > 3 and len(call.args[0]) == 1):
        return call.function(*call.args, **call.kwargs)
    outputs: list[Any] = []

    def decode_tile(latents: Tensor) -> Tensor:
        outputs[:] = [call.function(latents, *call.args[1:], **call.kwargs)]
        return outputs[0] if isinstance(outputs[0], Tensor) else outputs[0][0]

    pixels = decode_within_memory(decode_tile, call.args[0][0], tile, scale)[None]
    if isinstance(outputs[0], Tensor):
        return pixels
    if isinstance(outputs[0], tuple):
        return pixels, *outputs[0][1:]
    outputs[0][next(iter(outputs[0].keys()))] = pixels
    return outputs[0]
