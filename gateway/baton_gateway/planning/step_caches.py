"""Which step cache a request gets: its own choice, the server's default, and what calibration found for the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from grpc import StatusCode

from baton.config.calibrations import Calibration
from baton.config.checkpoint import Checkpoint
from baton.config.choices import OWN
from baton.config.settings import ModelSettings
from baton.config.step_caches import CONFIGS, CacheConfig, backend_name, lacking, parse_config
from baton.config.strength import first_step
from baton.errors import BatonError, invalid
from baton.v1.stage_pb2 import DitWork
from baton_gateway.planning.request import Request


def _advice(backend: str) -> str:
    return f"run `baton calibrate MODEL --cache-backend {backend}` and restart the server"


@dataclass(frozen=True)
class Choice:
    config: CacheConfig | None
    calibration: Calibration | None = None  # when some of its numbers are in use
    untuned: bool = False  # it has neither settings nor a calibration
    is_recommended: bool = False  # its settings are those that the calibration chose

    def within(self, difference: str, has_adapters: bool) -> tuple[CacheConfig | None, tuple[str, ...]]:
        """The settings that hold for a request, and notices. `difference` is from `difference_from`."""
        if self.config and self.untuned:
            backend = self.config.backend
            untuned = f"{backend} is not calibrated for this model, so it has its defaults"
            return self.config, (f"{untuned}; to tune it, {_advice(backend)}.",)
        if not (used := self.calibration):
            return self.config, ()
        if difference and self.is_recommended:  # a threshold that suits 50 steps can ruin a picture of 10
            notice = f"{used.backend} was calibrated {difference}, so it has its defaults here."
            return parse_config(used.backend, used.fitted), (notice,)
        if difference or has_adapters:
            notice = f"{used.backend} was calibrated {difference or 'without adapters'}"
            return self.config, (f"{notice}, so its quality here is not known.",)
        return self.config, ()


def difference_from(calibration: Calibration, dit: DitWork, request: Request, same_guidance: bool) -> str:
    """Says how the calibration's schedule or guidance differs from the request's, or nothing if neither does."""
    if calibration.steps != dit.steps:
        return f"at {calibration.steps} steps"
    if first_step(dit.steps, dit.redrawing.strength or request.options.get("strength", 1)):
        return "at a strength of 1"
    if dit.solver != OWN:
        return "with the model's own solver"
    return other_schedule(request, same_guidance)


def other_schedule(request: Request, same_guidance: bool) -> str:
    """Says which of the request's options no calibration has."""
    if "sigmas" in request.output["additional_information"]:
        return "without these sigmas"
    if "shift" in request.options:
        return "without a shift"
    if schedule := {"sigmas", "timesteps"} & set(request.options.get("options", ())):
        return f"without these {min(schedule)}"
    return "" if same_guidance else "at another guidance"


class StepCaches:
    def __init__(self, settings: ModelSettings, checkpoint: Checkpoint, calibrations: list[Calibration]) -> None:
        backend, keys = settings.step_cache
        self._backend, self._keys = backend_name(backend), keys or {}
        self._calibrations = calibrations
        # The weights are not known until a worker answers, so at start-up the fingerprint has to do.
        same_shape = (
            found.model for found in self._of(self._backend) if found.model.startswith(checkpoint.fingerprint)
        )
        self._resolve(self._backend, self._keys, next(same_shape, ""))

    def choose(self, request: Request, identity: str, features: Sequence[str]) -> Choice:
        """`features` are the DiT workers', and name the backends that the model's network allows."""
        backend = backend_name(request.cache_backend or self._backend)
        if backend and backend not in features:
            whose = "" if request.cache_backend else ", the server's default"
            allowed = ", ".join([*(name for name in features if name in CONFIGS), "none"])
            raise invalid("cache_backend", f"this model's network does not allow {backend}{whose}; it allows {allowed}")
        return self._resolve(backend, (self._keys if backend == self._backend else {}) | request.cache_config, identity)

    def _of(self, backend: str) -> list[Calibration]:
        return [found for found in self._calibrations if found.backend == backend]

    def _resolve(self, backend: str, keys: dict[str, Any], identity: str) -> Choice:
        config = parse_config(backend, keys)
        if config is None or (keys and not lacking(config)):
            return Choice(config)
        if own := next((found for found in self._of(backend) if found.model == identity), None):
            return Choice(parse_config(backend, (keys or own.recommended) | own.fitted), own, is_recommended=not keys)
        if lacking(config):
            cause = "its calibration is another model's" if self._of(backend) else "it has no calibration"
            problem = f"{backend} needs {lacking(config)} for this model, and {cause}; {_advice(backend)}"
            raise BatonError(StatusCode.FAILED_PRECONDITION, problem, "cache_backend")
        return Choice(config, untuned=True)
