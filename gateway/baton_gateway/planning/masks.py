"""Decodes a mask, as editors and OpenAI's clients save it."""

from PIL import Image, ImageChops

from baton.errors import invalid
from baton.v1.gateway_pb2 import InputImage
from baton_gateway.planning.image_files import decode, read_header

_NEARLY = 16  # levels; what a lossy format or a colour profile leaves of black and white
_JPEG_RINGING = 64  # levels; how far a JPEG strays from them beside an edge


def read_mask(file: InputImage, size: tuple[int, int], by_alpha: bool) -> Image.Image:
    """Returns a grey picture in which 255 is redrawn. `size` is that of the picture that it is for."""
    if not (file.data or file.uuid):
        raise invalid("mask", "is empty")
    if not file.data:
        raise invalid("mask", "needs its data each time, since only the pictures in images are kept by uuid")
    header = read_header("mask", file.data)
    if sorted(header.size) != sorted(size):  # before it is decoded. Its orientation may still turn it
        raise _other_size(header.size, size)
    on_black = on_white = decode("mask", file.data, "black").convert("L")
    if on_black.size != size:
        raise _other_size(on_black.size, size)
    if header.has_transparency_data:
        on_white = decode("mask", file.data, "white").convert("L")
    transparency = ImageChops.subtract(on_white, on_black)
    if by_alpha and not transparency.getbbox():
        raise invalid("mask", "has no transparent pixel, and over HTTP the transparent part is what is redrawn")
    if by_alpha:
        return _if_strong(transparency, "transparent")
    if transparency.getbbox() and any(on_white.histogram()[: 256 - _NEARLY]):
        problem = "has transparent parts beside dark ones, so it is unclear which to redraw"
        raise invalid("mask", f"{problem}; save it opaque, with white where it is to be redrawn")
    return _if_strong(on_black.point(_without_ringing if header.format == "JPEG" else _snapped), "white")


def _snapped(level: int) -> int:
    if level < _NEARLY:
        return 0
    return 255 if level > 255 - _NEARLY else level


def _without_ringing(level: int) -> int:
    """Stretches the middle levels over the whole range, so that a soft edge gets no step."""
    return min(255, max(0, round((level - _JPEG_RINGING) * 255 / (255 - 2 * _JPEG_RINGING))))


def _if_strong(mask: Image.Image, marking: str) -> Image.Image:
    """Pipelines redraw only what is marked by half or more, which strokes in red, for one, are not."""
    if mask.getbbox() and not any(mask.histogram()[128:]):
        raise invalid("mask", f"is nowhere even half {marking}; make the part to redraw fully {marking}")
    return mask


def _other_size(own: tuple[int, int], wanted: tuple[int, int]) -> Exception:
    return invalid("mask", "has {}x{} pixels, and the image has {}x{}; they must be equal".format(*own, *wanted))
