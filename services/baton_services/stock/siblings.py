"""The classes of diffusers that run on one checkpoint's components, and what each of them takes.

Siblings are told by diffusers' naming (`XPipeline`, `XImg2ImgPipeline`, `XControlNetInpaintPipeline`), and their tasks
by their arguments. A Modular pipeline is one class that chooses its blocks from its arguments.
"""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import diffusers

from baton_services.stock.options import Option, Parameter, options_of

_TASK_WORDS = re.compile("Img2Img|ImageToVideo|Inpaint(ing)?|ControlNet(Union)?")
# For each field of a request, the names that pipelines have for it. The first that a class has counts.
_SPELLINGS = {
    "prompt": ("prompt",),
    "negative_prompt": ("negative_prompt",),
    "steps": ("num_inference_steps",),
    "guidance": ("guidance_scale", "distilled_guidance_scale"),
    "true_cfg_scale": ("true_cfg_scale",),
    "width": ("width",),
    "height": ("height",),
    "frames": ("num_frames",),
    "fps": ("frame_rate", "fps"),
    "strength": ("strength",),
    "mask": ("mask_image", "control_mask", "mask"),
    "control": ("control_image", "image"),
    "control_scale": ("controlnet_conditioning_scale",),
    "images": ("image", "images", "input_images", "control_image"),
}
GUIDER = "guider"  # stands for an argument where guidance is a component's setting
TASK_FIELDS = {"image": (), "edit": ("images",), "redraw": ("images", "strength"), "inpaint": ("mask",)}


@dataclass(frozen=True, eq=False)
class Sibling:
    kind: Any
    parameters: Mapping[str, Parameter]
    arguments: Mapping[str, str]  # by the request's field
    options: Mapping[str, Option]

    @property
    def name(self) -> str:
        return self.kind.__name__

    @property
    def makes_videos(self) -> bool:
        return "frames" in self.arguments

    def default(self, field: str) -> Any:
        parameter = self.parameters.get(self.arguments.get(field, ""))
        return None if parameter is None or parameter.is_required else parameter.default

    def does(self, task: str) -> bool:
        """Whether its arguments allow the task. Only a trial shows whether it needs more than the task gives."""
        if self.makes_videos and task not in ("image", "edit"):
            return False
        if task == "edit" and "strength" in self.arguments:
            return False
        return all(field in self.arguments for field in TASK_FIELDS[task])


def is_modular(kind: type) -> bool:
    return issubclass(kind, diffusers.ModularPipeline)


def sibling_classes(own: type, controlled: bool) -> Iterator[type]:
    """The classes that run with a ControlNet, or those that run without. The checkpoint's own comes first."""
    if is_modular(own):
        yield own
        return
    stem = _TASK_WORDS.sub("", own.__name__)
    names = sorted((name for name in dir(diffusers) if _TASK_WORDS.sub("", name) == stem), key=len)
    for name in dict.fromkeys([own.__name__, *names]):
        kind = getattr(diffusers, name)
        if issubclass(kind, diffusers.DiffusionPipeline) and controlled == ("controlnet" in _init_parameters(kind)):
            yield kind


def _init_parameters(kind: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(kind).parameters


def describe(pipeline: Any, controlled: bool, embeds_guidance: bool) -> Sibling:
    parameters = _parameters_of(pipeline)
    arguments: dict[str, str] = {}
    for field, spellings in _SPELLINGS.items():
        if field.startswith("control") and not controlled:
            continue
        free = (name for name in spellings if name in parameters and name not in arguments.values())
        if name := next(free, None):
            arguments[field] = name
    if "true_cfg_scale" in arguments and not embeds_guidance:  # its `guidance_scale` would do nothing
        arguments["guidance"] = "true_cfg_scale"
    if "guidance" not in arguments and "guidance_scale" in getattr(getattr(pipeline, GUIDER, None), "config", ()):
        arguments["guidance"] = GUIDER
    taken = {*arguments.values(), *(name for names in _SPELLINGS.values() for name in names[:1])}
    options = options_of({name: own for name, own in parameters.items() if name not in taken})
    return Sibling(type(pipeline), parameters, arguments, options)


def _parameters_of(pipeline: Any) -> dict[str, Parameter]:
    if is_modular(type(pipeline)):  # which inputs are required depends on the task
        return {own.name: Parameter(own.type_hint, own.default) for own in pipeline.blocks.inputs if own.name}
    named = inspect.signature(pipeline.__call__).parameters.values()
    return {
        own.name: Parameter(own.annotation, own.default)
        for own in named
        if own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)
    }


def in_order_for(task: str, siblings: Sequence[Sibling]) -> list[Sibling]:
    """Those that may do the task, with the fewest picture arguments first."""
    fitting = [sibling for sibling in siblings if sibling.does(task)]
    return sorted(fitting, key=lambda own: sum(field in own.arguments for field in ("images", "strength", "mask")))
