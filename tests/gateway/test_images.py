import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin
from transformers.models.siglip2.image_processing_pil_siglip2 import get_image_size_for_max_num_patches

from baton.client.requests import image_file
from baton.config.limits import MAX_IMAGE_BYTES
from baton.v1.gateway_pb2 import InputImage
from baton_gateway.planning import input_images
from baton_gateway.planning.families.hunyuan_views import for_vae, tower_size
from baton_gateway.planning.image_files import decode
from baton_gateway.planning.input_images import InputImages
from tests.support import profiles
from tests.support.cases import CASES_FOLDER, checkpoint_copy, psnr, raises
from tests.support.in_process import InProcess

CLEAN = Image.open(CASES_FOLDER / "input-wide.png").convert("RGB")
GREY = CLEAN.convert("L")
TALL, WIDE = CASES_FOLDER / "input-tall.png", CASES_FOLDER / "input-wide.png"
Turn = Image.Transpose
HISTORY = PngImagePlugin.PngInfo()
HISTORY.add_itxt("XML:com.adobe.xmp", "<step/>" * 1_000_000, zip=True)
# Each format's settings for its best quality.
BEST = {"png": {}, "tiff": {}, "jpeg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}
BEST |= {"avif": {"quality": 100, "subsampling": "4:4:4", "speed": 10}}
BEST |= {"heif": {"quality": -1, "chroma": 444, "enc_params": {"preset": "ultrafast"}}}


def saved(picture, kind="png", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png(width, height, bits, colour_type, rows=b"", clear=b""):
    header = struct.pack(">2I5B", width, height, bits, colour_type, 0, 0, 0)
    transparency = [b"tRNS" + clear] if clear else []
    chunks = (b"IHDR" + header, *transparency, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def deep_colour():
    rows = (np.asarray(CLEAN).astype(np.uint16) * 257).astype(">u2")
    return png(*CLEAN.size, 16, 2, b"".join(b"\0" + row.tobytes() for row in rows))


@pytest.mark.parametrize(
    ("data", "clean"),
    [
        (saved(CLEAN, "webp", lossless=True), CLEAN),
        (saved(CLEAN.convert("RGBA")), CLEAN),
        (saved(CLEAN.quantize(64)), CLEAN.quantize(64)),
        (saved(GREY), GREY),
        (saved(GREY.convert("LA")), GREY),
        (saved(GREY.convert("1")), GREY.convert("1")),
        (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
        (deep_colour(), CLEAN),
        (saved(CLEAN, pnginfo=HISTORY), CLEAN),
        (saved(CLEAN, icc_profile=b"damaged"), CLEAN),
        (saved(CLEAN.quantize(64), "gif", save_all=True, append_images=[GREY]), CLEAN.quantize(64)),
        (saved(CLEAN, "bmp"), CLEAN),
        (saved(CLEAN, "tiff"), CLEAN),
        (saved(CLEAN.convert("RGBA"), "tiff", compression="tiff_lzw"), CLEAN),
        (saved(Image.fromarray((np.asarray(GREY).astype(np.uint16) * 257).astype(">u2")), "tiff"), GREY),
    ],
    ids=[
        *("webp", "alpha", "palette", "grey", "grey alpha", "1 bit", "16-bit grey", "16-bit colour"),
        *("long history", "damaged profile", "gif", "bmp", "tiff", "lzw tiff", "16-bit tiff"),
    ],
)
def test_lossless_files_give_the_clean_picture(data, clean):
    assert decode("image", data).tobytes() == clean.convert("RGB").tobytes()


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.parametrize(
    "profile", [None, ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()], ids=bool
)
def test_jpeg(mode, profile):
    data = saved(CLEAN.convert(mode), "jpeg", quality=100, subsampling=0, icc_profile=profile)
    assert psnr(decode("image", data), CLEAN) > 45


@pytest.mark.parametrize("orientation", range(9))
def test_each_orientation_equals_pillows_even_beside_a_mistyped_tag(orientation):
    def photo(*tags):
        entries = [struct.pack("<2H2I", *tag) for tag in [(0x112, 3, 1, orientation), *tags]]
        return saved(
            CLEAN, "jpeg", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)
        )

    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(photo())))
    assert psnr(decode("image", photo((0x128, 4, 1, 70_000))), expected) > 99


@pytest.mark.parametrize("kind", BEST)
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, Turn.FLIP_LEFT_RIGHT), (3, Turn.ROTATE_180), (6, Turn.ROTATE_90), (8, Turn.ROTATE_270)],
)
def test_exif_rotation(kind, orientation, stored):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    data = saved(CLEAN.transpose(stored), kind, exif=exif.tobytes(), **BEST[kind])
    for sent in (data, image_file(Image.open(io.BytesIO(data)))):
        assert psnr(decode("image", sent), CLEAN) > 45


@pytest.mark.parametrize("kind", BEST)
@pytest.mark.parametrize("primaries", [profiles.DISPLAY_P3, profiles.ADOBE_RGB], ids=["p3", "adobe"])
def test_a_colour_profile_applies(kind, primaries):
    wide = profiles.in_space(CLEAN, primaries)
    assert psnr(wide, CLEAN) < 35
    data = saved(wide, kind, icc_profile=wide.info["icc_profile"], **BEST[kind])
    wanted = profiles.to_srgb(Image.open(io.BytesIO(data)), primaries)  # with the codec's own rounding
    for sent in (data, image_file(Image.open(io.BytesIO(data)))):
        assert psnr(decode("image", sent), wanted) > 50


def test_profiles_of_grey_of_inks_and_beside_transparency():
    assert psnr(decode("image", saved(profiles.in_grey_gamma(GREY, 1.75))), GREY.convert("RGB")) > 45
    cyan = saved(Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "tiff", icc_profile=profiles.neutral_inks())
    for sent in (cyan, image_file(Image.open(io.BytesIO(cyan)))):
        assert min(decode("image", sent).getpixel((0, 0))) > 250
    clear, wanted = profiles.in_space(CLEAN, profiles.ADOBE_RGB), Image.new("RGB", CLEAN.size, "white")
    clear.putalpha(GREY)
    wanted.paste(CLEAN, mask=GREY)
    assert psnr(decode("image", saved(clear)), wanted) > 45


def test_what_is_transparent_becomes_white():
    files = [saved(Image.new("RGBA", (4, 4), (9, 9, 9, 0))), saved(Image.new("P", (4, 4)), transparency=0)]
    files.append(saved(Image.new("I;16", (4, 4), 300), transparency=300))
    files += [png(1, 1, 4, 0, b"\0\x50", clear=b"\0\5"), png(1, 1, 16, 2, b"\0abcdef", clear=b"abcdef")]
    assert {decode("image", data).getpixel((0, 0)) for data in files} == {(255, 255, 255)}


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"hello", "not a PNG, JPEG, WebP"),
        (saved(CLEAN, "ppm"), "not a PNG, JPEG, WebP"),
        (saved(GREY.convert("F"), "tiff"), "32-bit samples"),
        (png(8, 8, 8, 2, bytes(7 * 25)), "is truncated: "),  # it lacks only its last row
        (saved(Image.new("1", (6000, 6000)), "tiff", compression="group4"), "truncated or blank"),
        (saved(CLEAN)[:2000], "truncated"),
        (png(20_000, 20_000, 8, 2), "the limit is 100000000"),  # it has no pixels, so decoding would fail otherwise
        (png(100_000, 1, 8, 2), "100 times"),
        (bytes(MAX_IMAGE_BYTES + 1), "bytes; the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(data, problem):
    with raises("INVALID_ARGUMENT", problem, field="images[0]"):
        decode("images[0]", data)


def claiming(kind, size_format, copies=1, **options):
    """A file of 123x77 pixels of noise whose header says 9000x9000."""
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (77, 123, 3), np.uint8))
    data = saved(noise, kind, **options)
    if kind == "tiff":  # each side is a tag of its own
        for tag, side in ((256, 123), (257, 77)):
            for field_type in (3, 4):
                data = data.replace(*(struct.pack("<2H2I", tag, field_type, 1, value) for value in (side, 9000)))
        return data
    sides = (77, 123) if kind == "jpeg" else (123, 77)
    return data.replace(struct.pack(size_format, *sides), struct.pack(size_format, 9000, 9000), copies)


DECODE_ALL = """
import pathlib, re, sys
sys.modules["pillow_heif"] = None
from baton_gateway.planning.image_files import decode
for path in sys.argv[1:]:
    try:
        print(decode("image", pathlib.Path(path).read_bytes()))
    except Exception as error:
        print(error)
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def test_a_file_that_claims_more_than_it_holds_takes_no_memory_and_heic_names_its_extra(tmp_path):
    row = np.random.default_rng(0).bytes(36_000)
    files = [png(9000, 9000, 8, 6, bytes(36_001)), png(9000, 9000, 8, 6, (b"\0" + row) * 12)]
    files += [claiming("jpeg", ">2H"), claiming("gif", "<2H", copies=2), claiming("bmp", "<2I")]
    files += [claiming("tiff", ""), claiming("tiff", "", compression="tiff_lzw"), claiming("avif", ">2I", quality=10)]
    files.append(saved(CLEAN, "heif", **BEST["heif"]))
    paths = [tmp_path / str(number) for number in range(len(files))]
    for path, data in zip(paths, files, strict=True):
        path.write_bytes(data)
    *refusals, heic, peak_kib = subprocess.check_output(
        [sys.executable, "-c", DECODE_ALL, *paths], text=True
    ).splitlines()
    assert ["is truncated" in refusal for refusal in refusals] == [True] * 8, refusals
    assert "pip install 'baton-serve[heic]'" in heic
    assert int(peak_kib) < 150 << 10


@given(st.integers(1, 9000), st.integers(1, 9000), st.sampled_from([9, 48, 256, 1024]))
@example(4032, 3024, 1024)
@example(4001, 4000, 1024)
def test_the_towers_size_equals_transformers(width, height, patches):
    assert (
        tower_size((width, height), 16, patches) == get_image_size_for_max_num_patches(height, width, 16, patches)[::-1]
    )


@pytest.mark.parametrize(("width", "left"), [(17, 0), (19, 2), (21, 2), (24, 4)])
def test_the_crop_rounds_halves_to_even(width, left):
    columns = Image.fromarray(np.tile(np.arange(width, dtype=np.uint8), (16, 1)))
    assert for_vae(columns, (16, 16)).getpixel((0, 0)) == left


def test_a_picture_is_decoded_once_and_known_by_its_uuid_within_its_salt():
    decoded = []
    pictures = InputImages(lambda picture: decoded.append(picture) or [picture])
    first = pictures.get("image", InputImage(data=saved(CLEAN)), "a")
    assert pictures.get("image", InputImage(data=saved(CLEAN), uuid="mine"), "a") is first
    assert pictures.get("image", InputImage(uuid="mine"), "a") is first
    assert len(decoded) == 1
    with raises("NOT_FOUND", "send its data"):
        pictures.get("image", InputImage(uuid="mine"), "b")
    assert pictures.get("image", InputImage(data=saved(CLEAN.convert("RGBA"))), "a").identity == first.identity
    assert pictures.get("image", InputImage(data=saved(GREY), uuid="mine"), "a").identity != first.identity


def test_a_picture_larger_than_the_cache_is_served_and_frees_its_uuid(monkeypatch):
    monkeypatch.setattr(input_images, "_CACHE_BYTES", 10_000)
    pictures = InputImages(lambda picture: [picture])
    for side in (10, 100):
        picture = pictures.get("image", InputImage(data=saved(Image.new("RGB", (side, side))), uuid="a"), "")
        assert picture.views[0].shape == (side, side, 3)
    with raises("NOT_FOUND"):
        pictures.get("image", InputImage(uuid="a"), "")


def test_the_least_recently_used_picture_goes(monkeypatch):
    monkeypatch.setattr(input_images, "_CACHE_BYTES", 4 * 33_000)  # two pictures, each under two names
    pictures = InputImages(lambda picture: [picture])
    for name in "aba" + "c":
        pictures.get("image", InputImage(data=saved(Image.new("RGB", (100, 100), ord(name))), uuid=name), "")
    assert pictures.get("image", InputImage(uuid="a"), "").views[0].data[0] == ord("a")
    with raises("NOT_FOUND"):
        pictures.get("image", InputImage(uuid="b"), "")


def test_images_stand_where_the_prompt_has_them(tiny):
    def layout(**options):
        return [(f.start, f.identity) for f in tiny.work(mode="direct", **options).ar.prompt.features]

    (_, tall), (_, wide) = both = layout(prompt="a", images=[TALL, WIDE])
    assert layout(messages=[{"role": "user", "content": "a", "images": [TALL]}], images=[WIDE]) == both
    turns = [("user", [WIDE]), ("assistant", []), ("user", [TALL])]
    in_turns = layout(messages=[{"role": role, "content": "a", "images": images} for role, images in turns])
    assert [identity for _, identity in in_turns] == [wide, tall]
    mark = tiny.prompter.tokenizer.special("<img>")
    marked = layout(prompt_token_ids=[5, mark, 6, 7, mark], images=[TALL, WIDE])
    assert marked == [(both[0][0] + 1, tall), (both[1][0] + 3, wide)]
    cut = layout(prompt_token_ids=[mark, 5, 6, 7, mark, 8], images=[TALL, WIDE], truncate_prompt_tokens=2)
    assert cut == [both[0], (both[1][0] + 1, wide)]
    with raises("INVALID_ARGUMENT", "1 <img> tokens for 2 images", field="prompt_token_ids"):
        layout(prompt_token_ids=[mark], images=[TALL, WIDE])


def test_truncation_leaves_the_negative_prompt_whole(tiny):
    cut, whole = (tiny.work("a", negative_prompt="a very big dog", truncate_prompt_tokens=n) for n in (1, None))
    assert cut.ar.prompt.unconditional_ids == whole.ar.prompt.unconditional_ids


def test_too_many_images_are_named(tiny, tmp_path):
    with raises("INVALID_ARGUMENT", "pixels together", field="images"):
        tiny.work("a", images=[png(10_000, 10_000, 8, 2)] * 3)
    with raises("INVALID_ARGUMENT", "has room for", field="images"):
        InProcess(checkpoint_copy(tmp_path, {"max_position_embeddings": 999})).work("a", images=[WIDE] * 4)


def test_a_negative_prompt_sees_the_same_images(tiny):
    options = {"images": [TALL, WIDE], "mode": "direct", "size": "256x256"}
    negative, alone = (
        tiny.work("a cat", negative_prompt="a very big dog", **options),
        tiny.work("a very big dog", **options),
    )
    torch.testing.assert_close(tiny.write(negative).handoff.take()[1]["kv"], tiny.write(alone).handoff.take()[0]["kv"])
