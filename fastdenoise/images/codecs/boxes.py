"""The boxes of the ISO base media file format, which AVIF and JPEG XL use."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from fastdenoise.images.codecs.base import slice_range

_C2PA_UUID = bytes.fromhex("d8fec3d61b0e483c92975828877ec481")


class Box(NamedTuple):
    type: bytes
    body: bytes

    def is_content_signature(self) -> bool:
        is_c2pa_jumbf = self.type == b"jumb" and self.body[8:12] == b"c2pa"
        return is_c2pa_jumbf or (self.type == b"uuid" and self.body.startswith(_C2PA_UUID))


class FieldReader:
    """Reads consecutive big-endian fields."""

    def __init__(self, data: bytes) -> None:
        self._data, self._offset = memoryview(data), 0

    def read_integer(self, size: int) -> int:
        self._offset += size
        return int.from_bytes(slice_range(self._data, self._offset - size, size))


def parse_boxes(data: bytes | memoryview) -> list[Box]:
    boxes, view, offset = [], memoryview(data), 0
    while offset < len(view):
        size, type = struct.unpack(">I4s", slice_range(view, offset, 8))
        header_size = 8
        if size == 1:
            size, header_size = int.from_bytes(slice_range(view, offset + 8, 8)), 16
        size = size or len(view) - offset
        boxes.append(Box(type, bytes(slice_range(view, offset + header_size, size - header_size))))
        offset += size
    return boxes


def pack_boxes(boxes: Iterable[Box]) -> bytes:
    return b"".join(struct.pack(">I4s", 8 + len(body), type) + body for type, body in boxes)


def find_body(boxes: Iterable[Box], type: bytes) -> bytes:
    """Returns the body of the first box of `type`, which is empty if there is none."""
    return next((box.body for box in boxes if box.type == type), b"")


def strip_exif_offset(body: bytes) -> bytes:
    """Returns the TIFF structure in an EXIF box or item, which starts with that structure's offset."""
    return body[4 + int.from_bytes(body[:4]) :]
