"""Requests that differ in all that a case takes."""

import numpy as np
from PIL import Image

from .entry import arguments_of

PROMPTS = ("a cat", "two red teapots in a dark forest", "snow on the old bridge")


def picture(size, seed):
    """Smooth patches of colour."""
    colours = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(tuple(map(int, size.split("x"))), Image.Resampling.BICUBIC)


def _mask(size, shift):
    width, height = map(int, size.split("x"))
    mask = Image.new("L", (width, height))
    mask.paste(255, (8 * shift, 16, width - 16, height - 8 * shift))
    return mask


def requests_for(entry, case):
    """Three requests. The first has no guidance, and the last has another size and a negative prompt."""
    requests = []
    for n, prompt in enumerate(PROMPTS):
        size = entry.sizes[n == 2]
        request = {"prompt": prompt, "seed": 11 + n, "steps": 2 + n, "size": size, "options": dict(entry.options)}
        request["guidance"] = (entry.unguided, 2.5, 4.0)[n]
        if "strength" not in case.lacks:  # 2, 3 and 4 of these steps run
            request |= {"steps": (4, 4, 5)[n], "strength": (0.5, 0.75, 0.8)[n]}
        if n == 2 and "negative_prompt" not in case.lacks:
            request["negative_prompt"] = "dull and blurred"
            if "true_cfg_scale" in arguments_of(case.pipeline) and not entry.true_cfg:
                request["options"]["true_cfg_scale"] = 2.0  # FLUX.1 ignores a negative prompt without it
        if case.images:
            request["images"] = [picture(size, 10 * n + k) for k in range(case.images)]
        if case.task == "inpaint":
            request["mask"] = _mask(size, n)
        if case.control:
            request |= {"control": picture(size, 100 + n), "control_scale": (1.0, 0.6, 0.8)[n]}
        requests.append({key: value for key, value in request.items() if key not in case.lacks})
    return requests
