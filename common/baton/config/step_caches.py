"""The step caches' names and settings. docs/step-caches.md explains them; the algorithms are in the DiT worker."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from google.protobuf.json_format import MessageToDict
from google.protobuf.struct_pb2 import Struct
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from baton.errors import describe_errors, invalid

Order = Annotated[int, Field(ge=0, le=8)]  # each degree keeps one more residual


class CacheConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    backend: ClassVar[str]

    num_inference_steps: Annotated[int, Field(ge=1, le=1000)] | None = None  # for a request that gives no steps

    def _needs(self, key: str, other: str) -> None:
        if getattr(self, key) != type(self).model_fields[key].default and not getattr(self, other):
            raise ValueError(f"{key} would do nothing without {other}")

    def _ignored(self, because: str, *keys: str) -> None:
        if changed := [key for key in keys if getattr(self, key) != type(self).model_fields[key].default]:
            raise ValueError(f"{changed[0]} would do nothing with {because}")


class CacheDitConfig(CacheConfig):
    backend = "cache_dit"

    Fn_compute_blocks: PositiveInt = 1
    Bn_compute_blocks: NonNegativeInt = 0
    max_warmup_steps: NonNegativeInt = 4
    residual_diff_threshold: float = 0.24
    max_cached_steps: int = -1
    max_continuous_cached_steps: int = 3
    enable_taylorseer: bool = False
    taylorseer_order: Order = 1
    scm_steps_mask_policy: Literal["slow", "medium", "fast", "ultra"] | None = None
    scm_steps_policy: Literal["dynamic", "static"] = "dynamic"
    force_refresh_step_hint: PositiveInt | None = None
    force_refresh_step_policy: Literal["once", "repeat"] = "once"
    independent_branches: bool = False

    @model_validator(mode="after")
    def _all_has_an_effect(self) -> Self:
        self._needs("taylorseer_order", "enable_taylorseer")
        self._needs("scm_steps_policy", "scm_steps_mask_policy")
        self._needs("force_refresh_step_policy", "force_refresh_step_hint")
        if self.scm_steps_policy == "static":
            self._ignored("a static mask", "residual_diff_threshold", "max_cached_steps", "max_continuous_cached_steps")
        return self


class TeaCacheConfig(CacheConfig):
    backend = "tea_cache"

    rel_l1_thresh: PositiveFloat | None = None
    coefficients: Annotated[list[float], Field(min_length=5, max_length=5)] | None = None
    tea_calibrate: bool = False

    @model_validator(mode="after")
    def _all_has_an_effect(self) -> Self:
        if self.tea_calibrate:
            self._ignored("tea_calibrate", "rel_l1_thresh", "coefficients")
        return self


class MagCacheConfig(CacheConfig):
    backend = "mag_cache"

    mag_threshold: PositiveFloat = 0.24
    mag_max_skip_steps: PositiveInt = 5
    mag_retention_ratio: Annotated[float, Field(gt=0, lt=1)] = 0.1
    mag_ratios: Annotated[list[NonNegativeFloat], Field(min_length=1)] | None = None
    mag_calibrate: bool = False

    @model_validator(mode="after")
    def _all_has_an_effect(self) -> Self:
        if self.mag_calibrate:
            self._ignored("mag_calibrate", "mag_threshold", "mag_max_skip_steps", "mag_retention_ratio", "mag_ratios")
        return self


class SeaCacheConfig(CacheConfig):
    backend = "sea_cache"

    sea_threshold: NonNegativeFloat = 0.25
    sea_residual_order: Order = 1
    sea_max_consecutive_cached: NonNegativeInt = 2
    sea_power_exp: PositiveFloat = 3.0


class StepCacheConfig(CacheConfig):
    backend = "step_cache"

    step_cache_dit_enabled: bool = True
    velocity_sim_thresholds: list[float] = [0.95, 0.93]
    velocity_skip_countdowns: list[PositiveInt] = [4, 2]
    step_cache_dit_min_history: Annotated[int, Field(ge=2)] = 2
    step_cache_dit_max_history: int = 2

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.velocity_sim_thresholds) != len(self.velocity_skip_countdowns):
            raise ValueError("velocity_sim_thresholds and velocity_skip_countdowns must be equally long")
        if self.step_cache_dit_max_history < self.step_cache_dit_min_history:
            raise ValueError("step_cache_dit_max_history must be at least step_cache_dit_min_history")
        return self


_KINDS: list[type[CacheConfig]] = [CacheDitConfig, TeaCacheConfig, MagCacheConfig, SeaCacheConfig, StepCacheConfig]
CONFIGS = {kind.backend: kind for kind in _KINDS}
_SPELLINGS = {"stepcache": "step_cache", "step_cache_dit": "step_cache", "none": "", "": ""}


def lacking(config: CacheConfig | None) -> str | None:
    """Returns the key that a calibration must fill in before this step cache can run, if any."""
    match config:
        case TeaCacheConfig(coefficients=None, tea_calibrate=False):
            return "coefficients"
        case MagCacheConfig(mag_ratios=None, mag_calibrate=False):
            return "mag_ratios"
    return None


def backend_name(given: str | None) -> str:
    """Returns the backend's canonical name, or "" for no cache."""
    name = (given or "").strip().lower()
    if name not in CONFIGS and name not in _SPELLINGS:
        raise invalid("cache_backend", f"unknown backend {name[:40]!r}; the backends are {', '.join(CONFIGS)} and none")
    return _SPELLINGS.get(name, name)


def parse_config(backend: str, keys: Mapping[str, Any]) -> CacheConfig | None:
    if not backend:
        if keys:
            raise invalid("cache_config", f"would do nothing without a cache_backend: {', '.join(CONFIGS)}")
        return None
    known = CONFIGS[backend].model_fields
    if unknown := sorted(keys.keys() - known.keys()):
        owner = next((f" (it is {name}'s)" for name, kind in CONFIGS.items() if unknown[0] in kind.model_fields), "")
        raise invalid(
            "cache_config", f"{backend} has no key {unknown[0][:40]!r}{owner}; its keys are {', '.join(known)}"
        )
    try:
        return CONFIGS[backend].model_validate(keys)
    except ValidationError as error:
        raise invalid("cache_config", describe_errors(error)) from error


def read_struct(config: Struct, field: str = "cache_config") -> dict[str, Any]:
    try:
        return MessageToDict(config)
    except ValueError as error:
        raise invalid(field, "has a number that is not finite") from error
