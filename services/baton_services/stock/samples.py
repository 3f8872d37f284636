"""The sizes that a pipeline draws, and small requests for trying it."""

import math
from typing import Any

import PIL.Image
import torch

from baton_services.stock.model import Size, StockModel, Task
from baton_services.stock.pipeline_call import Inputs
from baton_services.stock.siblings import TASK_FIELDS
from baton_services.stock.video import frame_multiple

# The first two have as many tokens, whether those are bytes or words. The third has far more.
PROMPTS = ("a red cat", "a big dog", "an old wooden boat on a calm lake at dawn, " * 6)
STEPS = 4  # the fewest that every scheduler takes
_USUAL_SIDE = 1024
_MIN_SIDE = 64
_SCALE_NAMES = ("vae_scale_factor", "movq_scale_factor", "vae_scale_factor_spatial", "vae_spatial_compression_ratio")


def latent_scale(pipeline: Any) -> int:
    """The pixels along a latent's side."""
    scales = (getattr(pipeline, name, None) for name in _SCALE_NAMES)
    return next((scale for scale in scales if isinstance(scale, int)), 8)


def size_multiple(model: StockModel, task: Task) -> int:
    pipeline = model.pipeline(task.sibling.kind, task.controlnets)
    processor = getattr(getattr(pipeline, "image_processor", None), "config", None)
    patch = getattr(getattr(getattr(pipeline, "transformer", None), "config", None), "patch_size", 1)
    if task.sibling.makes_videos and isinstance(patch, list | tuple):  # frames, height and width
        patch = patch[-1]
    by_patches = latent_scale(pipeline) * (patch if isinstance(patch, int) else 1)
    by_processor = getattr(processor, "vae_scale_factor", 1)
    # Some pipelines count their patches into their scale already, and none wants more than their processor then.
    return max(8, by_processor, by_patches if by_patches <= 32 else latent_scale(pipeline))


def default_size(model: StockModel, task: Task) -> Size:
    """The pipeline chooses the size of a request that has none. This is its usual choice, for limits and memory."""
    if task.own_size:
        return task.own_size
    pipeline = model.pipeline(task.sibling.kind, task.controlnets)
    denoiser = getattr(pipeline, "unet", None) or getattr(pipeline, "transformer", None)
    latents = getattr(pipeline, "default_sample_size", None) or getattr(
        getattr(denoiser, "config", None), "sample_size", None
    )
    side = min(latents * latent_scale(pipeline), 2 * _USUAL_SIDE) if isinstance(latents, int) else _USUAL_SIDE
    return task.sibling.default("width") or side, task.sibling.default("height") or side


def trial_side(model: StockModel, task: Task) -> int:
    multiple = size_multiple(model, task)
    return math.ceil(max(_MIN_SIDE, min(8 * multiple, *default_size(model, task))) / multiple) * multiple


def sample_inputs(model: StockModel, task: Task, number: int = 0, **changes: Any) -> Inputs:
    """Requests of different numbers differ in all that may differ within a pass. `side` sets their pictures' size."""
    sibling = task.sibling
    side = changes.pop("side", None) or trial_side(model, task)
    generator = torch.Generator().manual_seed(number)

    def picture() -> PIL.Image.Image:
        coarse = torch.randint(256, (8, 8, 3), generator=generator, dtype=torch.uint8)
        return PIL.Image.fromarray(coarse.numpy()).resize((side, side))

    mask = PIL.Image.new("L", (side, side))
    mask.paste(255, (0, 0, side // 2, side - 8 * number))
    steps = min(STEPS, max(2, sibling.default("steps") or STEPS))  # a denoiser is told by running in several
    values = {"prompt": PROMPTS[number], "width": side, "height": side, "steps": steps}
    if sibling.makes_videos:
        values["frames"] = 1 + 2 * frame_multiple(model.pipeline(sibling.kind, task.controlnets))
    if (guidance := sibling.default("guidance")) and guidance > 1:
        values["guidance"] = guidance + number
    pictures = {"images": [picture() for _ in range(changes.pop("pictures", 1))], "strength": 1.0, "mask": mask}
    wanted = ("images", "strength", "mask") if task.name == "inpaint" else TASK_FIELDS[task.name]
    values |= (
        {name: pictures[name] for name in wanted} | ({"control": [picture()]} if task.controlnet else {}) | changes
    )
    taken = {name: value for name, value in values.items() if name in sibling.arguments}
    return Inputs(sibling, taken, task.trial_options, task.controlnets, defers_decoding=task.defers_decoding)
