"""Masks and strength on the miniature, over HTTP and from the command line. gRPC's answers are the reference."""

import base64
import hashlib
import io
import json

import numpy as np
import pytest
from PIL import Image

from baton import Client
from tests.support.cases import psnr
from tests.support.processes import baton
from tests.support.web import openai_client, send

OWL = "an owl at night"
QUICK = {"seed": 3, "num_inference_steps": 4}
EDITS, GENERATIONS, CHAT = "/v1/images/edits", "/v1/images/generations", "/v1/chat/completions"
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
MARKED = np.pad(np.ones((30, 20), bool), ((4, 30), (11, 33)))
WHITE = Image.fromarray(MARKED)
HOLE = Image.merge("RGBA", [*PHOTO.split(), Image.fromarray(~MARKED).convert("L")])


def png(picture):
    picture.save(file := io.BytesIO(), "png")
    return file.getvalue()


def url(picture):
    return "data:image/png;base64," + base64.b64encode(png(picture)).decode()


def picture(encoded):
    return Image.open(io.BytesIO(base64.b64decode(encoded.rpartition(",")[2])))


@pytest.fixture(scope="module")
def drawn(miniature):
    with Client(miniature.address) as client:
        yield lambda **options: client.generate(OWL, images=[PHOTO], seed=3, steps=4, **options).images[0].to_pil()


def test_over_http_the_transparent_part_is_redrawn(miniature, drawn):
    with openai_client(miniature) as api:
        kept, whole = (
            picture(api.images.edit(prompt=OWL, image=png(PHOTO), mask=png(HOLE), extra_body=extra).data[0].b64_json)
            for extra in (QUICK, QUICK | {"keep_unmasked": False, "strength": 0.5})
        )
    body = QUICK | {"prompt": OWL, "images": [{"image_url": url(PHOTO)}], "mask": {"image_url": url(HOLE)}}
    from_json = picture(send(miniature, EDITS, body)[1]["data"][0]["b64_json"])
    expected = drawn(mask=WHITE)
    assert min(psnr(kept, expected), psnr(from_json, expected)) > 60
    assert np.array_equal((np.asarray(kept) != np.asarray(PHOTO)).any(axis=2), MARKED)
    assert psnr(whole, drawn(mask=WHITE, keep_unmasked=False, strength=0.5)) > 60


def test_a_chat_redraws_an_attached_picture(miniature, drawn):
    parts = [{"type": "text", "text": OWL}, {"type": "image_url", "image_url": {"url": url(PHOTO)}}]
    _, answer = send(miniature, CHAT, QUICK | {"messages": [{"role": "user", "content": parts}], "strength": 0.5})
    [part] = answer["choices"][0]["message"]["content"]
    assert psnr(picture(part["image_url"]["url"]), drawn(strength=0.5)) > 60


EDIT = {"prompt": "a", "image": url(PHOTO)}


@pytest.mark.parametrize(
    ("path", "body", "param", "problem"),
    [
        (EDITS, EDIT | {"mask": url(WHITE)}, "mask", "no transparent pixel"),
        (EDITS, EDIT | {"mask": url(HOLE.resize((32, 32)))}, "mask", "32x32"),
        (EDITS, EDIT | {"mask": {"file_id": "file-1"}}, "mask.file_id", "not supported"),
        (EDITS, EDIT | {"mask": {"image_url": "mask.png"}}, "mask.image_url", "data URL"),
        (EDITS, EDIT | {"image": [url(PHOTO)] * 2, "mask": url(HOLE)}, "image", "has 2 pictures"),
        (EDITS, EDIT | {"strength": 2}, "strength", "1"),
        (EDITS, EDIT | {"model": "text"}, "model", "does not do the task image"),
        (GENERATIONS, {"prompt": "a", "strength": 0.5}, "strength", "unknown field"),
        (GENERATIONS, {"prompt": "a", "control": [url(PHOTO)]}, "control", "must be an object"),
        (GENERATIONS, {"prompt": "a", "control": {"depth": "depth.png"}}, "control.depth", "data URL"),
        (GENERATIONS, {"prompt": "a", "control": {"depth": url(PHOTO)}}, "control", "stock pipeline"),
        (GENERATIONS, {"prompt": "a", "options": {"eta": 1}}, "options", "stock pipeline"),
        (CHAT, {"messages": [{"role": "user", "content": "a"}], "strength": 0.5}, "messages", "a picture is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_http_field(miniature, path, body, param, problem):
    status, answer = send(miniature, path, body)
    assert (status, answer["error"]["param"]) == (400, param)
    assert answer["error"]["message"].startswith(f"{param}: ")
    assert problem in answer["error"]["message"]


def test_the_model_and_the_openapi_document_list_what_editing_takes(miniature):
    model = send(miniature, "/v1/models/miniature")[1]
    assert {"redraw", "inpaint"} <= set(model["tasks"])
    assert ("previews" in model["features"], model["controlnets"], model["options"]) == (True, [], {})
    schemas = send(miniature, "/openapi.json")[1]["components"]["schemas"]
    editing = {"mask", "strength", "keep_unmasked", "control", "control_scale", "options"}
    assert editing <= set(schemas["Edit"]["properties"])
    assert editing & set(schemas["_Generation"]["properties"]) == {"control", "control_scale", "options"}


def test_the_command_line_inpaints_and_records_the_masks_hash(miniature, drawn, tmp_path):
    PHOTO.save(tmp_path / "photo.png")
    (tmp_path / "mask.png").write_bytes(png(WHITE))
    flags = "--image photo.png --mask mask.png --strength 0.75 --seed 3 --steps 4 -o out.png"
    done = baton("generate", OWL, *flags.split(), "--target", miniature.address, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    out = Image.open(tmp_path / "out.png")
    assert psnr(out, drawn(mask=WHITE, strength=0.75)) > 60
    assert json.loads(out.text["baton"])["settings"]["mask"] == f"sha256:{hashlib.sha256(png(WHITE)).hexdigest()}"
