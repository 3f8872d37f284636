import json
import shutil

import pytest

from baton.cli.stacks import build_stack
from baton.config.calibrations import find_calibrations, read_folder
from baton.config.checkpoint import Checkpoint
from baton.config.settings import read_stack
from tests.support.cases import ROOT, edit_json, raises

VERSION_1 = ROOT / "tests/data/calibration-v1"


def test_a_file_of_version_1_opens_whole_however_it_was_saved(tmp_path):
    text = (VERSION_1 / "tea_cache.json").read_text()
    (tmp_path / "tea_cache.json").write_text(text, "utf-8-sig", newline="\r\n")
    for folder in (VERSION_1, tmp_path):
        [calibration] = read_folder(folder)
        assert calibration.model_dump() == json.loads(text) | {"guidance": None}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "version"),
        ({"fitted": {}}, "has no coefficients"),
        ({"recommended": {"tau": 1}}, "no key 'tau'"),
        ({"backend": "deep"}, "unknown backend"),
    ],
)
def test_a_file_that_cannot_serve_is_named(tmp_path, change, words):
    edit_json(shutil.copytree(VERSION_1, tmp_path / "c") / "tea_cache.json", change)
    with raises("FAILED_PRECONDITION", f"tea_cache.json.*{words}"):
        find_calibrations(Checkpoint(None), str(tmp_path / "c"))


def test_a_folder_without_calibrations_is_a_mistake(tmp_path):
    with raises("FAILED_PRECONDITION", "calibration:"):
        find_calibrations(Checkpoint(None), str(tmp_path))


def test_flags_reach_the_models_that_draw_and_replace_another_backends_settings(tmp_path):
    (path := tmp_path / "stack.yaml").write_text(
        "version: 1\nmodels:\n"
        "  a: {cache_backend: sea_cache, cache_config: {sea_threshold: 1}, calibration: fitted}\n"
        "  b: {pipeline: hunyuan_image3_ar}\n"
    )
    assert read_stack(path).models["a"].calibration == str(tmp_path / "fitted")
    for backend, config in (("SEA_cache", {"sea_threshold": 1}), ("tea_cache", None)):
        a, b = build_stack(None, None, path, {}, {}, {}, {"cache_backend": backend}).models.values()
        assert (a.cache_backend, a.cache_config, b.cache_backend) == (backend, config, None)
    with raises("INVALID_ARGUMENT", field="--cache-backend"):
        build_stack(None, "hunyuan_image3_ar", None, {}, {}, {}, {"cache_backend": "tea_cache"})
