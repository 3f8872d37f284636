"""Mid-size random Qwen-Image and FLUX.1, served, against diffusers in this process, with and without cache-dit.

diffusers encodes its negative prompt once, as Baton's cache does. For several requests it gets the faster of a real
batch and one at a time.
"""

from itertools import count

import cache_dit
import diffusers
import torch

from tests.benchmarks.common import Row, concurrently, median_seconds
from tests.support.cases import ROOT, psnr
from tests.support.pipelines import saved
from tests.support.processes import running

SIZES = {"width": 512, "layers": 6, "text": 256}
SIDE, STEPS = 256, 8
GUIDANCE = {"qwen_image": {"guidance": 4, "negative_prompt": "blurry"}, "flux": {}}
# Random weights give no useful signal, so both skip by the cap: steps 0, 1, 4 and 7 are computed.
SKIPPING = {"Fn_compute_blocks": 1, "Bn_compute_blocks": 0, "max_warmup_steps": 2, "max_continuous_cached_steps": 2}
SKIPPING |= {"residual_diff_threshold": 1}
AT_ONCE = 8
ROUNDS, BATCH_ROUNDS = 5, 1

diffusers.utils.logging.set_verbosity_error()  # it warns at each call with embeddings that need no mask


def drawing_with(name, pipeline):
    """A function from requests to their pictures, which the pipeline draws as one batch."""
    guidance = GUIDANCE[name]
    if guidance:
        with torch.no_grad():
            negative, _ = pipeline.encode_prompt(guidance["negative_prompt"])

    def draw(requests):
        options = {"width": SIDE, "height": SIDE, "num_inference_steps": STEPS}
        options["generator"] = [torch.Generator().manual_seed(request["seed"]) for request in requests]
        if guidance:
            options["true_cfg_scale"] = guidance["guidance"]
            options["negative_prompt_embeds"] = negative.expand(len(requests), -1, -1)
        return pipeline([request["prompt"] for request in requests], **options).images

    return draw


def compare(name, pipeline, address, label, cache):
    numbers, draw = count(), drawing_with(name, pipeline)
    options = {"size": f"{SIDE}x{SIDE}", "steps": STEPS} | GUIDANCE[name] | cache

    def requests(amount):
        """Each has a prompt of its own, so only the negative one is ever cached."""
        chosen = [next(numbers) for _ in range(amount)]
        return [options | {"prompt": f"{label} {n}: {'a cat ' * (n % 5 + 1)}", "seed": n} for n in chosen]

    def seconds(amount, rounds):
        return median_seconds(
            lambda: draw(requests(amount)), lambda: concurrently(address, requests(amount), amount), rounds=rounds
        )

    first = requests(1)
    [served] = concurrently(address, first, 1)
    assert psnr(served.images[0].to_pil(), *draw(first)) >= 50

    theirs_s, ours_s = seconds(1, ROUNDS)
    detail = f"{ours_s:.2f} s against {theirs_s:.2f} s"
    yield Row(f"{name}: speed of one request / {label}", theirs_s / ours_s, detail, at_least=1.0)
    batched, ours = (AT_ONCE / batch_s for batch_s in seconds(AT_ONCE, BATCH_ROUNDS))
    detail = f"{ours:.2f} images a second against {batched:.2f} in one batch and {1 / theirs_s:.2f} one at a time"
    yield Row(f"{name}: {AT_ONCE} at once / {label}", ours / max(batched, 1 / theirs_s), detail, at_least=1.2)


def saved_and_served(name, *flags):
    """The pipeline in this process, and a context in which Baton serves it."""
    folder = ROOT / "build" / name
    pipeline = saved(name, folder, sharpness=1, **SIZES)
    return pipeline, running("serve", folder, "--dtype=float32", "--device=cpu", *flags)


def measure():
    for name in GUIDANCE:
        pipeline, serving = saved_and_served(name)
        with serving as served:
            yield from compare(name, pipeline, served.address, "diffusers", {})
            config = cache_dit.DBCacheConfig(**SKIPPING, enable_separate_cfg=bool(GUIDANCE[name]))
            cache_dit.enable_cache(pipeline, cache_config=config)
            cache = {"cache_backend": "cache_dit", "cache_config": SKIPPING}
            yield from compare(name, pipeline, served.address, "diffusers with cache-dit", cache)
            cache_dit.disable_cache(pipeline)
