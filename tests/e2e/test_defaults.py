"""A model's request defaults, from flags and from a stack file."""

import json

import numpy as np
import pytest

from baton.config.checkpoint import MINIATURE
from tests.support.processes import baton, running
from tests.support.web import send

CAT = {"prompt": "a cat", "seed": 1}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    drawing = {"steps": 9, "size": "96x64", "negative_prompt": "snow", "quality": 20, "cache_backend": "step_cache"}
    models = {"image": {"defaults": drawing}, "text": {"pipeline": "hunyuan_image3_ar"}}
    path = tmp_path_factory.mktemp("defaults") / "stack.yaml"
    path.write_text(json.dumps({"version": 1, "http_port": 0, "models": models}))
    flags = ["--default", "steps=3", "--default=mode=Direct", "--dtype=float32"]
    with running("serve", "--config", path, *flags, "--default", "max-tokens=2") as served:
        yield served


def test_defaults_fill_what_a_request_leaves_unset(client):
    result = client.generate(**CAT)
    assert (result.steps.total, result.text, result.step_cache.backend) == (3, "", "step_cache")
    assert (result.images[0].width, result.images[0].mime_type) == (96, "image/png")
    assert result.images != client.generate(**CAT, negative_prompt=" ").images
    rough, fine = (client.generate(**CAT, format="jpeg", quality=quality).images[0] for quality in (None, 90))
    assert len(rough.data) < len(fine.data)
    assert len(client.generate("a cat", model="text", temperature=100, seed=1).token_ids) == 2


def test_a_requests_own_options_win(client):
    result = client.generate(**CAT, steps=2, size="64x64", cache_backend="none")
    assert (result.steps.total, result.images[0].width, result.step_cache) == (2, 64, None)
    channels = json.loads((MINIATURE / "config.json").read_text())["vae"]["latent_channels"]
    given = {"sigmas": [1, 0.5], "latents": np.zeros((channels, 4, 4), np.float32)}
    result = client.generate(**CAT, additional_information=given, cache_backend="none")
    assert (result.steps.total, result.images[0].width, result.notices) == (2, 64, [])


def test_a_default_that_conflicts_with_the_request_gives_way_with_a_notice(client):
    [notice] = client.generate(**CAT, guidance=1, cache_backend="none").notices
    assert "default does not fit" in notice
    assert "negative_prompt" in notice


def test_they_hold_over_http(stack):
    assert send(stack, "/v1/images/generations", CAT)[1]["size"] == "96x64"


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--default=steps"], "must be OPTION=VALUE"),
        (["--default=step=3"], "step is no option"),
        (["--default=seed=3"], "seed belongs to one request"),
        (["--default=steps=0"], "steps: must be from 1 to 1000"),
        (["--default=steps=many"], "steps: is out of range or of the wrong type"),
        (["--default=format=gif", "--default=quality=5"], "format: must be one of"),
        (["--default=steps=3", "--default=steps=4"], "gives steps twice"),
        (["--default=steps=3", "--pipeline=hunyuan_image3_ar"], "steps would do nothing"),
        (["--default=cache_backend=sea_cache", "--cache-backend=tea_cache"], "both by itself and among the defaults"),
        (["--default=true_cfg_scale=2", "--pipeline=hunyuan_image3_dit"], "do not fit it: true_cfg_scale"),
    ],
)
def test_a_bad_default_is_refused_at_start_up(flags, problem):
    run = baton("serve", "--port=0", *flags)
    assert run.returncode != 0
    assert problem in run.stderr
