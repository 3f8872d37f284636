"""Draws with a saved checkpoint as a user of diffusers would."""

import copy
import inspect
import json

import diffusers as d
import torch
import transformers as t

from .checkpoints import ZOO, controlnet_folder
from .entry import arguments_of
from .parts import without_video

RENAMED = {"steps": "num_inference_steps", "mask": "mask_image", "control_scale": "controlnet_conditioning_scale"}


def _processors(folder):
    """The components that `from_pretrained` cannot load without torchvision."""
    found = {}
    for video in folder.glob("*/video_preprocessor_config.json"):
        name = json.loads((video.parent / "processor_config.json").read_text())["processor_class"]
        found[video.parent.name] = without_video(getattr(t, name)).from_pretrained(video.parent)
    return found


def _load(folder):
    given = _processors(folder)
    if not (folder / "modular_model_index.json").exists():
        return d.DiffusionPipeline.from_pretrained(folder, **given)
    pipeline = d.ModularPipeline.from_pretrained(str(folder))
    pipeline.update_components(**given)
    saved = [name for name in pipeline.pretrained_component_names if (folder / name).is_dir() and name not in given]
    pipeline.load_components(saved)
    return pipeline


class Reference:
    """The caller applies the entry's `patches`."""

    def __init__(self, name, folder):
        self.entry = ZOO[name]
        self.base = _load(folder)
        self.guider = getattr(self.base, "guider", None)
        self.controlnet = None
        if self.entry.controlnet:
            config = json.loads((controlnet_folder(folder) / "config.json").read_text())
            self.controlnet = getattr(d, config["_class_name"]).from_pretrained(controlnet_folder(folder))

    def pipeline(self, case):
        """A pipeline of the case's class on the same weights. Some change their scheduler, so each gets a copy."""
        if isinstance(self.base, d.ModularPipeline):
            return self.base
        kind = getattr(d, case.pipeline)
        parts = dict(self.base.config) | self.base.components | {"controlnet": self.controlnet}
        parts["scheduler"] = copy.deepcopy(parts["scheduler"])
        return kind(**{name: parts[name] for name in inspect.signature(kind).parameters if name in parts})

    def draw(self, case, seed, size=None, guidance=None, images=(), control=None, options=None, **request):
        """Takes Baton's names for the options."""
        pipeline, takes = self.pipeline(case), arguments_of(case.pipeline)
        pipeline.set_progress_bar_config(disable=True)
        call = {RENAMED.get(name, name): value for name, value in request.items() if value is not None}
        call |= options or {}
        if size:
            call["width"], call["height"] = map(int, size.split("x"))
        if images:
            call["image"] = list(images) if len(images) > 1 else images[0]
        if control is not None:
            call["control_image" if "control_image" in takes else "image"] = control
        if "guider" in takes:
            scale = {} if guidance is None else {"guidance_scale": guidance}
            pipeline.update_components(guider=self.guider.new(**scale))
        elif guidance is not None:
            call["true_cfg_scale" if self.entry.true_cfg else "guidance_scale"] = guidance
            if self.entry.true_cfg and guidance > 1:
                call.setdefault("negative_prompt", " ")
        if isinstance(pipeline, d.ModularPipeline):
            call["output"] = "images"
        torch.manual_seed(seed)
        output = pipeline(**call, generator=torch.Generator().manual_seed(seed))
        return output[0] if isinstance(output, list) else output.images[0]
