"""Requests for a stock pipeline. Its DiT workers report each task's class of diffusers, and what that takes."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

from baton.config.checkpoint import Checkpoint
from baton.config.limits import PROMPT_FIELDS
from baton.config.options import names_in
from baton.config.pipeline_tasks import VIDEO_TASKS, controlnets_of, makes_videos, public_name, task_names
from baton.config.step_caches import read_struct
from baton.config.topology import VAE_BRIDGE, Pipeline
from baton.errors import invalid
from baton.v1.stage_pb2 import DitInfo, DitWork, EncoderWork, PipelineCall, PipelineTask, Prompt, SizeChoice
from baton_gateway.planning.edits import PictureReader, Pictures, as_tensor, task_of
from baton_gateway.planning.families import BasePrompter, NoTrueCfg, StageWork, Work
from baton_gateway.planning.families.stock_options import checked_options
from baton_gateway.planning.families.stock_sizes import Sizes, sizes_for
from baton_gateway.planning.families.stock_texts import Texts
from baton_gateway.planning.families.stock_video import format_for, frames_for
from baton_gateway.planning.request import Request

_VALUES = ("prompt", "negative_prompt", "steps", "guidance", "true_cfg_scale", "strength", "control_scale")
_ALWAYS_TAKEN = ["seed", "steps", "n", "size", "format", "quality", "previews", "cache_backend", "cache_config"]
_ALWAYS_TAKEN += ["preset", "solver"]
# The gateway acts on these itself, or has let through only a value that asks for nothing.
_SETTLED = ["model", "adapters", "mode", "temperature", "images", "keep_unmasked", "options", *names_in("routing")]
_SETTLED += ["solver_config", "fps"]
_SCHEDULES = ("sigmas", "timesteps")  # options that take the place of the steps
# Options that may multiply a request's cost.
_COSTS = re.compile("resolution|area|size|height|width|layers|steps|frames|seconds")


class Prompter(BasePrompter):
    def __init__(self, checkpoint: Checkpoint, pipeline: Pipeline) -> None:
        self.tasks = []
        self._pipeline = pipeline
        self._texts = Texts(checkpoint)
        self._pictures = PictureReader()

    def tasks_with(self, dit: DitInfo) -> list[str]:
        return task_names(dit.tasks)

    def sizes_with(self, dit: DitInfo) -> Sequence[tuple[int, int]]:
        fixed = [task for task in dit.tasks if not ({"size", "images"} & set(task.fields))]
        return [(task.size.width, task.size.height) for task in fixed]

    def guidance_scales(self, request: Request) -> tuple[float | None, ...]:
        assert request.dit_info
        task = request.dit_info.tasks[0]
        has_one_scale = task.guidance_is_true_cfg or "true_cfg_scale" not in task.fields
        default = task.negative_scale if has_one_scale else None
        return default if request.guidance is None else request.guidance, request.true_cfg_scale

    def work(self, request: Request) -> Work:
        info = request.dit_info
        assert info
        task = _choose_task(request, info.tasks)
        notices = _check_fields(request, task)
        options = checked_options(_struct(request, "options"), task, self._texts.escape)
        values = self._values(request, task, options, notices)
        pictures = self._pictures.read(request)
        overlay = pictures.overlay(request)
        sizes = sizes_for(request.size, task, pictures, keeps_input=overlay is not None)
        video = format_for(request, task) if task.frame_multiple else None
        if video:
            values["frames"] = frames_for(request, task, math.prod(sizes.drawn), notices)
            values |= {"fps": video.fps} if "fps" in task.fields else {}
        call = _call(request, task, values, options, pictures, sizes)
        dit = DitWork(
            sizes=[SizeChoice(width=sizes.drawn[0], height=sizes.drawn[1], frames=values.get("frames"))],
            video=video,
            steps=values.get("steps") or task.steps,
            seed=request.seed,
            call=call,
            overlay=overlay,
            **request.output,
        )
        if dit.previews and "previews" not in info.features:
            dit.previews = 0
            notices.append("This model's unfinished pictures cannot be shown, so there are no previews.")
        texts: list[str] = [name for name in ("prompt", "negative_prompt") if name in values]
        ids = {name: self._texts.ids(name, values[name]) for name in texts}
        notices += self._truncation_notices(ids, options.get("max_sequence_length") or task.text_tokens)
        prompt = Prompt(ids=ids.get("prompt"), cache_salt=request.cache_salt)
        *encoders, last = (stage for stage in self._pipeline.chain if stage.bridge != VAE_BRIDGE)
        decoders = {stage.id: video for stage in self._pipeline.chain if stage.bridge == VAE_BRIDGE and video}
        stages: dict[str, StageWork] = {}
        if "stages" in info.features:
            stages = {stage.id: EncoderWork(prompt=prompt, call=call, seed=request.seed) for stage in encoders}
        return Work(
            stages=stages | {last.id: dit} | decoders,
            prompt_tokens=len(prompt.ids),
            unpadded_negative=len(ids.get("negative_prompt", ())),
            notices=(*notices, *pictures.notices, *sizes.notices),
            costly_option=next((name for name in options if _COSTS.search(name) and name not in _SCHEDULES), None),
        )

    def _values(
        self, request: Request, task: PipelineTask, options: dict[str, Any], notices: list[str]
    ) -> dict[str, Any]:
        """The request's texts and numbers, by field. What it leaves out keeps the pipeline's default."""
        given = request.options | {"steps": request.steps, "true_cfg_scale": request.true_cfg_scale}
        values = {name: given[name] for name in _VALUES if name in task.fields and given.get(name) is not None}
        if "prompt" in task.fields:
            values.setdefault("prompt", "")
        if schedule := next((name for name in _SCHEDULES if options.get(name)), None):
            if values.get("steps", len(options[schedule])) != len(options[schedule]):
                raise invalid("steps", f"is {values['steps']}, and the {schedule} make {len(options[schedule])}")
            values["steps"] = len(options[schedule])
        elif task.fixed_steps and request.steps not in (None, task.steps):
            values.pop("steps", None)
            notices.append(f"This model always takes {task.steps} steps.")
        if task.name == "redraw" and "strength" not in values:
            notices.append("This model draws the picture again at its default strength; give strength to choose.")
        _settle_guidance(values, task, notices)
        return values | {name: self._texts.escape(name, text) for name, text in values.items() if isinstance(text, str)}

    def _truncation_notices(self, ids: dict[str, list[int]], longest: int) -> list[str]:
        limit = longest or self._texts.context_tokens
        cut = {name: len(own) for name, own in ids.items() if len(own) > limit > 0}
        return [f"The {name} has {count} tokens, and this model is made for {limit}." for name, count in cut.items()]


def _struct(request: Request, field: str) -> dict[str, Any]:
    return read_struct(request.options[field]) if field in request.options else {}


def _choose_task(request: Request, tasks: Sequence[PipelineTask]) -> PipelineTask:
    wanted, loaded = sorted(request.options.get("control", ())), controlnets_of(tasks)
    if unknown := [name for name in wanted if name not in loaded]:
        known = f"it has {', '.join(loaded)}" if loaded else "serve it with --controlnet NAME=SOURCE"
        raise invalid("control", f"this model has no ControlNet {unknown[0][:64]!r}; {known}")
    fitting = {task.name: task for task in tasks if task.controlnet == next(iter(wanted), "")}
    name, field = task_of(request, list(fitting))
    if name in fitting:
        if len(request.images) > 1 and not fitting[name].several_images:
            raise invalid("images", f"has {len(request.images)} pictures, and this model takes one")
        return fitting[name]
    names = [public_name(task) for task in fitting.values()] or task_names(tasks)
    own = f"its tasks {'with that ControlNet ' if wanted else ''}are {', '.join(names)}"
    if not fitting:
        raise invalid("control", f"is missing; {own}")
    if name == "image":
        raise invalid("images", f"is missing, and this model draws only from a picture; {own}")
    if set(fitting) == {"inpaint"}:
        raise invalid("mask", f"is missing, and this model draws only within one; {own}")
    name = VIDEO_TASKS.get(name, name) if makes_videos(names) else name
    raise invalid(field, f"this model does not do the task {name}; {own}")


def _check_fields(request: Request, task: PipelineTask) -> list[str]:
    """Refuses any option that the pipeline would ignore. Returns notices."""
    notices, taken = [], list(dict.fromkeys([*task.fields, *_ALWAYS_TAKEN]))
    for name, value in request.options.items():
        if name in taken or name in _SETTLED:
            continue
        if name == "outputs" and list(value) == ["trajectory"]:
            continue
        if name in ("prompt", "negative_prompt") and not value.strip():
            continue
        if name == "true_cfg_scale":
            if request.true_cfg_scale is not None:
                raise NoTrueCfg
        elif name == "prompt" and request.template.lenient:  # OpenAI's clients must send one
            notices.append("This model takes no prompt, so the prompt has no effect.")
        elif name in PROMPT_FIELDS:
            raise invalid(name, f"this model takes {'only a plain' if 'prompt' in taken else 'no'} prompt")
        else:
            raise invalid(name, f"this model has no use for it; it takes {', '.join(taken)}")
    return notices


def _settle_guidance(values: dict[str, Any], task: PipelineTask, notices: list[str]) -> None:
    """Real guidance needs both a scale above 1 and a negative prompt, and a pipeline skips it if either is missing."""
    if task.guidance_is_true_cfg and "guidance" in values:
        guidance = values.pop("guidance")
        if values.setdefault("true_cfg_scale", guidance) != guidance:
            raise invalid("true_cfg_scale", "is the same as guidance for this model; give one of them")
    if values.get("true_cfg_scale", 0) > 1 and "negative_prompt" in task.fields:
        values.setdefault("negative_prompt", " " if task.guidance_is_true_cfg else "")
    field = "true_cfg_scale" if "true_cfg_scale" in task.fields else "guidance"
    if values.get("negative_prompt", "").strip() and (scale := values.get(field, task.negative_scale or 2)) <= 1:
        notices.append(f"The {field} is {scale:g}, and most models read a negative_prompt only above 1.")


def _call(
    request: Request,
    task: PipelineTask,
    values: dict[str, Any],
    options: dict[str, Any],
    pictures: Pictures,
    sizes: Sizes,
) -> PipelineCall:
    if sizes.is_told:
        values = values | {"width": sizes.drawn[0], "height": sizes.drawn[1]}
    return PipelineCall(
        pipeline=task.pipeline,
        values=json.dumps(values),
        options=json.dumps(options, sort_keys=True),
        images=map(as_tensor, pictures.images, sizes.images),
        mask=as_tensor(pictures.mask, sizes.images[0]) if pictures.mask else None,
        controlnets=pictures.control,
        control=[as_tensor(picture, sizes.drawn) for picture in pictures.control.values()],
        cache_salt=request.cache_salt,
    )
