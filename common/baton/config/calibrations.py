"""Calibration files, and where they are kept. docs/step-caches.md gives the format."""

import os
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError, model_validator

from baton.client.files import write_file
from baton.config.checkpoint import Checkpoint
from baton.config.step_caches import CONFIGS, lacking, parse_config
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
        path = folder / f"{self.backend}.json"
        write_file(path, self.model_dump_json(indent=1).encode() + b"\n")
        return path


def user_folder() -> Path:
    """Returns the user's calibration folder, which has a subfolder for each model's identity."""
    return Path(os.path.expanduser(os.environ.get("XDG_DATA_HOME") or "~/.local/share"), "baton", "calibration")


def read_folder(folder: Path) -> list[Calibration]:
    return [_read(path) for name in CONFIGS if (path := folder / f"{name}.json").exists()]


def find_calibrations(checkpoint: Checkpoint, given: str | None) -> list[Calibration]:
    """Returns every calibration that may be for this model, the preferred one first."""
    if given:
        if found := read_folder(Path(os.path.expanduser(given))):
            return found
        raise unusable(f"calibration: {given} is not a folder that `baton calibrate -o` has written to")
    folders = sorted(user_folder().glob(f"{checkpoint.fingerprint}-*"))
    if checkpoint.folder:
        folders.append(checkpoint.folder / "calibration")
    return [found for folder in folders for found in read_folder(folder)]


def _read(path: Path) -> Calibration:
    try:
        return Calibration.model_validate_json(path.read_text("utf-8-sig", "replace"))
    except ValidationError as error:
        raise explain(f"{path} is no calibration that this version of Baton can read", error) from error
