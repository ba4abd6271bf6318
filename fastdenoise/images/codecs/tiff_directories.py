"""Editing the image file directories (IFDs) of a TIFF in place. tifffile cannot add or remove a tag.

Entries that are not changed keep their bytes, and no other data moves, so every offset in the file stays valid.
"""

import io
import struct
from collections.abc import Sequence
from typing import BinaryIO, Literal, NamedTuple

from fastdenoise.images.codecs.base import read_range

BYTE, ASCII, SHORT, LONG, UNDEFINED, LONG8 = 1, 2, 3, 4, 7, 16
_INTEGER_FORMATS = {BYTE: "B", UNDEFINED: "B", SHORT: "H", LONG: "I", 13: "I", LONG8: "Q", 18: "Q"}
_TYPE_SIZES = dict.fromkeys((1, 2, 6, 7), 1) | dict.fromkeys((3, 8), 2) | dict.fromkeys((4, 9, 11, 13), 4)
_TYPE_SIZES |= dict.fromkeys((5, 10, 12, 16, 17, 18), 8)

IMAGE_WIDTH, IMAGE_LENGTH, BITS_PER_SAMPLE, COMPRESSION = 256, 257, 258, 259
PHOTOMETRIC, IMAGE_DESCRIPTION, STRIP_OFFSETS, ORIENTATION = 262, 270, 273, 274
SAMPLES_PER_PIXEL, ROWS_PER_STRIP, STRIP_BYTE_COUNTS, PLANAR_CONFIGURATION = 277, 278, 279, 284
TRANSFER_FUNCTION, PREDICTOR, COLOR_MAP, TILE_OFFSETS, TILE_BYTE_COUNTS = 301, 317, 320, 324, 325
SUB_DIRECTORIES, EXTRA_SAMPLES, SAMPLE_FORMAT, XMP, ICC_PROFILE = 330, 338, 339, 700, 34675
TILE_TAGS = frozenset(range(322, 326))
ENCODING_TAGS = frozenset({266, PREDICTOR, 347, *range(512, 522), 50674})
"""FillOrder, Predictor, and the parameters of JPEG and LERC."""
YCBCR_TAGS = frozenset(range(529, 533))

type ByteOrder = Literal["<", ">"]
type TagChanges = dict[int, tuple[int, Sequence[int]] | None]
"""Maps a tag code to its new (type, values), or to None to remove the tag."""


class Entry(NamedTuple):
    code: int
    type: int
    value_count: int
    field: bytes
    """The values if they fit, or else their offset."""


class Directory(NamedTuple):
    offset: int
    size: int
    entries: list[Entry]
    next_offset: int

    def find_entry(self, code: int) -> Entry | None:
        return next((entry for entry in self.entries if entry.code == code), None)


class TiffStructure:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        header = read_range(file, 0, 4)
        self.byte_order: ByteOrder = "<" if header[:2] == b"II" else ">"
        is_bigtiff = b"+" in header
        self.offset_type = LONG8 if is_bigtiff else LONG
        self._offset = struct.Struct(self.byte_order + ("Q" if is_bigtiff else "I"))
        self._count = struct.Struct(self.byte_order + ("Q" if is_bigtiff else "H"))
        self._entry = struct.Struct(self.byte_order + ("HHQ8s" if is_bigtiff else "HHI4s"))

    def read_first_offset(self) -> int:
        return self._read_number(self._offset, self._offset.size)

    def write_first_offset(self, offset: int) -> None:
        self.write_bytes(self._offset.size, self._offset.pack(offset))

    def read_directory(self, offset: int) -> Directory:
        entries_size = self._read_number(self._count, offset) * self._entry.size
        data = read_range(self.file, offset + self._count.size, entries_size + self._offset.size)
        entries = [Entry(*fields) for fields in self._entry.iter_unpack(data[:entries_size])]
        return Directory(offset, self._count.size + len(data), entries, *self._offset.unpack(data[entries_size:]))

    def read_directory_tree(self) -> list[Directory]:
        """Returns every page's directory once, each before its sub-directories and the next page."""
        directories: dict[int, Directory] = {}
        pending = [self.read_first_offset()]
        while pending:
            if (offset := pending.pop()) and offset not in directories:
                directory = directories[offset] = self.read_directory(offset)
                pending += [directory.next_offset, *reversed(self.read_integers(directory, SUB_DIRECTORIES))]
        return list(directories.values())

    def get_value_range(self, entry: Entry) -> tuple[int, int] | None:
        """Returns (offset, size) of values that are stored outside the directory."""
        size = _TYPE_SIZES.get(entry.type, 0) * entry.value_count
        return (self._offset.unpack(entry.field)[0], size) if size > self._offset.size else None

    def read_bytes(self, entry: Entry) -> bytes:
        if value_range := self.get_value_range(entry):
            return read_range(self.file, *value_range)
        return entry.field[: _TYPE_SIZES.get(entry.type, 0) * entry.value_count]

    def read_integers(self, directory: Directory, code: int) -> list[int]:
        entry = directory.find_entry(code)
        if entry is None or entry.type not in _INTEGER_FORMATS:
            return []
        format = f"{self.byte_order}{entry.value_count}{_INTEGER_FORMATS[entry.type]}"
        return list(struct.unpack(format, self.read_bytes(entry)))

    def rewrite_directory(self, directory: Directory, changes: TagChanges, next_offset: int) -> int:
        """Applies `changes` to the first entry of each code. Returns the offset, which is new if the size grows."""
        entries = list(directory.entries)
        for code, change in changes.items():
            index = next((index for index, entry in enumerate(entries) if entry.code == code), len(entries))
            entries[index : index + 1] = [] if change is None else [self._create_entry(code, *change)]
        entries.sort(key=lambda entry: entry.code)
        data = self._count.pack(len(entries)) + b"".join(self._entry.pack(*entry) for entry in entries)
        data += self._offset.pack(next_offset)
        if len(data) > directory.size:
            return self.append_bytes(data)
        self.write_bytes(directory.offset, data.ljust(directory.size, b"\0"))
        return directory.offset

    def write_bytes(self, offset: int, data: bytes | memoryview) -> None:
        self.file.seek(offset)
        self.file.write(data)

    def append_bytes(self, data: bytes | memoryview) -> int:
        """Returns the offset, which is a multiple of 4."""
        self.file.write(bytes(-self.file.seek(0, io.SEEK_END) % 4))
        offset = self.file.tell()
        if offset + len(data) >= 256**self._offset.size:
            raise ValueError("the result exceeds the 4 GB limit of a classic TIFF; convert the input to BigTIFF")
        self.file.write(data)
        return offset

    def _create_entry(self, code: int, type: int, values: Sequence[int]) -> Entry:
        is_packed = isinstance(values, bytes)
        data = values if is_packed else struct.pack(f"{self.byte_order}{len(values)}{_INTEGER_FORMATS[type]}", *values)
        field = data if len(data) <= self._offset.size else self._offset.pack(self.append_bytes(bytes(data)))
        return Entry(code, type, len(values), bytes(field))

    def _read_number(self, format: struct.Struct, offset: int) -> int:
        return format.unpack(read_range(self.file, offset, format.size))[0]


def create_float_tags(sample_count: int) -> TagChanges:
    return {
        BITS_PER_SAMPLE: (SHORT, [32] * sample_count),
        SAMPLE_FORMAT: (SHORT, [3] * sample_count),
        TRANSFER_FUNCTION: None,  # it has one entry for each integer value
    }


def parse_first_directory(file: BinaryIO) -> tuple[TiffStructure, Directory]:
    structure = TiffStructure(file)
    return structure, structure.read_directory(structure.read_first_offset())


def parse_exif(exif: bytes | None) -> tuple[TiffStructure, Directory] | None:
    """Opens a copy of `exif`. Returns None if it is absent or malformed, which does not make an image invalid."""
    if exif is None or exif[:4] not in (b"II*\0", b"MM\0*"):
        return None
    try:
        structure, directory = parse_first_directory(io.BytesIO(exif))
        structure.read_integers(directory, ORIENTATION)
    except ValueError:
        return None
    return structure, directory
