"""Measures a backend against uncached images, and finds the fastest setting that is good enough."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property

import numpy as np

from baton.cli.calibration.recipes import RECIPES, Keys
from baton.client.clients import Client
from baton.client.events import Image, Result
from baton.config.calibrations import Calibration, Trial
from baton.config.options import Options
from baton.errors import invalid

Requests = Sequence[tuple[str, Options]]  # each a prompt and its options
Report = Callable[[str, Trial], None]  # hears of each trial, with its method's name

_IN_FLIGHT = 16
_MIN_STEPS = 8
_MAX_DOUBLINGS = 10
_BISECTIONS = 3
_ROUNDING_ERROR = 1 / 12  # the mean square error of 8-bit pixels. Equal images score this: 58.9 dB


def psnr(a: Image, b: Image) -> float:
    error = np.square(np.asarray(a.to_pil(), float) - np.asarray(b.to_pil(), float)).mean()
    return 10 * math.log10(255**2 / max(error, _ROUNDING_ERROR))


def is_good(trial: Trial, target: float) -> bool:
    """Whether the trial meets the target by two standard errors, so that it also does for other prompts."""
    return trial.psnr - 2 * trial.psnr_error >= target


class Trials:
    """Draws the prompts uncached, each with its own seed, and then under other settings."""

    def __init__(self, client: Client, prompts: Sequence[str], options: Options, report: Report) -> None:
        self._client = client
        self._report = report
        self._guidance = options.get("guidance")
        self._requests = [(prompt, options | {"seed": seed}) for seed, prompt in enumerate(prompts)]
        self._references = self._draw({})
        for (_, own), reference in zip(self._requests, self._references, strict=True):
            if not own.get("images"):  # an AR stage may choose the size. With a picture, the size follows from that
                own["size"] = f"{reference.images[0].width}x{reference.images[0].height}"
        self.steps = self._references[0].steps.total
        self.can_calibrate = self.steps >= _MIN_STEPS  # a step cache
        equal = psnr(self._references[0].images[0], self._references[0].images[0])
        self.full_schedule = Trial(config={}, computed=self.steps, psnr=round(equal, 2), psnr_error=0)

    @cached_property
    def fewer_steps(self) -> list[Trial]:
        counts = sorted({max(1, round(self.steps / speed)) for speed in (1.25, 1.5, 2, 3, 4, 6, 8)}, reverse=True)
        return [self.score("fewer steps", {"steps": count}) for count in counts]

    def score(self, name: str, change: Options) -> Trial:
        trial = self.measure(change)
        self._report(name, trial)
        return trial

    def measure(self, change: Options) -> Trial:
        results = self._draw(change)
        scores = [psnr(a.images[0], b.images[0]) for a, b in zip(results, self._references, strict=True)]
        return Trial(
            config={},
            computed=round(np.mean([result.steps.computed for result in results]), 3),
            psnr=round(np.mean(scores), 2),
            psnr_error=round(np.std(scores) / math.sqrt(max(1, len(scores) - 1)), 2),
        )

    def calibrate(self, backend: str, model: str, target: float, to_beat: float | None = None) -> Calibration:
        """With `to_beat`, it searches only where it might compute fewer steps than that, and tries no plain ones."""
        if not self.can_calibrate:
            raise invalid("steps", f"calibration needs {_MIN_STEPS} steps or more, got {self.steps}")
        recipe = RECIPES[backend]
        fitted = self._fit(backend)
        trials = []

        @cache
        def trial_at(doublings: float) -> Trial:
            config = recipe.settings(float(f"{recipe.start * 2**doublings:.3g}"))
            trial = self.score(backend, {"cache_backend": backend, "cache_config": config | fitted})
            trials.append(trial.model_copy(update={"config": config}))
            return trial

        _search(trial_at, target, self.steps, to_beat)
        good = [trial for trial in trials if is_good(trial, target)] or [max(trials, key=lambda trial: trial.psnr)]
        return Calibration(
            version=1,
            backend=backend,
            model=model,
            steps=self.steps,
            guidance=self._guidance,
            target_psnr=target,
            fitted=fitted,
            recommended=min(good, key=lambda trial: (trial.computed, -trial.psnr)).config,
            trials=sorted(trials, key=lambda trial: -trial.computed),
            fewer_steps=[] if to_beat else self.fewer_steps,
        )

    def _fit(self, backend: str) -> Keys:
        recipe = RECIPES[backend]
        if recipe.fit is None:
            return {}
        results = self._draw({"cache_backend": backend, "cache_config": recipe.measuring})
        measured = [result.step_cache.measured for result in results if result.step_cache]
        return recipe.fit({name: np.mean([own[name] for own in measured], axis=0).tolist() for name in measured[0]})

    def _draw(self, change: Options) -> list[Result]:
        return draw_all(self._client, self._requests, change)


def draw_all(client: Client, requests: Requests, change: Options) -> list[Result]:
    pool = ThreadPoolExecutor(_IN_FLIGHT)
    try:
        calls = [pool.submit(client.generate, prompt, **own | change) for prompt, own in requests]
        return [call.result() for call in calls]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _search(trial_at: Callable[[float], Trial], target: float, steps: int, to_beat: float | None) -> None:
    """Finds the highest threshold that meets the target: brackets it, tries some on each side for the plot, bisects."""

    def good_at(doublings: float) -> bool:
        return is_good(trial_at(doublings), target)

    def at_its_cap(doublings: float) -> bool:
        return steps > trial_at(doublings).computed == trial_at(doublings + 1).computed

    low = 0.0
    while low < _MAX_DOUBLINGS and good_at(low) and good_at(low + 1) and not at_its_cap(low):
        low += 1
    while low > -_MAX_DOUBLINGS and not good_at(low) and trial_at(low).computed < (to_beat or math.inf):
        low -= 1
    for side in () if to_beat else (min(low, 0) - 2, min(low, 0) - 1):
        trial_at(side)
    if good_at(low + 1) or trial_at(low + 1).computed >= (to_beat or math.inf):
        return
    for depth in range(1, _BISECTIONS + 1):
        middle = low + 0.5**depth
        if good_at(middle):
            low = middle
