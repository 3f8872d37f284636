"""Fits a solver of a few passes, the student, to the full schedule, the teacher. It needs no gradients.

For each pass in turn, the next latents are written as a weighted sum of the first noise and all the predictions so far.
Least squares fits those weights to the teacher's latents at that step. The predictions are the student's own, so later
weights make up for earlier errors. Workers send only samples of each tensor.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from baton.cli.calibration.sweep import Requests, draw_all
from baton.client.clients import Client
from baton.config.choices import FITTED, OWN
from baton.config.options import Options
from baton.config.solvers import FittedConfig
from baton.errors import invalid

Array = NDArray[np.float64]
Warp = tuple[float, float]  # the logarithms of two exponents, which bend the start and the end of even steps

FIRST_WARP = (0.0, 0.3)
_STRIDES = (0.3, 0.15)  # of the search for a warp
_SEARCH_IMAGES = 8
_REWEIGHTINGS = 4
_RIDGE = 1e-7  # keeps the weights small where predictions are nearly equal, so that they do not magnify rounding
_PROBE_STEPS = 6
_NOISE = 0.02  # the part of a step's latents, by norm, that rounding stays below


@dataclass(frozen=True)
class _Trajectory:
    levels: list[float]  # [passes]
    latents: Array  # [1 + passes, samples]
    directions: Array  # [passes, 1 or 2, samples]

    def terms(self, passes: int) -> Array:
        """[terms, samples]: the noise, and the directions of the first passes."""
        return np.concatenate([self.latents[:1], *self.directions[:passes]])


def _trace(client: Client, requests: Requests, change: Options) -> list[_Trajectory]:
    results = draw_all(client, requests, change | {"outputs": "trajectory"})
    samples = [result.outputs["trajectory"].astype(np.float64) for result in results]
    levels = [result.outputs["levels"].tolist() for result in results]
    return [_Trajectory(own, rows[:, 0], rows[1:, 1:]) for own, rows in zip(levels, samples, strict=True)]


def least_squares(terms: Sequence[Array], targets: Sequence[Array]) -> tuple[Array, Array]:
    """Returns the weights, and each image's mean square error.

    It minimizes the mean logarithm of those errors, as a mean PSNR does, by weighting each image with its last error's
    inverse. Otherwise one image that takes another course than its teacher's would decide the weights for all.
    """
    grams = np.stack([own @ own.T / own.shape[1] for own in terms])
    products = np.stack([own @ target / len(target) for own, target in zip(terms, targets, strict=True)])
    errors = np.ones(len(terms))
    for _ in range(_REWEIGHTINGS):
        gram = np.tensordot(1 / errors, grams, 1)
        weights = np.linalg.lstsq(gram + _RIDGE * np.diag(gram.diagonal()), 1 / errors @ products, rcond=None)[0]
        misses = (weights @ own - target for own, target in zip(terms, targets, strict=True))
        errors = np.array([np.square(miss).mean() for miss in misses]).clip(min=1e-12)
    return weights, errors


def choose_teacher(client: Client, prompt: str, options: Options) -> str:
    """The model's own solver, if it has one pass a step and its latents are such sums. Otherwise DDIM."""
    [own] = _trace(client, [(prompt, options)], {"solver": OWN, "steps": _PROBE_STEPS, "seed": 0})
    if not all(a > b for a, b in pairwise(own.levels)):
        return "ddim"
    for passes, target in enumerate(own.latents[1:], 1):
        _, [error] = least_squares([own.terms(passes)], [target])
        if error > _NOISE**2 * np.square(target).mean():
            return "ddim"
    return OWN


def place_steps(passes: int, steps: int, warp: Warp) -> tuple[int, ...]:
    """So many different steps of the schedule, from 0 up."""
    start, end = map(math.exp, warp)
    placed = [0]
    for number in range(1, passes):
        wanted = round(steps * (1 - (1 - (number / passes) ** start) ** end))
        placed.append(min(max(wanted, placed[-1] + 1), steps - passes + number))
    return tuple(placed)


class Fitter:
    def __init__(self, client: Client, requests: Requests, teacher: str, report: Callable[[str], None]) -> None:
        self._client, self._requests, self._teacher_name, self._report = client, requests, teacher, report
        self._teachers = _trace(client, requests, {"solver": teacher})
        self._levels = self._teachers[0].levels
        if any(own.levels != self._levels for own in self._teachers):
            raise invalid("size", "is needed, since this model's schedule changes with the size that it chooses")
        self.steps = len(self._levels)
        self._fitted: dict[tuple[int, ...], list[float]] = {}  # by the images and the steps so far

    def search(self, passes: int, warp: Warp, psnr_of: Callable[[FittedConfig], float]) -> Warp:
        """Moves the warp along each axis for as long as the pictures gain. The latents' error is a poor guide."""

        @cache
        def score_at(steps: tuple[int, ...]) -> float:
            score = psnr_of(self._fit(steps, _SEARCH_IMAGES))
            self._report(f"at steps {', '.join(map(str, steps))}: {score:.1f} dB")
            return score

        def score_of(warp: Warp) -> float:
            return score_at(place_steps(passes, self.steps, warp))

        for stride in _STRIDES:
            while True:
                start, end = warp
                moves = [(start, end + stride), (start - stride, end), (start, end - stride), (start + stride, end)]
                if (better := next((move for move in moves if score_of(warp) < score_of(move)), None)) is None:
                    break
                warp = better
        return warp

    def fit(self, passes: int, warp: Warp) -> FittedConfig:
        return self._fit(place_steps(passes, self.steps, warp), len(self._requests))

    def _fit(self, steps: tuple[int, ...], images: int) -> FittedConfig:
        teachers, ends = self._teachers[:images], (*steps[1:], self.steps)
        weights: list[list[float]] = []
        for passes, end in enumerate(ends, 1):
            if (key := (images, *ends[:passes])) not in self._fitted:
                students = self._students(steps, weights, images) if weights else teachers  # both start from the noise
                own, _ = least_squares([s.terms(passes) for s in students], [t.latents[end] for t in teachers])
                self._fitted[key] = [float(f"{weight:.8g}") for weight in own]
            weights.append(self._fitted[key])
        return self._config(steps, weights)

    def _students(self, steps: tuple[int, ...], weights: list[list[float]], images: int) -> list[_Trajectory]:
        """They run as far as the first pass that has no weights."""
        change: Options = {"solver": FITTED, "solver_config": self._config(steps, weights).model_dump()}
        return _trace(self._client, self._requests[:images], change)

    def _config(self, steps: tuple[int, ...], weights: list[list[float]]) -> FittedConfig:
        levels = [round(self._levels[step], 6) for step in steps]
        return FittedConfig(teacher=self._teacher_name, steps=list(steps), levels=levels, weights=weights)
