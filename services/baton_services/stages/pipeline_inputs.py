"""A stock pipeline's tasks as its worker reports them, and a plan's call of one, checked against the model."""

import json

from baton.errors import invalid, unusable
from baton.v1 import stage_pb2 as pb
from baton_services.backends.lora import Scales
from baton_services.stock.model import StockModel, Task
from baton_services.stock.options import Option
from baton_services.stock.pipeline_call import Inputs
from baton_services.stock.samples import default_size, size_multiple
from baton_services.stock.siblings import GUIDER
from baton_services.stock.video import default_fps, default_frames, frame_multiple
from baton_services.transfer.tensors import picture_of

_USUAL_STEPS = 50
_PICTURES = ("images", "mask", "control")


def describe_task(model: StockModel, task: Task) -> pb.PipelineTask:
    sibling, (width, height) = task.sibling, default_size(model, task)
    fields = ["size" if name == "width" else name for name in sibling.arguments if name != "height"]
    negative_scale = sibling.default("true_cfg_scale" if "true_cfg_scale" in fields else "guidance")
    if sibling.arguments.get("guidance") == GUIDER:
        negative_scale = model.pipeline(sibling.kind, task.controlnets).guider.config.guidance_scale
    longest = sibling.options.get("max_sequence_length")
    described = pb.PipelineTask(
        name=task.name,
        controlnet=task.controlnet,
        controlnet_id=model.controlnet_ids.get(task.controlnet, ""),
        pipeline=sibling.name,
        fields=fields,
        options={name: _describe_option(option) for name, option in sibling.options.items()},
        steps=task.fixed_steps or sibling.default("steps") or _USUAL_STEPS,
        fixed_steps=bool(task.fixed_steps),
        size=pb.SizeChoice(width=width, height=height),
        size_multiple=size_multiple(model, task),
        scale=task.scale,
        several_images=task.several_images,
        guidance_is_true_cfg=sibling.arguments.get("guidance") == "true_cfg_scale",
        negative_scale=negative_scale or 0,
        text_tokens=(longest and longest.parameter.default) or 0,
    )
    if sibling.makes_videos:
        pipeline = model.pipeline(sibling.kind, task.controlnets)
        described.size.frames = default_frames(sibling)
        described.frame_multiple, described.fps = frame_multiple(pipeline), default_fps(pipeline, sibling)
    return described


def _describe_option(option: Option) -> pb.PipelineOption:
    default = "" if option.parameter.is_required else json.dumps(option.parameter.default, default=str)
    return pb.PipelineOption(types=option.types, single=option.takes_one, list=bool(option.sequence), default=default)


def inputs_of(call: pb.PipelineCall, model: StockModel, scales: Scales) -> Inputs:
    if missing := [name for name in call.controlnets if name not in model.components.controlnets]:
        raise unusable(f"a worker has no ControlNet {missing[0][:64]!r}; give all the model's workers --controlnet")
    siblings = model.siblings(controlled=bool(call.controlnets))
    sibling = next((own for own in siblings if own.name == call.pipeline), None)
    if sibling is None:
        raise invalid("call", f"this model does not run as {call.pipeline[:80]!r}")
    values, options = json.loads(call.values or "{}"), json.loads(call.options or "{}")
    if unknown := (values.keys() - (sibling.arguments.keys() - _PICTURES)) | (options.keys() - sibling.options.keys()):
        raise invalid("call", f"{sibling.name} takes no {min(unknown)[:80]!r}")
    pictures = {
        "images": [picture_of("images", pixels) for pixels in call.images],
        "mask": picture_of("mask", call.mask) if call.HasField("mask") else None,
        "control": [picture_of("control", pixels) for pixels in call.control],
    }
    values |= {name: own for name, own in pictures.items() if own and name in sibling.arguments}
    defers = any(task.defers_decoding for task in model.findings.tasks if task.sibling.name == sibling.name)
    return Inputs(sibling, values, options, tuple(call.controlnets), scales, call.cache_salt, defers)
