"""Each step cache at its recommended settings, on the miniature, over prompts that calibration did not see."""

import math
import statistics

from baton.config.step_caches import CONFIGS
from tests.benchmarks.common import Row, concurrently, serve_miniature
from tests.support.cases import psnr

OBJECTS = ["dog", "pig", "penguin", "owl", "whale", "octopus", "turtle", "apple", "strawberry", "cactus", "balloon"]
SETTINGS = ["in a meadow", "in the desert", "by the sea", "at night", "in the snow", "at sunset"]
REQUESTS = [{"prompt": f"a {OBJECTS[i % 11]} {SETTINGS[i % 6]}", "seed": 1000 + i, "steps": 50} for i in range(32)]


def measure():
    with serve_miniature() as served:
        references = concurrently(served.address, REQUESTS, 16)

        def score(**change):
            results = concurrently(served.address, [request | change for request in REQUESTS], 16)
            pairs = zip(results, references, strict=True)
            decibels = statistics.fmean(psnr(a.images[0].to_pil(), b.images[0].to_pil()) for a, b in pairs)
            return statistics.fmean(result.steps.computed for result in results), decibels

        scores = {name: score(cache_backend=name) for name in CONFIGS}
        plain = {name: score(steps=math.ceil(computed)) for name, (computed, _) in scores.items()}
    best = max(scores, key=lambda name: scores[name][1] - plain[name][1])
    for name, (computed, decibels) in scores.items():
        share, least = (0.25, 40) if name == best else (0.5, 38)
        yield Row(f"`{name}`: steps computed / 50", computed / 50, f"{computed:.1f} steps", at_most=share)
        detail = f"{plain[name][1]:.1f} dB for {plain[name][0]:.0f} plain steps"
        yield Row(f"`{name}`: dB against uncached", decibels, detail, at_least=least)
    yield Row(f"`{best}`: dB above plain fewer steps", scores[best][1] - plain[best][1], "The rows above", at_least=5)
