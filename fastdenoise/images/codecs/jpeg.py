"""JPEG: the tables and scans of the first picture are replaced. Its other segments and the trailer are kept."""

import io
import re
import struct
from typing import NamedTuple

import imagecodecs
import numpy as np
import simplejpeg

from fastdenoise.images.codecs.base import SIGNATURE_NOTE, check_range, slice_range
from fastdenoise.images.codecs.single_page import SinglePageFile
from fastdenoise.images.codecs.tiff_directories import parse_first_directory
from fastdenoise.images.page import Page, check_pixel_limit, create_page

_QUALITY = 98
_START_OF_IMAGE = b"\xff\xd8"
_END_OF_IMAGE, _START_OF_SCAN, _COMMENT = 0xD9, 0xDA, 0xFE
_APP0, _APP1, _APP2, _APP11, _APP14, _APP15 = 0xE0, 0xE1, 0xE2, 0xEB, 0xEE, 0xEF
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_MPF_HEADER_OFFSET, _MPF_ENTRIES_TAG, _MPF_ENTRY_SIZE = 8, 0xB002, 16


class _Segment(NamedTuple):
    marker: int
    offset: int
    data: memoryview
    """With its marker and length, and for a scan with its entropy-coded data."""

    def has_prefix(self, marker: int, prefix: bytes) -> bool:
        return self.marker == marker and self.data[4 : 4 + len(prefix)] == prefix

    def is_metadata(self) -> bool:
        return _APP0 <= self.marker <= _APP15 or self.marker == _COMMENT


class JpegFile(SinglePageFile):
    def _parse_container(self) -> None:
        self._segments = _parse_segments(self.data)
        self._trailer_offset = self._segments[-1].offset + 2
        self._info = imagecodecs.jpeg_info(self.data)
        check_pixel_limit(self._info["image_height"], self._info["image_width"])
        if self._info["num_components"] not in (1, 3):
            raise ValueError("CMYK color is not supported; convert the image to RGB")
        self.icc_profile = self._info["iccprofile"]
        self.exif = self._find_payload(_APP1, b"Exif\0\0")
        self.xmp = self._find_payload(_APP1, b"http://ns.adobe.com/xap/1.0/\0")
        self._index_segment = next((s for s in self._segments if s.has_prefix(_APP2, b"MPF\0")), None)
        if self._index_segment and self._trailer_offset < len(self.data):
            for _, size, offset in _read_picture_index(self._index_segment)[1:]:
                check_range(self._index_segment.offset + _MPF_HEADER_OFFSET + offset, size, len(self.data))

    def _decode_page(self) -> Page:
        # JFIF and Adobe segments select the color transform.
        coded = [s.data for s in self._segments if not s.is_metadata() or s.marker in (_APP0, _APP14)]
        stream = b"".join([_START_OF_IMAGE, *coded])
        _check_entropy_coded_data(stream)
        return create_page(imagecodecs.jpeg_decode(stream), self._info["bitspersample"])

    def _encode_file(self, page: Page) -> bytes:
        coded = [s.data for s in _parse_segments(memoryview(self._encode_pixels(page.pixels))) if not s.is_metadata()]
        metadata = self._select_metadata()
        result = bytearray().join([_START_OF_IMAGE, *(s.data for s in metadata), *coded])
        if self._index_segment and self._index_segment in metadata:
            preceding = metadata[: metadata.index(self._index_segment)]
            self._update_picture_index(result, len(_START_OF_IMAGE) + sum(len(s.data) for s in preceding))
        return b"".join([result, self.data[self._trailer_offset :]])

    def _encode_pixels(self, pixels: np.ndarray) -> bytes | bytearray | memoryview:
        info, is_color = self._info, pixels.shape[2] == 3
        encoded = imagecodecs.jpeg_encode(
            pixels,
            _QUALITY,
            # The input's Adobe segment is kept, so its color transform must be too.
            colorspace="RGB" if is_color else None,
            outcolorspace=info["colorspace"] if is_color else None,
            subsampling="444" if is_color else None,
            lossless=info["lossless"],
            bitspersample=info["bitspersample"],
        )
        return imagecodecs.jpeg_transcode(encoded, progressive=True) if info["progressive"] else encoded

    def _select_metadata(self) -> list[_Segment]:
        segments = [segment for segment in self._segments if segment.is_metadata()]
        # A C2PA manifest is a JUMBF box in APP11 segments that share an instance number.
        prefixes = {bytes(s.data[4:8]) for s in segments if s.has_prefix(_APP11, b"JP") and s.data[28:32] == b"c2pa"}
        if prefixes:
            self.add_note(SIGNATURE_NOTE)
            segments = [s for s in segments if not (s.marker == _APP11 and bytes(s.data[4:8]) in prefixes)]
        index = self._index_segment
        if index and self._trailer_offset == len(self.data) and len(_read_picture_index(index)) > 1:
            self.add_note("removed the multi-picture index, whose pictures are missing from the input")
            segments.remove(index)
        return segments

    def _update_picture_index(self, first_picture: bytearray, segment_offset: int) -> None:
        """Sets the size of the first picture, and the offsets of the others, which count from the MPF header."""
        segment = self._index_segment
        assert segment is not None
        shift = (len(first_picture) - segment_offset) - (self._trailer_offset - segment.offset)
        format = "<II" if segment.data[_MPF_HEADER_OFFSET] == ord("I") else ">II"
        for entry_offset, size, offset in _read_picture_index(segment):
            values = (size, max(offset + shift, 0)) if offset else (len(first_picture) if size else 0, 0)
            struct.pack_into(format, first_picture, segment_offset + entry_offset, *values)

    def _find_payload(self, marker: int, prefix: bytes) -> bytes | None:
        return next((bytes(s.data[4 + len(prefix) :]) for s in self._segments if s.has_prefix(marker, prefix)), None)


def _parse_segments(data: memoryview) -> list[_Segment]:
    """Returns the segments of the first picture, up to and with its end-of-image marker."""
    segments: list[_Segment] = []
    match = _MARKER.search(data, len(_START_OF_IMAGE))
    while match:
        offset, marker = match.start(), match[0][1]
        if marker == _END_OF_IMAGE:
            return [*segments, _Segment(marker, offset, data[offset : offset + 2])]
        end = offset + len(slice_range(data, offset, 2 + int.from_bytes(slice_range(data, offset + 2, 2))))
        match = _MARKER.search(data, end)
        end = match.start() if match and marker == _START_OF_SCAN else end
        segments.append(_Segment(marker, offset, data[offset:end]))
    raise ValueError(f"truncated file: no end-of-image marker, file size is {len(data)}")


def _read_picture_index(segment: _Segment) -> list[tuple[int, int, int]]:
    """Returns for each picture the offset of its size field in the MPF `segment`, its size, and its offset."""
    try:
        structure, directory = parse_first_directory(io.BytesIO(segment.data[_MPF_HEADER_OFFSET:]))
        entry = directory.find_entry(_MPF_ENTRIES_TAG)
        if entry is None or (value_range := structure.get_value_range(entry)) is None:
            return []
        pictures = struct.iter_unpack(structure.byte_order + "4xII4x", structure.read_bytes(entry))
    except (ValueError, struct.error):  # no reader can follow a malformed index, so it needs no update
        return []
    start = _MPF_HEADER_OFFSET + value_range[0] + 4
    return [(start + index * _MPF_ENTRY_SIZE, size, offset) for index, (size, offset) in enumerate(pictures)]


def _check_entropy_coded_data(stream: bytes) -> None:
    """libjpeg fills a damaged scan with gray and only warns, and imagecodecs does not report its warnings."""
    try:
        simplejpeg.decode_jpeg(stream, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        # Some cameras pad their scans. Other errors are for variants that only imagecodecs supports.
        if str(error).startswith("Corrupt JPEG data") and "extraneous" not in str(error):
            raise
