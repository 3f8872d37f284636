"""How much of a step cache's gain in steps shows on the clock, on the served mid-size model."""

import time

from tests.benchmarks.common import MID_SIZE_PICTURE, Row, concurrently, mid_size_folder
from tests.support.processes import running

STEPS = 10
# Random weights give no meaningful signals, so these settings skip by their caps: half of the steps or a few more.
HALF = {
    "cache_dit": {"residual_diff_threshold": 0.999, "max_warmup_steps": 2, "enable_taylorseer": True},
    "tea_cache": {"coefficients": [0, 0, 0, 0, 0.08]},
    "mag_cache": {"mag_ratios": [1], "mag_max_skip_steps": 1},
    "sea_cache": {"sea_threshold": 99},
    "step_cache": {"velocity_sim_thresholds": [-1], "velocity_skip_countdowns": [2]},
}
FIFTH = {"sea_cache": {"sea_threshold": 99, "sea_max_consecutive_cached": 0}}


def measure():
    with running("serve", mid_size_folder(), "--dtype", "float32", "--device", "cpu") as served:

        def run(caches, steps=STEPS):
            shared = {"prompt": "a red teapot", "size": MID_SIZE_PICTURE, "guidance": 5, "steps": steps, "seed": 0}
            requests = [shared | {"cache_backend": name, "cache_config": keys} for name, keys in caches.items()]
            started = time.perf_counter()
            results = concurrently(served.address, requests, len(requests))
            return time.perf_counter() - started, sum(result.steps.computed for result in results)

        def row(name, caches, plain_s, target=0.9):
            seconds, computed = run(caches)
            on_the_clock, in_steps = len(caches) * plain_s / seconds, len(caches) * STEPS / computed
            detail = f"{on_the_clock:.2f} against {in_steps:.2f} times; {seconds:.1f} s"
            return Row(f"Wall-clock gain / gain in steps, {name}", on_the_clock / in_steps, detail, at_least=target)

        run({"none": None}, steps=1)
        plain_s, _ = run({"none": None})
        for name, keys in HALF.items():
            yield row(f"`{name}`", {name: keys}, plain_s)
        yield row("all five in one batch", HALF, plain_s)
        yield row("`sea_cache` at a fifth of the steps", FIFTH, plain_s)
