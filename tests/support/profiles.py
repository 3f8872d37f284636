"""ICC profiles from their published numbers, and the same conversions in numpy."""

import struct
from itertools import product

import numpy as np
from PIL import Image

# Linear RGB to XYZ under D50, as ICC has it.
SRGB = np.array([[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.71410]])
DISPLAY_P3 = np.array([[0.51512, 0.29198, 0.15710], [0.24120, 0.69225, 0.06657], [-0.00105, 0.04189, 0.78407]])
ADOBE_RGB = np.array([[0.60974, 0.20528, 0.14919], [0.31111, 0.62567, 0.06322], [0.01947, 0.06087, 0.74457]])
_D50 = (0.9642, 1, 0.8249)


def _fixed(values):
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)


def _profile(kind, tags):
    """`kind` is the class, the colour space and the connection space."""
    tags = {b"wtpt": b"XYZ \0\0\0\0" + _fixed(_D50)} | tags
    start, table, body = 132 + 12 * len(tags), b"", b""
    for name, data in tags.items():
        table += struct.pack(">4s2I", name, start + len(body), len(data))
        body += data + bytes(-len(data) % 4)
    header = struct.pack(">I4xI12s12x4s28x12s48x", start + len(body), 0x02100000, kind, b"acsp", _fixed(_D50))
    return header + struct.pack(">I", len(tags)) + table + body


def _curve(gamma):
    return struct.pack(">4s4xIH", b"curv", 1, round(gamma * 256))


def _linear(picture):
    levels = np.asarray(picture) / 255
    return np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)


def _encoded(linear, gamma, profile):
    picture = Image.fromarray((linear.clip(0, 1) ** (1 / gamma) * 255).round().astype(np.uint8))
    picture.info["icc_profile"] = profile
    return picture


def in_space(picture, primaries, gamma=563 / 256):
    """The colours of an sRGB picture, in the numbers of another space and with its profile."""
    tags = {}
    for colour, column in zip((b"r", b"g", b"b"), primaries.T, strict=True):
        tags |= {colour + b"XYZ": b"XYZ \0\0\0\0" + _fixed(column), colour + b"TRC": _curve(gamma)}
    linear = _linear(picture) @ (np.linalg.inv(primaries) @ SRGB).T
    return _encoded(linear, gamma, _profile(b"mntrRGB XYZ ", tags))


def to_srgb(picture, primaries, gamma=563 / 256):
    linear = ((np.asarray(picture) / 255) ** gamma @ (np.linalg.inv(SRGB) @ primaries).T).clip(0, 1)
    levels = np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)
    return Image.fromarray((levels * 255).round().astype(np.uint8))


def in_grey_gamma(picture, gamma):
    return _encoded(_linear(picture), gamma, _profile(b"mntrGRAYXYZ ", {b"kTRC": _curve(gamma)}))


def neutral_inks():
    """A CMYK profile in which only black ink shows."""
    ramp = bytes(range(256))
    corners = b"".join(bytes([255 * (1 - black), 128, 128]) for *_, black in product((0, 1), repeat=4))
    table = b"mft1\0\0\0\0\4\3\2\0" + _fixed(np.eye(3).flat) + ramp * 4 + corners + ramp * 3
    return _profile(b"scnrCMYKLab ", {b"A2B0": table})
