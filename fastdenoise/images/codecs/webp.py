"""WebP: the VP8 or VP8L chunk is replaced, and the other chunks are kept in order."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import imagecodecs
import numpy as np

from fastdenoise.images.codecs.base import SIGNATURE_NOTE, slice_range
from fastdenoise.images.codecs.single_page import SinglePageFile
from fastdenoise.images.page import Page, check_pixel_limit, create_page

_LOSSY_QUALITY, _LOSSLESS_EFFORT = 98, 30
_LOSSY, _LOSSLESS = b"VP8 ", b"VP8L"
_HEADER_SIZE = 12


class _Chunk(NamedTuple):
    type: bytes
    body: memoryview


class WebpFile(SinglePageFile):
    def _parse_container(self) -> None:
        self._chunks = list(_parse_chunks(self.data))
        bodies = dict(self._chunks)
        if b"ANIM" in bodies:
            raise ValueError("animations are not supported")
        check_pixel_limit(*imagecodecs.webp_info(self.data)["shape"])
        self._is_lossless = _LOSSLESS in bodies
        self.exif = bytes(bodies.get(b"EXIF", b"")).removeprefix(b"Exif\0\0")
        self.xmp, self.icc_profile = bytes(bodies.get(b"XMP ", b"")), bytes(bodies.get(b"ICCP", b""))

    def _decode_page(self) -> Page:
        return create_page(imagecodecs.webp_decode(self.data))

    def _encode_file(self, page: Page) -> bytes:
        if self._is_lossless:
            type, encoded = _LOSSLESS, imagecodecs.webp_encode(page.pixels, _LOSSLESS_EFFORT, lossless=True)
        else:  # alpha has its own chunk, which is kept
            colors = np.ascontiguousarray(page.pixels[..., :3])
            type, encoded = _LOSSY, imagecodecs.webp_encode(colors, _LOSSY_QUALITY, lossless=False)
        bitstream = dict(_parse_chunks(memoryview(encoded)))[type]
        parts: list[bytes | memoryview] = [b"WEBP"]
        for chunk in self._chunks:
            if chunk.type == b"C2PA":
                self.add_note(SIGNATURE_NOTE)
                continue
            body = bitstream if chunk.type == type else chunk.body
            parts += [struct.pack("<4sI", chunk.type, len(body)), body, bytes(len(body) % 2)]
        trailer = self.data[_read_riff_end(self.data) :]
        return b"".join([struct.pack("<4sI", b"RIFF", sum(map(len, parts))), *parts, trailer])


def _read_riff_end(data: memoryview) -> int:
    return 8 + int.from_bytes(data[4:8], "little")


def _parse_chunks(data: memoryview) -> Iterator[_Chunk]:
    offset = _HEADER_SIZE
    while offset < _read_riff_end(data):
        type, size = struct.unpack("<4sI", slice_range(data, offset, 8))
        yield _Chunk(type, slice_range(data, offset + 8, size + size % 2)[:size])
        offset += 8 + size + size % 2
