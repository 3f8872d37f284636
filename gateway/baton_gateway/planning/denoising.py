"""How a request is denoised: its preset, its solver and its step cache, with what calibration found for the model."""

from dataclasses import replace

import structlog

from baton.config.calibrations import Calibration, Preset, find_calibrations
from baton.config.checkpoint import Checkpoint
from baton.config.choices import FITTED, OWN
from baton.config.settings import ModelSettings
from baton.config.step_caches import backend_name
from baton.errors import invalid
from baton_gateway.planning.edits import task_of
from baton_gateway.planning.families import BasePrompter, Work
from baton_gateway.planning.request import Request
from baton_gateway.planning.step_caches import StepCaches, difference_from, other_schedule

log = structlog.get_logger()

_TITLES = {"fast": "The fast preset", FITTED: "The fitted solver"}
_COMMANDS = {"fast": "baton calibrate MODEL", FITTED: "baton calibrate MODEL --solver fitted --passes K"}


class Denoising:
    def __init__(self, settings: ModelSettings, checkpoint: Checkpoint, prompter: BasePrompter) -> None:
        found = find_calibrations(checkpoint, settings.calibration)
        of_caches = [own for own in found if isinstance(own, Calibration)]
        self._presets = [own for own in found if isinstance(own, Preset)]
        if found:
            backends, presets = {own.backend for own in of_caches}, {own.name for own in self._presets}
            log.info("calibrations read", backends=sorted(backends), presets=sorted(presets))
        self._step_caches = StepCaches(settings, checkpoint, of_caches)
        self._prompter = prompter
        self._default_guidance = settings.defaults.get("guidance")

    def calibrated(self, identity: str) -> list[str]:
        return sorted({preset.name for preset in self._presets if preset.model == identity})

    def work(self, request: Request, identity: str, has_adapters: bool) -> Work:
        _check_solver(request)
        _check_video_options(request)
        notices: tuple[str, ...] = ()
        if name := _wanted_preset(request):
            request, notices = self._with_preset(request, name, identity, has_adapters)
        if request.output["solver"] == FITTED:
            request = replace(request, cache_backend="none")  # in place of the server's default
        work = self._with_step_cache(request, identity, has_adapters)
        return replace(work, notices=work.notices + notices)

    def _with_preset(
        self, request: Request, name: str, identity: str, has_adapters: bool
    ) -> tuple[Request, tuple[str, ...]]:
        """Gives the request the preset's options or, where they are not known to hold, the model's own solver."""
        ordinary = replace(request, output=request.output | {"solver": OWN})
        preset = next((own for own in self._presets if (own.name, own.model) == (name, identity)), None)
        if preset is None:
            notice = f"{_TITLES[name]} is not calibrated for these weights, so the full schedule runs"
            return ordinary, (f"{notice}; run `{_COMMANDS[name]}` and restart the server.",)
        if difference := self._difference_from(preset, request):
            return ordinary, (f"{_TITLES[name]} was calibrated {difference}, so the full schedule runs.",)

        options = preset.options.model_dump()
        output = request.output | {key: options.pop(key) for key in ("solver", "solver_config")}
        notice = f"{_TITLES[name]} was calibrated without adapters, so its quality here is not known."
        return replace(request, output=output, **options), (notice,) if has_adapters else ()

    def _difference_from(self, preset: Preset, request: Request) -> str:
        assert request.dit_info
        task, _ = task_of(request, self._prompter.tasks_with(request.dit_info))
        if request.steps not in (None, preset.steps):
            return f"at {preset.steps} steps"
        if task != preset.task or request.options.get("control"):
            return f"for the task {preset.task}"
        return other_schedule(request, self._has_guidance_of(preset, request))

    def _with_step_cache(self, request: Request, identity: str, has_adapters: bool) -> Work:
        assert request.dit_info
        choice = self._step_caches.choose(request, identity, request.dit_info.features)
        steps = request.steps or (choice.config.num_inference_steps if choice.config else None)
        work = self._prompter.work(replace(request, steps=steps))
        if not (choice.config and work.dit):
            return work
        difference = ""
        if used := choice.calibration:
            difference = difference_from(used, work.dit, request, self._has_guidance_of(used, request))
        config, notices = choice.within(difference, has_adapters)
        assert config
        work.dit.cache_backend = config.backend
        work.dit.cache_config.update(config.model_dump(exclude_unset=True))
        return replace(work, notices=work.notices + notices)

    def _has_guidance_of(self, calibration: Calibration | Preset, request: Request) -> bool:
        guidance = self._default_guidance if calibration.guidance is None else calibration.guidance
        calibrated = replace(request, options={}, guidance=guidance, true_cfg_scale=None, negative_prompt="")
        return self._prompter.guidance_scales(calibrated) == self._prompter.guidance_scales(request)


def _check_solver(request: Request) -> None:
    assert request.dit_info
    solver, allowed = request.output["solver"], request.dit_info.solvers or [OWN]
    if solver not in allowed:
        raise invalid("solver", f"{solver} does not fit this model; its solvers are {', '.join(allowed)}")
    if solver == FITTED and (backend_name(request.cache_backend) or request.cache_config):
        raise invalid("solver", "fitted needs each of its passes computed, so it cannot go with a step cache")


def _check_video_options(request: Request) -> None:
    assert request.dit_info
    if any(task.frame_multiple for task in request.dit_info.tasks):
        return
    for name in ("frames", "fps"):
        if name in request.options:
            raise invalid(name, "is for a video, and this model draws pictures")
    if request.output["format"] == "mp4":
        raise invalid("format", "mp4 is for a video, and this model draws pictures")


def _wanted_preset(request: Request) -> str | None:
    if request.options.get("preset") == "fast":
        if chosen := [name for name in ("solver", "cache_backend", "cache_config") if request.options.get(name)]:
            raise invalid("preset", f"fast chooses the solver and the step cache, so it cannot go with {chosen[0]}")
        return "fast"
    return FITTED if request.output["solver"] == FITTED and not request.output["solver_config"] else None
