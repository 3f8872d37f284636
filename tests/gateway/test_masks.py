"""Masks as users save them, and the pictures of a request."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

from baton.client.requests import build_request
from baton.config.builtin_families import FLUX
from baton_gateway.planning.edits import PictureReader, fitted, task_of
from baton_gateway.planning.request import TemplateOptions, check_request
from tests.support.cases import raises

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8))
_ROWS, _COLUMNS = np.ogrid[:40, :56]
MARKED = (_ROWS - 15) ** 2 + (_COLUMNS - 21) ** 2 < 11**2  # a disc, off the centre and off JPEG's blocks
LEVELS = MARKED.astype(np.uint8) * 255
GREY = Image.fromarray(LEVELS)


def saved(picture, kind="png", **keys):
    picture.save(file := io.BytesIO(), kind, **keys)
    return file.getvalue()


def with_alpha(picture, alpha):
    picture = Image.new("RGB", PHOTO.size, picture) if isinstance(picture, str) else picture.copy()
    picture.putalpha(Image.fromarray(alpha))
    return picture


def with_palette(*colours):
    picture = Image.fromarray(MARKED.astype(np.uint8))
    picture.putpalette(colours)
    return picture


def sideways(picture, kind):
    """As a phone stores a picture that was taken upright."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(picture.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)


def request_for(by_alpha=False, **options):
    request = check_request(build_request("a", options), FLUX.pipelines[0])
    return replace(request, template=TemplateOptions(mask_by_alpha=by_alpha))


def read(mask, image=PHOTO, by_alpha=False):
    return PictureReader().read(request_for(by_alpha, images=[image], mask=mask))


WHITE_IS_REDRAWN = {
    "1-bit": saved(Image.fromarray(MARKED)),
    "1-bit TIFF": saved(Image.fromarray(MARKED), "tiff", compression="group4"),
    "grey": saved(GREY),
    "RGB": saved(GREY.convert("RGB")),
    "opaque RGBA": saved(GREY.convert("RGBA")),
    "palette": saved(with_palette(0, 0, 0, 255, 255, 255)),
    "GIF": saved(GREY, "gif"),
    "16-bit": saved(Image.fromarray(MARKED.astype(np.uint16) * 65535)),
    "JPEG": saved(GREY.convert("RGB"), "jpeg", quality=75),
    "nearly black and white": saved(GREY.point(lambda level: 250 if level else 4)),
    "white strokes on transparency": saved(with_alpha("white", LEVELS)),
    "the same, black where it is transparent": saved(with_alpha(GREY.convert("RGB"), LEVELS)),
    "turned by its EXIF": sideways(GREY, "png"),
    "from Pillow": Image.fromarray(MARKED),
}
TRANSPARENT_IS_REDRAWN = {
    "a hole in the photo": saved(with_alpha(PHOTO, 255 - LEVELS)),
    "a hole in black": saved(with_alpha("black", 255 - LEVELS)),
    "a hole in white": saved(with_alpha("white", 255 - LEVELS)),
    "grey with alpha": saved(with_alpha(GREY, 255 - LEVELS)),
    "a palette's transparent colour": saved(with_palette(9, 9, 9, 200, 0, 0), transparency=1),
    "WebP": saved(with_alpha(PHOTO, 255 - LEVELS), "webp"),
}


@pytest.mark.parametrize("name", WHITE_IS_REDRAWN)
def test_white_is_redrawn(name):
    assert np.array_equal(read(WHITE_IS_REDRAWN[name]).mask, LEVELS)


@pytest.mark.parametrize("name", TRANSPARENT_IS_REDRAWN)
def test_by_openais_rule_what_is_transparent_is_redrawn(name):
    assert np.array_equal(read(TRANSPARENT_IS_REDRAWN[name], by_alpha=True).mask, LEVELS)


def test_a_soft_edge_stays_soft():
    soft = np.where(MARKED, 255, np.where(_ROWS == 39, 100, 0)).astype(np.uint8)
    assert np.array_equal(read(Image.fromarray(soft)).mask, soft)
    assert np.array_equal(read(with_alpha(PHOTO, 255 - soft), by_alpha=True).mask, soft)


def test_a_phones_photo_takes_a_mask_of_its_upright_size():
    photo = sideways(PHOTO, "jpeg")
    pictures = read(GREY, photo)
    assert (pictures.images[0].size, np.array_equal(pictures.mask, LEVELS)) == (PHOTO.size, True)
    with raises("INVALID_ARGUMENT", "has 40x56 pixels, and the image has 56x40", "mask"):
        read(GREY.transpose(Image.Transpose.ROTATE_90), photo)


@pytest.mark.parametrize(
    ("mask", "by_alpha", "problem"),
    [
        (GREY.resize((28, 20)), False, "has 28x20 pixels, and the image has 56x40"),
        (GREY, True, "has no transparent pixel"),
        (GREY.convert("RGBA"), True, "has no transparent pixel"),
        (with_alpha(PHOTO, 255 - LEVELS), False, "unclear which to redraw"),
        (with_alpha("black", LEVELS), False, "unclear which to redraw"),
        (with_palette(0, 0, 0, 255, 0, 0), False, "nowhere even half white"),
        (with_alpha(PHOTO, 255 - LEVELS // 4), True, "nowhere even half transparent"),
        (b"", False, "is empty"),
        ({"uuid": "mine"}, False, "needs its data"),
        (b"no picture", False, "is not a PNG"),
        (saved(GREY)[:-40], False, "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mask_that_cannot_be_followed_is_refused(mask, by_alpha, problem):
    with raises("INVALID_ARGUMENT", problem, "mask"):
        read(mask, by_alpha=by_alpha)


def test_a_black_mask_gets_a_notice():
    assert (len(read(Image.new("L", PHOTO.size)).notices), read(GREY).notices) == (1, ())


def test_the_pixels_to_keep_are_the_inputs_unless_the_request_says_otherwise():
    def overlay(**options):
        request = request_for(images=[PHOTO], mask=GREY, **options)
        return PictureReader().read(request).overlay(request)

    assert (overlay().pixels.data, overlay().mask.data) == (PHOTO.tobytes(), GREY.tobytes())
    assert overlay(size="112x80").pixels.shape == [80, 112, 3]
    assert overlay(keep_unmasked=False) is None


def test_control_pictures_are_read_by_name_and_a_bad_one_is_named():
    control = PictureReader().read(request_for(control={"depth": GREY, "tile": PHOTO})).control
    assert (control["tile"].tobytes(), control["depth"].tobytes()) == (PHOTO.tobytes(), GREY.convert("RGB").tobytes())
    with raises("INVALID_ARGUMENT", "is not a PNG", "control.depth"):
        PictureReader().read(request_for(control={"depth": b"no picture", "tile": PHOTO}))


@pytest.mark.parametrize(
    ("options", "tasks", "task"),
    [
        ({}, ["image", "edit"], "image"),
        ({"images": [PHOTO]}, ["edit", "redraw"], "edit"),
        ({"images": [PHOTO]}, ["image", "redraw"], "redraw"),
        ({"images": [PHOTO], "strength": 0.5}, ["edit", "redraw"], "redraw"),
        ({"images": [PHOTO], "strength": 0.5, "mask": GREY}, ["redraw"], "inpaint"),
    ],
)
def test_the_fields_choose_the_task(options, tasks, task):
    assert task_of(request_for(**options), tasks)[0] == task


def test_a_picture_is_redrawn_at_its_own_size_or_less():
    sizes = [fitted(size, 1024 * 1024, 16) for size in ((640, 480), (650, 490), (4032, 3024), (9, 700))]
    assert sizes == [(640, 480), (640, 480), (1168, 880), (16, 688)]


@pytest.mark.parametrize(
    ("options", "field", "problem"),
    [
        ({"mask": GREY}, "images", "missing, and mask needs one"),
        ({"strength": 0.5}, "images", "missing, and strength needs one"),
        ({"images": [PHOTO, PHOTO], "mask": GREY}, "images", "has 2 pictures"),
        *(({"images": [PHOTO], "strength": value}, "strength", "must") for value in (0, -0.1, 1.01, float("nan"))),
        ({"images": [PHOTO], "keep_unmasked": False}, "keep_unmasked", "without mask"),
        ({"control_scale": 0}, "control_scale", "without control"),
        ({"control": {"a": GREY}, "control_scale": 11}, "control_scale", "10"),
        ({"control": dict.fromkeys("abcde", GREY)}, "control", "the limit is 4"),
        ({"control": GREY}, "control", "wrong type"),
        ({"control": {"a": "no-such.png"}}, "control.a", "cannot read"),
        ({"images": [PHOTO], "mask": "no-such.png"}, "mask", "cannot read"),
        ({"options": "eta=1"}, "options", "wrong type"),
        ({"options": {"eta": float("inf")}}, "options.eta", "not finite"),
        ({"options": {"eta": [1, float("nan")]}}, "options.eta", "not finite"),
        ({"options": {"eta": {"a": 1}}}, "options.eta", "must be a number"),
        ({"options": {"eta": "a" * 70_000}}, "options", "the limit is 65536"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_editing_field_is_named(options, field, problem):
    with raises("INVALID_ARGUMENT", problem, field):
        request_for(**options)
