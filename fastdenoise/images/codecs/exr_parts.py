"""The headers and chunks of an OpenEXR file.

OpenEXR's Python module reads all parts at once and only their first level. So each level is passed to it as a
single-part file, and the chunks that it encodes are put under the original header.
"""

import io
import struct
from collections import defaultdict
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from fastdenoise.images.codecs.base import check_range, read_range

_MAGIC = b"v/1\x01"
_VERSION, _TILED_FLAG, _LONG_NAMES_FLAG, _DEEP_FLAG, _MULTIPART_FLAG = 2, 0x200, 0x400, 0x800, 0x1000
_MAX_NAME_SIZE = 256
_ROUND_UP_FLAG = 0x10
_CODING_ATTRIBUTES = (
    b"channels",
    b"compression",
    b"displayWindow",
    b"lineOrder",
    b"pixelAspectRatio",
    b"screenWindowCenter",
    b"screenWindowWidth",
)

type Level = tuple[int, int]
type Header = dict[bytes, tuple[bytes, bytes]]
"""Maps an attribute's name to its type and value."""


class Channel(NamedTuple):
    pixel_type: int
    type_offset: int
    """Of `pixel_type` in the `channels` attribute."""


class Chunk(NamedTuple):
    offset: int
    """Of its coordinates, which follow the part number in a multipart file."""
    size: int


@dataclass
class Part:
    header: Header
    is_tiled: bool
    levels: defaultdict[Level, list[Chunk]] = field(default_factory=lambda: defaultdict(list))
    """Levels and chunks are in the order of the offset table."""

    def parse_channels(self) -> dict[bytes, Channel]:
        channels, data, offset = {}, self.header[b"channels"][1], 0
        while data[offset]:
            end = data.index(0, offset) + 1
            channels[data[offset : end - 1]] = Channel(data[end], end)
            offset = end + 16
        return channels

    def get_window(self, level: Level = (0, 0)) -> tuple[int, int, int, int]:
        """Returns (x, y, width, height) of `level`."""
        x, y, last_x, last_y = struct.unpack("<4i", self.header[b"dataWindow"][1])
        rounds_up = self.is_tiled and self.header[b"tiles"][1][8] & _ROUND_UP_FLAG
        sizes = zip((last_x - x + 1, last_y - y + 1), level, strict=True)
        width, height = (max(1, -(-size >> shift) if rounds_up else size >> shift) for size, shift in sizes)
        return x, y, width, height


class ExrStructure:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._file_size = file, file.seek(0, io.SEEK_END)
        (self._version,) = struct.unpack("<4xI", read_range(file, 0, 8))
        self.is_multipart = bool(self._version & _MULTIPART_FLAG)
        if self._version & _DEEP_FLAG:
            raise ValueError("deep images are not supported")
        self.parts: list[Part] = []
        while (not self.parts or self.is_multipart) and (header := self._read_header()):
            is_tiled = header[b"type"][1] == b"tiledimage" if self.is_multipart else self._version & _TILED_FLAG
            self.parts.append(Part(header, bool(is_tiled)))
        for part, offsets in [(part, self._read_offset_table(part)) for part in self.parts]:
            for offset in offsets:
                self._add_chunk(part, offset + 4 * self.is_multipart)

    def pack_headers(self, headers: list[Header]) -> bytes:
        return _pack_headers(self._version, headers)

    def read_chunk(self, chunk: Chunk) -> bytes:
        return read_range(self._file, *chunk)

    def extract_level(self, part: Part, level: Level) -> io.BytesIO:
        """Returns `level` as a single-part file of one level."""
        x, y, width, height = part.get_window(level)
        header = {name: part.header[name] for name in _CODING_ATTRIBUTES if name in part.header}
        header[b"dataWindow"] = b"box2i", struct.pack("<4i", x, y, x + width - 1, y + height - 1)
        if part.is_tiled:
            header[b"tiles"] = b"tiledesc", part.header[b"tiles"][1][:8] + b"\0"
        file, chunks = io.BytesIO(), part.levels[level]
        offset = file.write(_pack_headers(_VERSION | _LONG_NAMES_FLAG | _TILED_FLAG * part.is_tiled, [header]))
        offset += 8 * len(chunks)
        for chunk in chunks:
            file.write(offset.to_bytes(8, "little"))
            offset += chunk.size
        file.writelines(replace_level(self.read_chunk(chunk), part, (0, 0)) for chunk in chunks)
        file.seek(0)
        return file

    def _read_header(self) -> Header:
        header = {}
        while name := self._read_name():
            type = self._read_name()
            (size,) = struct.unpack("<i", self._read_next(4))
            header[name] = type, self._read_next(size)
        return header

    def _read_name(self) -> bytes:
        offset = self._file.tell()
        name = self._file.read(_MAX_NAME_SIZE).partition(b"\0")[0]
        return read_range(self._file, offset, len(name) + 1)[:-1]

    def _read_next(self, size: int) -> bytes:
        return read_range(self._file, self._file.tell(), size)

    def _read_offset_table(self, part: Part) -> list[int]:
        if self.is_multipart:
            (count,) = struct.unpack("<I", part.header[b"chunkCount"][1])
            return list(struct.unpack(f"<{count}Q", self._read_next(8 * count)))
        offsets: list[int] = []
        table_end = self._file_size
        while not offsets or self._file.tell() < table_end:  # the table ends at the first chunk
            offsets.append(int.from_bytes(self._read_next(8), "little"))
            table_end = min(table_end, offsets[-1])
        return offsets

    def _add_chunk(self, part: Part, offset: int) -> None:
        if offset < 8:
            raise ValueError("truncated file: the chunk offset table is incomplete")
        prefix = struct.Struct("<5i" if part.is_tiled else "<2i")
        *coordinates, size = prefix.unpack(read_range(self._file, offset, prefix.size))
        check_range(offset + prefix.size, size, self._file_size)
        level = (coordinates[2], coordinates[3]) if part.is_tiled else (0, 0)
        part.levels[level].append(Chunk(offset, prefix.size + size))


def replace_level(chunk: bytes, part: Part, level: Level) -> bytes:
    return chunk[:8] + struct.pack("<2i", *level) + chunk[16:] if part.is_tiled else chunk


def _pack_headers(version: int, headers: list[Header]) -> bytes:
    parts = [_MAGIC, struct.pack("<I", version)]
    for header in headers:
        parts += [
            b"%s\0%s\0%s%s" % (name, type, struct.pack("<i", len(value)), value)
            for name, (type, value) in header.items()
        ]
        parts.append(b"\0")
    return b"".join(parts) + b"\0" * bool(version & _MULTIPART_FLAG)
