"""A tiny SDXL with a ControlNet, served in two stages: every task, through each of the interfaces."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from baton import Preview
from tests.support.cases import psnr, raises
from tests.support.processes import baton, running
from tests.support.stock import in_batons_terms
from tests.support.web import openai_client
from tests.support.zoo import ZOO, Reference, controlnet_folder, picture, requests_for, save

CASES = {(case.task, case.control): case for case in ZOO["sdxl"].cases}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save("sdxl", folder := tmp_path_factory.mktemp("stock") / "sdxl")
    return folder


@pytest.fixture(scope="module")
def flags(folder):
    return folder, f"--controlnet=edges={controlnet_folder(folder)}", "--dtype=float32", "--threads=1"


@pytest.fixture(scope="module")
def stack(flags):
    with running("serve", *flags, "--http-port=0", "--replicas=dit=2") as served:
        yield served


@pytest.fixture(scope="module")
def reference(folder):
    return Reference("sdxl", folder)


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("case", CASES.values(), ids=str)
def test_each_task_draws_diffusers_picture_with_a_preview(client, reference, case):
    request = requests_for(ZOO["sdxl"], case)[2]
    *events, result = client.stream(**in_batons_terms(request), previews=1)
    assert psnr(result.images[0].to_pil(), reference.draw(case, **request)) >= 50
    assert [stage.stage for stage in result.timings.stages] == ["encoder", "dit"]
    assert sum(isinstance(event, Preview) for event in events) == 1


def test_the_server_and_a_dry_run_say_what_it_does(client, stack, flags):
    [model] = client.models()
    assert (model.tasks, model.controlnets) == (["image", "redraw", "inpaint", "control"], ["edges"])
    assert model.features == ["stages", "batching", "previews", "step_cache"]
    said = baton("status", "--target", stack.address).stdout.partition("\n\n")[2]
    assert "guidance_rescale: number; default 0.0" in said
    assert said in baton("serve", *flags, "--dry-run").stdout


def test_openais_mask_is_transparent_where_it_draws_and_keeps_the_rest_exactly(stack):
    photo, mask = picture("64x64", 0), Image.new("RGBA", (64, 64), "black")
    mask.paste((0, 0, 0, 0), (0, 0, 32, 64))
    with openai_client(stack) as api:
        answer = api.images.edit(
            prompt="a cat", image=png(photo), mask=png(mask), extra_body={"num_inference_steps": 3}
        )
    got, given = np.asarray(Image.open(io.BytesIO(base64.b64decode(answer.data[0].b64_json)))), np.asarray(photo)
    assert (got[:, 32:] == given[:, 32:]).all()
    assert (got[:, :32] != given[:, :32]).mean() > 0.9


@pytest.mark.parametrize(
    ("request_", "field", "message"),
    [
        ({"images": [picture("64x64", 0)], "mask": Image.new("L", (96, 64), 255)}, "mask", "96x64"),
        ({"images": [picture("64x64", 0)], "strength": 1.5}, "strength", "1.5"),
        ({"mask": Image.new("L", (64, 64), 255)}, "images", "mask needs one"),
        ({"images": [picture("64x64", 0)] * 2}, "images", "takes one"),
        ({"control": {"depth": picture("64x64", 0)}}, "control", "it has edges"),
        ({"options": {"rescale": 1}}, "options", "takes .*guidance_rescale"),
        ({"cache_backend": "sea_cache"}, "cache_backend", "it allows step_cache"),
    ],
)
def test_a_bad_request_names_its_field(client, request_, field, message):
    with raises("INVALID_ARGUMENT", message, field):
        client.generate("a cat", steps=2, **request_)


def test_an_edit_outlives_its_worker(stack, client, reference):
    case = CASES["inpaint", False]
    request = requests_for(ZOO["sdxl"], case)[1] | {"steps": 60}
    events = client.stream(**in_batons_terms(request))
    next(event for event in events if hasattr(event, "total"))
    [busy] = [replica for replica in client.models()[0].replicas if replica.stage == "dit" and replica.running]
    stack.worker_at(busy.address).kill()
    *_, result = events
    assert result.retries == 1
    assert psnr(result.images[0].to_pil(), reference.draw(case, **request)) >= 50
