"""An image file, as cameras and editors save it, to an upright RGB picture."""

import io

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from baton.errors import BatonError, invalid, summary
from baton.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS

Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit is below ours, and warns on stderr
_MOST_ELONGATED = 100  # a picture is scaled to cover a size, which would make a thinner one enormous


def decode(field: str, data: bytes) -> Image.Image:
    try:
        return _to_rgb(ImageOps.exif_transpose(_open(field, data)))
    except BatonError:
        raise
    except Exception as error:  # the decoders raise many kinds
        raise invalid(field, f"is truncated or damaged ({summary(error)[:200]})") from error


def _open(field: str, data: bytes) -> Image.Image:
    """Reads only the header."""
    if len(data) > MAX_IMAGE_BYTES:
        raise invalid(field, f"has {len(data)} bytes; the limit is {MAX_IMAGE_BYTES}")
    try:
        picture = Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "WEBP"])
    except UnidentifiedImageError as error:
        raise invalid(field, "is not a PNG, JPEG or WebP file") from error
    width, height = picture.size
    if width * height > MAX_IMAGE_PIXELS:
        raise invalid(field, f"has {width}x{height} pixels; the limit is {MAX_IMAGE_PIXELS} in all")
    if max(width, height) > _MOST_ELONGATED * min(width, height):
        raise invalid(field, f"has {width}x{height} pixels; one side may be at most {_MOST_ELONGATED} times the other")
    return picture


def _to_rgb(picture: Image.Image) -> Image.Image:
    """What is transparent becomes white."""
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        levels = np.asarray(picture)
        grey = (levels >> 8).astype(np.uint8)
        grey[levels == picture.info.get("transparency", -1)] = 255
        picture = Image.fromarray(grey)
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        screen = ImageCms.createProfile("sRGB")
        picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), screen, outputMode="RGB") or picture
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
