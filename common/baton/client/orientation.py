"""Applies a photo's EXIF orientation."""

from PIL import ExifTags
from PIL.Image import Image, Transpose

_TRANSPOSES = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}


def upright(picture: Image) -> Image:
    """Rotates or mirrors the picture as its EXIF orientation says.

    `ImageOps.exif_transpose` also rewrites the other tags, and fails on one that a camera gave the wrong type.
    """
    picture.load()  # a TIFF turns itself as it loads, and drops the tag
    method = _TRANSPOSES.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return picture if method is None else picture.transpose(method)
