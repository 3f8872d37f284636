"""Converts a picture of any colour mode and profile to sRGB."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms


def to_srgb(picture: Image.Image, background: str = "white") -> Image.Image:
    """Returns the picture as 8-bit sRGB. What is transparent gets the background."""
    profile = picture.info.get("icc_profile")
    alpha = None
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        levels = np.asarray(picture)
        if "transparency" in picture.info:
            alpha = Image.fromarray(levels != picture.info["transparency"])
        picture = Image.fromarray((levels >> 8).astype(np.uint8))
    elif picture.has_transparency_data:
        alpha = _converted(picture, "RGBA").getchannel("A")
    if profile:
        picture = _with_profile_applied(picture, profile)
    picture = _converted(picture, "RGB")
    if alpha is None:
        return picture
    flat = Image.new("RGB", picture.size, background)
    flat.paste(picture, mask=alpha)
    return flat


def _converted(picture: Image.Image, mode: str) -> Image.Image:
    return picture if picture.mode == mode else picture.convert(mode)  # `convert` would copy it


def _with_profile_applied(picture: Image.Image, profile: bytes) -> Image.Image:
    """Ignores a profile that is damaged or is for another mode, as browsers do. Editors leave such in a file."""
    if picture.mode != "CMYK":
        picture = _converted(picture, "L" if picture.mode in ("1", "L", "LA") else "RGB")
    with suppress(ImageCms.PyCMSError):
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode="RGB") or picture
    plain = picture.convert("RGB")
    plain.info.pop("icc_profile", None)
    return plain
