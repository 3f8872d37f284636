"""The reference checkpoint and cases, and the comparisons that they call for."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

from baton import BatonError

ROOT = Path(__file__).parents[2]
CHECKPOINT = ROOT / "tests/data/hunyuan3/checkpoint"
CASES_FOLDER = ROOT / "tests/data/hunyuan3/cases"
CASES = json.loads((CASES_FOLDER / "cases.json").read_text())


def edit_json(path, change):
    path.write_text(json.dumps(json.loads(path.read_text()) | change))


def checkpoint_copy(folder, config=None, generation_config=None, source=CHECKPOINT):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    edit_json(folder / "config.json", config or {})
    edit_json(folder / "generation_config.json", generation_config or {})
    return folder


def checkpoint_for(name, folder):
    return checkpoint_copy(folder, CASES[name].get("config"), CASES[name].get("generation_config"))


def options_for(name):
    options = {key: value for key, value in CASES[name]["request"].items() if key != "pipeline"} | {"temperature": 0}
    return options | ({"images": [CASES_FOLDER / file for file in options["images"]]} if "images" in options else {})


def tensors_of(name):
    return load_file(CASES_FOLDER / f"{name}.safetensors")


def picture_of(name):
    return Image.open(CASES_FOLDER / f"{name}.png")


def psnr(a, b):
    a, b = np.asarray(a, float), np.asarray(b, float)
    assert a.shape == b.shape
    return 10 * np.log10(255**2 / max(((a - b) ** 2).mean(), 1e-12))


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()


def raises(code, match=None, field=None):
    """Expects a BatonError with this status code and, if given, this field."""
    return pytest.raises(BatonError, match=match, check=lambda e: e.code.name == code and field in (None, e.field))
