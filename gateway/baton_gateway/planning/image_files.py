"""Decodes an image file, as cameras and editors save it, to an upright RGB picture."""

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageCms, UnidentifiedImageError

from baton.client.orientation import upright
from baton.config.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS
from baton.errors import invalid, summary
from baton.v1.gateway_pb2 import InputImage

Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit is below ours, and warns on stderr
_MAX_ASPECT_RATIO = 100  # a picture is scaled to cover a size, which would make a thinner one enormous
_PNG_DEPTH_AT = 24


@contextmanager
def _reading(field: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise invalid(field, "is not a PNG, JPEG or WebP file") from error
    except Exception as error:  # the decoders raise many kinds
        raise invalid(field, f"is truncated or damaged ({summary(error)[:200]})") from error


def read_header(field: str, data: bytes) -> Image.Image:
    if len(data) > MAX_IMAGE_BYTES:
        raise invalid(field, f"has {len(data)} bytes; the limit is {MAX_IMAGE_BYTES}")
    with _reading(field):
        picture = Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "WEBP"])
    width, height = picture.size
    if width * height > MAX_IMAGE_PIXELS:
        raise invalid(field, f"has {width}x{height} pixels; the limit is {MAX_IMAGE_PIXELS} in all")
    if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
        raise invalid(
            field, f"has {width}x{height} pixels; one side may be at most {_MAX_ASPECT_RATIO} times the other"
        )
    return picture


def count_pixels(images: Mapping[str, InputImage]) -> int:
    """Sums the pixels of the images that come with data, from their headers alone. The keys are field names."""
    return sum(math.prod(read_header(field, data).size) for field, image in images.items() if (data := image.data))


def decode(field: str, data: bytes) -> Image.Image:
    picture = read_header(field, data)
    with _reading(field):
        picture.load()
        if picture.mode in ("L", "RGB") and "transparency" in picture.info:  # Pillow scales the pixels, but not this
            key = np.array(picture.info["transparency"])
            bits = data[_PNG_DEPTH_AT]
            scaled = (key >> 8 if bits == 16 else key * 255 // (2**bits - 1)).tolist()
            picture.info["transparency"] = tuple(scaled) if key.ndim else scaled
        return _to_rgb(upright(picture))


def _to_rgb(picture: Image.Image) -> Image.Image:
    """Converts any colour mode to RGB. What is transparent becomes white."""
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        levels = np.asarray(picture)
        grey = (levels >> 8).astype(np.uint8)
        grey[levels == picture.info.get("transparency", -1)] = 255
        picture = Image.fromarray(grey)
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # editors leave an RGB profile in a file that they convert
            screen = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), screen, outputMode="RGB") or picture
    if picture.has_transparency_data:
        clear = picture.convert("RGBA")
        picture = Image.new("RGB", picture.size, "white")
        picture.paste(clear, mask=clear)
    return picture if picture.mode == "RGB" else picture.convert("RGB")
