"""Makes a model's presets: a fitted solver of given passes, and `fast`, the cheapest of all that keeps a quality."""

import sys
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import cycle, islice
from typing import Any, Literal, cast

from baton.cli.calibration.fitting import FIRST_WARP, Fitter, choose_teacher
from baton.cli.calibration.plot import PLAIN
from baton.cli.calibration.sweep import Report, Trials, is_good
from baton.client.clients import Client
from baton.client.events import Model, Progress
from baton.config.calibrations import Preset, PresetOptions, Trial
from baton.config.choices import FITTED, OWN
from baton.config.options import Options
from baton.config.solvers import FittedConfig
from baton.config.step_caches import CONFIGS
from baton.errors import invalid

_FITTING_IMAGES = 16
_FITTING_SEED = 1 << 20  # the first. The images that score a solver count theirs from 0
_TEACHER_STEPS = 50  # at most, where the default is for a solver that adds noise and needs many more
_PASSES = (2, 3, 4, 5, 6, 7, 8, 10, 12, 16)  # to try for `fast`
_SEARCHED_PASSES = range(4, 9)  # the others keep the last warp, since a search costs the square of the passes
_STOCK_SOLVERS = ("dpmpp_2m", "unipc")
_MIN_STEPS = 4


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _psnr_of(trials: Trials, config: FittedConfig) -> float:
    return trials.measure({"solver": FITTED, "solver_config": config.model_dump()}).psnr


class PresetSearch:
    def __init__(self, client: Client, model: Model, prompts: Sequence[str], options: Options, report: Report) -> None:
        self._client, self._model, self._prompts, self._report = client, model, prompts, report
        self._task = "edit" if options.get("images") else "image"
        if options.get("mask") or self._task not in model.tasks:
            raise invalid("--cache-backend", "is needed, since only a step cache can be calibrated for this task")
        self._teacher = choose_teacher(client, prompts[0], options) if FITTED in model.solvers else OWN
        self._options = options = options | {"solver": self._teacher}
        if self._teacher != OWN:
            options["steps"] = options.get("steps") or min(_TEACHER_STEPS, self._default_steps())
            _say(f"the model's own solver cannot be followed, so {options['steps']} steps of ddim are the reference")

    def fitted(self, passes: int) -> Preset:
        if FITTED not in self._model.solvers:
            raise invalid("--solver", "this model's scheduler takes no fitted solver")
        fitter = self._fitter()
        if passes >= fitter.steps:
            raise invalid("--passes", f"is {passes}, which saves nothing of the {fitter.steps} steps")
        trials = self._trials()
        config = fitter.fit(passes, fitter.search(passes, FIRST_WARP, partial(_psnr_of, trials)))
        chosen = self._score(trials, FITTED, solver=FITTED, solver_config=config.model_dump())
        tried = {name: [self._score(trials, name, steps=passes, solver=solver)] for name, solver in self._solvers()}
        return self._preset("fitted", trials.steps, chosen, {FITTED: [chosen]} | tried)

    def fast(self, target: float) -> Preset:
        """The fitted solver goes first. It is mostly the cheapest, so the others need few trials to show that."""
        trials = self._trials()
        if trials.steps < _MIN_STEPS:
            raise invalid("steps", f"calibration needs {_MIN_STEPS} steps or more, got {trials.steps}")
        tried = {FITTED: self._try_fitted(trials, target)} if FITTED in self._model.solvers else {}
        full = trials.full_schedule.model_copy(update={"config": {"solver": self._teacher}})

        def best() -> Trial:
            good = (trial for own in tried.values() for trial in own if is_good(trial, target))
            return min([full, *good], key=lambda trial: (trial.computed, -trial.psnr))

        for name, solver in self._solvers():
            tried[name] = self._try_steps(trials, name, solver, target, round(best().computed))
        for backend in (name for name in CONFIGS if name in self._model.features and trials.can_calibrate):
            found = trials.calibrate(backend, self._model.identity, target, to_beat=best().computed)
            for trial in found.trials:
                keys = trial.config | found.fitted
                trial.config = {"solver": self._teacher, "cache_backend": backend, "cache_config": keys}
            tried[backend] = found.trials
        return self._preset("fast", trials.steps, best(), tried, target)

    def _try_fitted(self, trials: Trials, target: float) -> list[Trial]:
        fitter, warp, tried = self._fitter(), FIRST_WARP, list[Trial]()
        for passes in (count for count in _PASSES if count < fitter.steps):
            if passes in _SEARCHED_PASSES:
                warp = fitter.search(passes, warp, partial(_psnr_of, trials))
            config = fitter.fit(passes, warp).model_dump()
            tried.append(self._score(trials, FITTED, solver=FITTED, solver_config=config))
            if is_good(tried[-1], target):
                break
        return tried

    def _try_steps(self, trials: Trials, name: str, solver: str, target: float, to_beat: int) -> list[Trial]:
        """Bisects the steps below `to_beat`. One trial at twice those draws the solver's line in the plot."""
        tried, low, high = [], 0, to_beat
        if 2 * to_beat < trials.steps:
            tried.append(self._score(trials, name, steps=2 * to_beat, solver=solver))
        steps = min(to_beat, trials.steps - 1)
        while low < steps:
            tried.append(self._score(trials, name, steps=steps, solver=solver))
            low, high = (low, steps) if is_good(tried[-1], target) else (steps, high)
            steps = (low + high) // 2
        return tried

    def _solvers(self) -> list[tuple[str, str]]:
        """Each with its name in the plot."""
        others = [(name, name) for name in _STOCK_SOLVERS if name in self._model.solvers]
        return [(PLAIN, self._teacher), *others]

    def _score(self, trials: Trials, name: str, **options: Any) -> Trial:
        return trials.score(name, cast(Options, options)).model_copy(update={"config": options})

    def _trials(self) -> Trials:
        _say(f"drawing {len(self._prompts)} pictures with the full schedule")
        return Trials(self._client, self._prompts, self._options, self._report)

    def _fitter(self) -> Fitter:
        _say(f"following the full schedule for {_FITTING_IMAGES} seeds")
        prompts = enumerate(islice(cycle(self._prompts), _FITTING_IMAGES), _FITTING_SEED)
        requests = [(prompt, self._options | {"seed": seed}) for seed, prompt in prompts]
        return Fitter(self._client, requests, self._teacher, lambda text: _say(f"  {text}"))

    def _default_steps(self) -> int:
        with closing(self._client.stream(self._prompts[0], **self._options)) as events:
            return next(event.total for event in events if isinstance(event, Progress))

    def _preset(
        self,
        name: Literal["fitted", "fast"],
        steps: int,
        chosen: Trial,
        tried: dict[str, list[Trial]],
        target: float | None = None,
    ) -> Preset:
        def measured(trial: Trial) -> Trial:  # the weights stand once, in the options
            return trial.model_copy(update={"config": {k: v for k, v in trial.config.items() if k != "solver_config"}})

        return Preset(
            version=1,
            name=name,
            model=self._model.identity,
            steps=steps,
            guidance=self._options.get("guidance"),
            task=self._task,
            target_psnr=target,
            options=PresetOptions(**{"steps": steps} | chosen.config),
            chosen=measured(chosen),
            trials={method: sorted(map(measured, own), key=lambda t: -t.computed) for method, own in tried.items()},
        )
