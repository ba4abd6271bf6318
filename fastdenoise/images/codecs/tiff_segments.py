"""Encoding the strips or tiles of a TIFF page, and placing them in a copy of the file."""

import io
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import imagecodecs
import numpy as np
import tifffile
from tifffile import COMPRESSION

from fastdenoise.images.codecs.tiff_directories import ByteOrder, TiffStructure

_LEVELS = {COMPRESSION.ADOBE_DEFLATE: 6, COMPRESSION.DEFLATE: 6, COMPRESSION.ZSTD: 3, COMPRESSION.LZMA: 1}
REWRITABLE_COMPRESSIONS = frozenset({COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.PACKBITS, *_LEVELS})
_FLOAT_PREDICTORS = 3, 34894, 34895
_ERASE_BLOCK_SIZE = 2**20

type Range = tuple[int, int]
"""(offset, size)"""


class Encoding(NamedTuple):
    segment_size: tuple[int, int]
    """Height and width."""
    is_tiled: bool
    is_planar: bool
    byte_order: ByteOrder
    bit_depth: int
    compression: int
    predictor: int = 1
    fill_order: int = 1


def encode_segments(pixels: np.ndarray, encoding: Encoding) -> Iterator[bytes]:
    """Yields the segments of `pixels` (H, W, C) in the order of the offsets tag."""
    height, width, channel_count = pixels.shape
    segment_height, segment_width = encoding.segment_size
    planes = np.split(pixels, channel_count, axis=2) if encoding.is_planar else [pixels]
    origins = itertools.product(planes, range(0, height, segment_height), range(0, width, segment_width))
    for plane, row, column in origins:
        samples = plane[row : row + segment_height, column : column + segment_width]
        if encoding.is_tiled:
            samples = np.pad(
                samples, ((0, segment_height - len(samples)), (0, segment_width - samples.shape[1]), (0, 0))
            )
        yield _encode_segment(np.ascontiguousarray(samples), encoding)


def _encode_segment(samples: np.ndarray, encoding: Encoding) -> bytes:
    if encoding.predictor != 1:
        samples = tifffile.TIFF.PREDICTORS[encoding.predictor](samples, axis=-2)
    if encoding.predictor in _FLOAT_PREDICTORS:  # it defines its own byte order
        data = samples.tobytes()
    elif encoding.bit_depth == 8 * samples.itemsize:
        data = samples.astype(samples.dtype.newbyteorder(encoding.byte_order), copy=False).tobytes()
    elif samples.dtype.kind == "f":
        data = bytes(imagecodecs.float24_encode(samples, byteorder=encoding.byte_order))
    else:
        data = bytes(imagecodecs.packints_encode(samples, encoding.bit_depth, runlen=samples[0].size))
    if encoding.compression == COMPRESSION.PACKBITS:  # a run must not cross rows
        data = bytes(imagecodecs.packbits_encode(np.frombuffer(data, np.uint8).reshape(len(samples), -1), axis=-1))
    elif encoding.compression != COMPRESSION.NONE:
        options = {"level": level} if (level := _LEVELS.get(COMPRESSION(encoding.compression))) else {}
        data = bytes(tifffile.TIFF.COMPRESSORS[encoding.compression](data, **options))
    return bytes(imagecodecs.bitorder_encode(data)) if encoding.fill_order == 2 else data


class SegmentAllocator:
    """Erases the old segments of a page, and writes new ones in their space or else at the end of the file."""

    def __init__(self, structure: TiffStructure, old_ranges: list[Range], reuse_space: bool) -> None:
        self._structure = structure
        self._free: list[list[int]] = []  # [start, end), in ascending order
        for offset, size in sorted(old_ranges):
            if self._free and self._free[-1][1] == offset:
                self._free[-1][1] += size
            else:
                self._free.append([offset, offset + size])
        if self._free and self._free[-1][1] == structure.file.seek(0, io.SEEK_END):
            structure.file.truncate(self._free.pop()[0])
        for start, end in self._free:
            for offset in range(start, end, _ERASE_BLOCK_SIZE):
                structure.write_bytes(offset, bytes(min(_ERASE_BLOCK_SIZE, end - offset)))
        self._free = self._free[::-1] if reuse_space else []

    def write_segment(self, data: bytes) -> int:
        """Returns the offset."""
        while self._free:
            start, end = self._free[-1]
            if start + len(data) <= end:
                self._structure.write_bytes(start, data)
                self._free[-1][0] += len(data)
                return start
            self._free.pop()
        return self._structure.append_bytes(data)


def find_overlapping_ranges(ranges: list[Range]) -> set[Range]:
    """Returns the ranges that share a byte with another."""
    overlapping, furthest = set(), (0, 0)
    for current in sorted(ranges):
        if current[0] < sum(furthest):
            overlapping |= {current, furthest}
        furthest = max(furthest, current, key=sum)
    return overlapping
