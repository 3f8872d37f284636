"""Mid-size random Qwen-Image and FLUX.1, served, against diffusers in this process, with and without cache-dit."""

from itertools import count

import cache_dit

from tests.benchmarks.common import Row, concurrently, median_seconds
from tests.support.cases import ROOT, psnr
from tests.support.pipelines import draw, saved
from tests.support.processes import running

SIZES = {"width": 512, "layers": 6, "text": 256}
OPTIONS = {"size": "256x256", "steps": 8}
GUIDANCE = {"qwen_image": {"guidance": 4, "negative_prompt": "blurry"}, "flux": {}}
# Random weights give no useful signal, so both skip by the cap: steps 0, 1, 4 and 7 are computed.
SKIPPING = {"Fn_compute_blocks": 1, "Bn_compute_blocks": 0, "max_warmup_steps": 2, "max_continuous_cached_steps": 2}
SKIPPING |= {"residual_diff_threshold": 1}
AT_ONCE = 8


def compare(name, pipeline, address, label, cache):
    numbers = count()

    def request():
        """Each has a prompt of its own, so only the negative one is ever cached."""
        number = next(numbers)
        return OPTIONS | GUIDANCE[name] | {"prompt": f"{label} {number}: {'a cat ' * (number % 5 + 1)}", "seed": number}

    [served] = concurrently(address, [(first := request()) | cache], 1)
    assert psnr(served.images[0].to_pil(), draw(pipeline, **first)) >= 50

    def ours(amount):
        return lambda: concurrently(address, [request() | cache for _ in range(amount)], amount)

    theirs_s, alone_s = median_seconds(lambda: draw(pipeline, **request()), ours(1), rounds=9)
    detail = f"{alone_s:.2f} s against {theirs_s:.2f} s"
    yield Row(f"{name}: speed of one request / {label}", theirs_s / alone_s, detail, at_least=1.0)
    theirs_s, batch_s = median_seconds(lambda: [draw(pipeline, **request()) for _ in range(3)], ours(AT_ONCE), rounds=2)
    detail = f"{AT_ONCE / batch_s:.2f} against {3 / theirs_s:.2f} images a second"
    yield Row(f"{name}: {AT_ONCE} at once / {label}", AT_ONCE / batch_s * theirs_s / 3, detail, at_least=1.2)


def measure():
    for name in GUIDANCE:
        pipeline = saved(name, folder := ROOT / "build" / name, sharpness=1, **SIZES)
        with running("serve", folder, "--dtype=float32", "--device=cpu") as served:
            yield from compare(name, pipeline, served.address, "diffusers", {})
            config = cache_dit.DBCacheConfig(**SKIPPING, enable_separate_cfg=bool(GUIDANCE[name]))
            cache_dit.enable_cache(pipeline, cache_config=config)
            cache = {"cache_backend": "cache_dit", "cache_config": SKIPPING}
            yield from compare(name, pipeline, served.address, "diffusers with cache-dit", cache)
            cache_dit.disable_cache(pipeline)
