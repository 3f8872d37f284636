"""Finds the files that claim more pixels than they hold, before memory is taken for those pixels.

Pillow's decoders refuse a file that is cut off. They fill in the rest of one whose data ends early but properly.
"""

import struct
import zlib
from collections.abc import Iterator

from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, TILELENGTH, TILEWIDTH, TiffImageFile

_PNG_SIGNATURE_BYTES = 8
_PNG_HEADER = struct.Struct(">24x2B")  # the bits of a sample, and the colour type
_PNG_SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # of a pixel, by colour type
_PNG_PIECE_BYTES = 4096  # which inflate to 4 MiB at most
_JPEG_PIXELS_PER_BYTE = 8 * 64  # a block of 64 pixels takes at least a bit
_TIFF_CODECS = ("packbits", "tiff_lzw", "tiff_deflate", "tiff_adobe_deflate", "jpeg")
_TIFF_RATIO = 3000  # none of those compresses more


def is_truncated(picture: Image.Image, data: bytes) -> bool:
    """Takes a picture that is opened and not yet loaded, and its file."""
    if picture.format == "PNG":
        return _png_is_truncated(*picture.size, data)
    if picture.format in ("JPEG", "MPO"):
        return picture.width * picture.height > _JPEG_PIXELS_PER_BYTE * len(data)
    if isinstance(picture, TiffImageFile):
        return _tiff_is_truncated(picture, len(data))
    return False


def _png_is_truncated(width: int, height: int, data: bytes) -> bool:
    bits, colour_type = _PNG_HEADER.unpack_from(data)
    row_bytes = 1 + (width * bits * _PNG_SAMPLES[colour_type] + 7) // 8
    missing = height * row_bytes  # an interlaced file has a few more
    inflater = zlib.decompressobj()
    for piece in _png_pixel_data(data):
        missing -= len(inflater.decompress(piece, missing))
        if not missing or inflater.eof:
            break
    return missing > 0


def _png_pixel_data(data: bytes) -> Iterator[bytes]:
    at = _PNG_SIGNATURE_BYTES
    while at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        end = min(at + 8 + length, len(data))
        if kind == b"IDAT":
            for start in range(at + 8, end, _PNG_PIECE_BYTES):
                yield data[start : min(start + _PNG_PIECE_BYTES, end)]
        at = end + 4  # past the checksum


def _tiff_is_truncated(picture: TiffImageFile, file_bytes: int) -> bool:
    tags, pixels = picture.tag_v2, picture.width * picture.height
    if picture.info["compression"] in _TIFF_CODECS:
        tile_pixels = tags.get(TILEWIDTH, 0) * tags.get(TILELENGTH, 0)  # a tile may reach past the picture
        bits = max(pixels, tile_pixels) * sum(tags.get(BITSPERSAMPLE, [1]))
        return bits > 8 * _TIFF_RATIO * file_bytes
    boxes = (tile.extents for tile in picture.tile if tile.extents)
    return sum((right - left) * (bottom - top) for left, top, right, bottom in boxes) < pixels
