"""Decodes an image file, as cameras and editors save it, to an upright sRGB picture."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from baton.client.colour import to_srgb
from baton.client.orientation import upright
from baton.config.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS
from baton.errors import BatonError, invalid, summary
from baton.v1.gateway_pb2 import InputImage
from baton_gateway.planning.image_truncation import is_truncated

with suppress(ImportError):  # an extra, since its wheels are under the GPL
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

Image.init()
# Pillow refuses twice this many, and warns of fewer. Its own check is needed, since a GIF takes memory as it opens.
Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS // 2
warnings.simplefilter("ignore", Image.DecompressionBombWarning)
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # an editor's history is one long chunk

_FORMATS = tuple(name for name in ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF") if name in Image.OPEN)
_UNKNOWN = "is not a PNG, JPEG, WebP, AVIF, HEIC, GIF, BMP or TIFF file, or its header is truncated or damaged"
_NO_HEIC = "; for HEIC, the gateway needs `pip install 'baton-serve[heic]'`"
_MAX_ASPECT_RATIO = 100  # a picture is scaled to cover a size, which would make a thinner one enormous
# A few bytes can claim any size in some formats. Only a blank picture is really that small.
_LARGE_PIXELS, _MAX_PIXELS_PER_BYTE = 4096 * 4096, 10_000
_MAX_RLE_PIXELS = 2048 * 2048  # Pillow decodes a run-length BMP in Python, which holds up the other threads
_PNG_DEPTH_AT = 24


@contextmanager
def _reading(field: str) -> Iterator[None]:
    try:
        yield
    except BatonError:
        raise
    except UnidentifiedImageError as error:
        raise invalid(field, _UNKNOWN if "HEIF" in _FORMATS else _UNKNOWN + _NO_HEIC) from error
    except Image.DecompressionBombError as error:
        raise invalid(field, f"has too many pixels; the limit is {MAX_IMAGE_PIXELS} in all") from error
    except Exception as error:  # the decoders raise many kinds
        if "MAX_TEXT" in str(error):
            raise invalid(field, f"has over {PngImagePlugin.MAX_TEXT_MEMORY} bytes of metadata, the limit") from error
        raise invalid(field, f"is truncated or damaged ({summary(error)[:200]})") from error


def read_header(field: str, data: bytes) -> Image.Image:
    if len(data) > MAX_IMAGE_BYTES:
        raise invalid(field, f"has {len(data)} bytes; the limit is {MAX_IMAGE_BYTES}")
    with _reading(field):
        picture = Image.open(io.BytesIO(data), formats=_FORMATS)
    width, height = picture.size
    if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
        raise invalid(
            field, f"has {width}x{height} pixels; one side may be at most {_MAX_ASPECT_RATIO} times the other"
        )
    return picture


def count_pixels(images: Mapping[str, InputImage]) -> int:
    """Sums the pixels of the images that come with data, from their headers alone. The keys are field names."""
    return sum(math.prod(read_header(field, data).size) for field, image in images.items() if (data := image.data))


def decode(field: str, data: bytes, background: str = "white") -> Image.Image:
    """Returns 8-bit sRGB, on `background` where it is transparent."""
    picture = read_header(field, data)
    with _reading(field):
        _check_decodable(field, picture, data)
        picture.load()
        if picture.format == "PNG" and picture.mode in ("L", "RGB") and "transparency" in picture.info:
            key = np.array(picture.info["transparency"])  # Pillow scales the pixels to 8 bits, but not this
            bits = data[_PNG_DEPTH_AT]
            scaled = (key >> 8 if bits == 16 else key * 255 // (2**bits - 1)).tolist()
            picture.info["transparency"] = tuple(scaled) if key.ndim else scaled
        return to_srgb(upright(picture), background)


def _check_decodable(field: str, picture: Image.Image, data: bytes) -> None:
    width, height = picture.size
    claim = f"its {len(data)} bytes claim {width}x{height} pixels"
    if is_truncated(picture, data):
        raise invalid(field, f"is truncated: {claim}, and hold fewer")
    if width * height > max(_LARGE_PIXELS, _MAX_PIXELS_PER_BYTE * len(data)):
        raise invalid(field, f"is truncated or blank: {claim}; the limit is {_MAX_PIXELS_PER_BYTE} for each byte")
    if picture.mode in ("I", "F"):
        raise invalid(field, "has signed or 32-bit samples, whose white is unknown; save it with 8 or 16 bits")
    if picture.format == "BMP" and picture.info["compression"] in (1, 2) and width * height > _MAX_RLE_PIXELS:
        raise invalid(field, f"is a run-length BMP of {width}x{height} pixels; the limit is {_MAX_RLE_PIXELS} in all")
