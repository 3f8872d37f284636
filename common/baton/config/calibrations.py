"""Calibration files, and where they are kept. docs/calibration.md gives the formats."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from baton.client.files import write_file
from baton.config.checkpoint import Checkpoint
from baton.config.choices import FITTED, OWN
from baton.config.folders import data_folder
from baton.config.solvers import FittedConfig, parse_fitted, solver_name
from baton.config.step_caches import CONFIGS, backend_name, lacking, parse_config
from baton.config.strict import Strict
from baton.errors import BatonError, explain, unusable


class Trial(BaseModel):
    config: dict[str, Any]
    computed: float  # steps; the mean over the prompts, like `psnr`
    psnr: float
    psnr_error: float  # the standard error of that mean


class Calibration(BaseModel):
    version: Literal[1]
    backend: str
    model: str  # `Model.identity`
    steps: int
    guidance: float | None = None  # None is the server's default
    target_psnr: float
    fitted: dict[str, Any]
    recommended: dict[str, Any]
    trials: list[Trial]
    fewer_steps: list[Trial]

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if self.backend not in CONFIGS:
            raise ValueError(f"unknown backend {self.backend!r}")
        try:
            config = parse_config(self.backend, self.recommended | self.fitted)
        except BatonError as error:
            raise ValueError(str(error)) from error
        if lacking(config):
            raise ValueError(f"fitted has no {lacking(config)}")
        return self

    def write(self, folder: Path) -> Path:
        return _write(self, folder / f"{self.backend}.json")


class PresetOptions(Strict):
    steps: Annotated[int, Field(ge=1, le=1000)]
    solver: str = OWN
    solver_config: FittedConfig | None = None
    cache_backend: str = "none"
    cache_config: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        try:
            parse_config(backend_name(self.cache_backend), self.cache_config)
            if solver_name(self.solver) == FITTED:
                parse_fitted(self.solver_config.model_dump() if self.solver_config else {})
        except BatonError as error:
            raise ValueError(str(error)) from error
        return self


class Preset(BaseModel):
    """Request options that stand in for the full schedule: the fitted solver, or the `fast` setting."""

    version: Literal[1]
    name: Literal["fitted", "fast"]
    model: str  # `Model.identity`
    steps: int
    guidance: float | None = None  # None is the server's default
    task: str = "image"
    target_psnr: float | None = None  # that the `fast` setting was chosen for
    options: PresetOptions
    chosen: Trial
    trials: dict[str, list[Trial]]  # all that was measured, by method

    def write(self, folder: Path) -> Path:
        return _write(self, folder / f"{self.name}.json")


def _write(content: BaseModel, path: Path) -> Path:
    write_file(path, content.model_dump_json(indent=1).encode() + b"\n")
    return path


def user_folder() -> Path:
    """Returns the user's calibration folder, which has a subfolder for each model's identity."""
    return data_folder() / "calibration"


def read_folder(folder: Path) -> list[Calibration | Preset]:
    kinds: dict[str, type[Calibration | Preset]] = dict.fromkeys(CONFIGS, Calibration)
    kinds |= {"fitted": Preset, "fast": Preset}
    return [_read(path, kind) for name, kind in kinds.items() if (path := folder / f"{name}.json").exists()]


def find_calibrations(checkpoint: Checkpoint, given: str | None) -> list[Calibration | Preset]:
    """Returns every calibration that may be for this model, the preferred one first."""
    if given:
        if found := read_folder(Path(os.path.expanduser(given))):
            return found
        raise unusable(f"calibration: {given} is not a folder that `baton calibrate -o` has written to")
    folders = sorted(user_folder().glob(f"{checkpoint.fingerprint}-*"))
    if checkpoint.folder:
        folders.append(checkpoint.folder / "calibration")
    return [found for folder in folders for found in read_folder(folder)]


def _read(path: Path, kind: type[Calibration | Preset]) -> Calibration | Preset:
    try:
        return kind.model_validate_json(path.read_text("utf-8-sig", "replace"))
    except ValidationError as error:
        raise explain(f"{path} is no calibration that this version of Baton can read", error) from error
