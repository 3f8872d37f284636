"""The fitted solver and the fast preset, from `baton calibrate` to a served request."""

import json
import shutil
import statistics

import pytest
from PIL import Image

from baton import BatonError, Client
from baton.config.calibrations import read_folder
from tests.support.cases import ROOT, psnr
from tests.support.processes import baton, running
from tests.support.stock import saved_stock
from tests.support.web import openai_client

FOX = {"prompt": "an owl in the snow", "seed": 77, "mode": "direct"}


def picture(result):
    return result.images[0].to_pil()


def test_the_miniature_ships_both_and_they_beat_as_many_plain_steps(miniature):
    with Client(miniature.address) as client:
        assert client.models()[0].calibrated == ["fast", "fitted"]
        full = picture(client.generate(**FOX))
        for change in ({"solver": "fitted"}, {"preset": "fast"}):
            result = client.generate(**FOX, **change)
            plain = client.generate(**FOX, steps=round(result.steps.computed))
            assert (result.steps.total, result.notices) == (50, [])
            assert result.steps.computed <= 8
            assert psnr(picture(result), full) > psnr(picture(plain), full) + 3
    answer = openai_client(miniature).images.generate(prompt="a fox", extra_body={"preset": "fast"})
    assert answer.notices == []


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"steps": 6}, "at 50 steps"),
        ({"guidance": 4}, "at another guidance"),
        ({"shift": 2}, "without a shift"),
        ({"images": [Image.new("RGB", (64, 64))], "strength": 0.2}, "for the task image"),
    ],
)
def test_elsewhere_a_request_gets_the_ordinary_picture_and_a_notice(miniature, change, said):
    with Client(miniature.address) as client:
        ordinary = client.generate(**FOX, **change)
        for option, title in (({"solver": "fitted"}, "fitted solver"), ({"preset": "fast"}, "fast preset")):
            result = client.generate(**FOX, **change, **option)
            assert f"The {title} was calibrated {said}, so the full schedule runs." in result.notices
            assert result.steps == ordinary.steps
            assert psnr(picture(result), picture(ordinary)) >= 55


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"preset": "fast", "solver": "unipc"}, "preset"),
        ({"preset": "quick"}, "preset"),
        ({"solver": "fitted", "cache_backend": "sea_cache"}, "solver"),
        ({"solver": "euler_ancestral"}, "solver"),
        ({"solver_config": {"steps": [0]}}, "solver_config"),
        ({"solver": "fitted", "solver_config": {"steps": [0], "levels": [1], "weights": [[1]]}}, "solver_config"),
        ({"solver": "unipc", "model": "text", "mode": None}, "solver"),
    ],
)
def test_options_that_cannot_hold_are_refused_by_name(miniature, options, field):
    with Client(miniature.address) as client, pytest.raises(BatonError) as refusal:
        client.generate(**FOX | options)
    assert refusal.value.field == field


def test_a_default_preset_gives_way_to_a_requests_own_choice_and_other_weights_get_none(tmp_path):
    shutil.copytree(ROOT / "common/baton/miniature/calibration", tmp_path / "own")
    fitted = json.loads((tmp_path / "own/fitted.json").read_text())
    (tmp_path / "own/fitted.json").write_text(json.dumps(fitted | {"model": "another"}))
    flags = ["--default", "preset=fast", "--calibration", tmp_path / "own", "--dtype", "float32"]
    with running("serve", *flags) as served, Client(served.address) as client:
        assert client.generate(**FOX).steps.computed <= 8
        for change in ({"preset": "none"}, {"solver": "unipc"}):
            result = client.generate(**FOX, **change)
            assert (result.steps.computed, result.notices) == (50, [])
        result = client.generate(**FOX, solver="fitted", steps=4)
        assert "is not calibrated for these weights" in result.notices[0]


@pytest.mark.slow
def test_calibrating_a_pipeline_that_adds_noise_follows_ddim(tmp_path):
    saved_stock(model := tmp_path / "model", keys={"clip_sample": False, "beta_end": 0.004})
    with running("serve", model) as served:
        flags = ["--target", served.address, "--steps", 12, "-o", tmp_path / "found"]
        done = baton("calibrate", *flags, "--solver", "fitted", "--passes", 3)
        assert (done.returncode, "12 steps of ddim are the reference" in done.stderr) == (0, True), done.stderr
        assert baton("calibrate", *flags, "--psnr", 25).returncode == 0
    fitted, fast = read_folder(tmp_path / "found")
    assert fast.chosen.psnr >= 25 and set(fast.trials) == {"fitted", "fewer steps", "dpmpp_2m", "unipc", "step_cache"}
    assert Image.open(tmp_path / "found/fast.png").width > 500

    with running("serve", model, "--calibration", tmp_path / "found") as served, Client(served.address) as client:

        def score(**change):
            pairs = [(client.generate(seed=seed, **change), seed) for seed in range(500, 504)]
            full = [client.generate(seed=seed, solver="ddim", steps=12) for _, seed in pairs]
            return statistics.fmean(psnr(picture(own), picture(b)) for (own, _), b in zip(pairs, full, strict=True))

        assert client.generate(solver="fitted").steps.computed == 3
        assert score(solver="fitted") > score(solver="ddim", steps=3) + 3
        assert score(solver="fitted") == pytest.approx(fitted.chosen.psnr, abs=4)
        assert client.generate(preset="fast").steps.computed == pytest.approx(fast.chosen.computed, abs=1)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--solver", "fitted"], "--passes: and --solver fitted go together"),
        (["--solver", "unipc", "--passes", 4], "only fitted has"),
        (["--solver", "fitted", "--passes", 4, "--psnr", 30], "--psnr: would do nothing"),
    ],
)
def test_flags_that_do_not_go_together_are_refused_before_a_model_loads(flags, said):
    assert said in baton("calibrate", *flags).stderr


def test_the_presets_of_version_1_still_open():
    fitted, fast = read_folder(ROOT / "tests/data/presets-v1")
    assert (len(fitted.options.solver_config.weights), fast.target_psnr) == (5, 44)
