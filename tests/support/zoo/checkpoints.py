"""All the zoo's entries, and their folders."""

import json

import diffusers as d
import torch

from . import dits, flux, modular, qwen, unets
from .parts import liven, liven_vae

ZOO = unets.ENTRIES | flux.ENTRIES | qwen.ENTRIES | dits.ENTRIES | modular.ENTRIES


def controlnet_folder(folder):
    return folder.parent / f"{folder.name}-controlnet"


def save(name, folder):
    """Saves the checkpoint in the folder, and its ControlNet beside it."""
    entry = ZOO[name]
    torch.manual_seed(0)
    pipeline = entry.make()
    if entry.controlnet:
        controlnet = entry.controlnet(pipeline)
        liven(controlnet, entry.louder)
        controlnet.save_pretrained(controlnet_folder(folder))
    for key, part in pipeline.components.items():
        if key in ("vae", "movq"):
            liven_vae(part)
        elif isinstance(part, d.ModelMixin):
            liven(part, entry.louder)
    pipeline.save_pretrained(str(folder))
    for key, part in pipeline.components.items():
        if type(part).__name__ in ("Qwen2VLProcessor", "Qwen3VLProcessor"):  # a published one names a video processor
            video = {"video_processor_type": type(part).__name__.replace("Processor", "VideoProcessor")}
            (folder / key / "video_preprocessor_config.json").write_text(json.dumps(video))
