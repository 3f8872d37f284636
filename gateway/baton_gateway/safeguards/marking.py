"""Marks a file as generated, with IPTC's digital source type in XMP. The picture's own bytes are not touched."""

import struct
import zlib

from baton.v1.gateway_pb2 import ImageChunk

_XMP = """<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" xmlns:Iptc4xmpExt="http://iptc.org/std/Iptc4xmpExt/2008-02-29/">
<Iptc4xmpExt:DigitalSourceType>http://cv.iptc.org/newscodes/digitalsourcetype/{}</Iptc4xmpExt:DigitalSourceType>
</rdf:Description></rdf:RDF></x:xmpmeta><?xpacket end="r"?>"""
GENERATED = _XMP.format("trainedAlgorithmicMedia").encode()
EDITED = _XMP.format("compositeWithTrainedAlgorithmicMedia").encode()

_PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk
_WEBP_HAS_XMP = 0x04
_MP4_XMP_BOX = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")


def marked(data: bytes, like: ImageChunk, xmp: bytes) -> bytes:
    match like.mime_type:
        case "image/png":
            content = b"iTXtXML:com.adobe.xmp\0\0\0\0\0" + xmp
            chunk = struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
            return data[:_PNG_HEADER_BYTES] + chunk + data[_PNG_HEADER_BYTES:]
        case "image/jpeg":
            content = b"http://ns.adobe.com/xap/1.0/\0" + xmp
            after_jfif = 4 + int.from_bytes(data[4:6])
            return data[:after_jfif] + b"\xff\xe1" + struct.pack(">H", len(content) + 2) + content + data[after_jfif:]
        case "image/webp":
            return _marked_webp(data, like, xmp)
    return data + struct.pack(">I", 24 + len(xmp)) + b"uuid" + _MP4_XMP_BOX + xmp


def _marked_webp(data: bytes, like: ImageChunk, xmp: bytes) -> bytes:
    """Metadata needs the extended format, whose first chunk has a flag for it."""
    chunks = data[12:]
    if not chunks.startswith(b"VP8X"):
        sides = b"".join((side - 1).to_bytes(3, "little") for side in (like.width, like.height))
        chunks = b"VP8X" + struct.pack("<II", 10, 0) + sides + chunks
    chunks = chunks[:8] + bytes([chunks[8] | _WEBP_HAS_XMP]) + chunks[9:]
    chunks += b"XMP " + struct.pack("<I", len(xmp)) + xmp + b"\0" * (len(xmp) % 2)
    return b"RIFF" + struct.pack("<I", 4 + len(chunks)) + b"WEBP" + chunks
