"""Formats that hold one page, and their conversion to a float32 TIFF."""

import io
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fastdenoise.images.codecs import tiff_directories as tiff
from fastdenoise.images.codecs.base import ImageFile
from fastdenoise.images.page import Page

_EMPTY_TIFF = b"II*\0\x08\0\0\0" + bytes(6)


class SinglePageFile(ImageFile):
    exif: bytes | None = None
    """A TIFF structure."""
    xmp: bytes | None = None
    icc_profile: bytes | None = None
    orientation: int | None = None
    """EXIF's code, in formats where the container overrides EXIF."""

    def __init__(self, path: Path, as_float: bool) -> None:
        super().__init__(path, as_float)
        self.data = memoryview(path.read_bytes())
        self._parse_container()

    @abstractmethod
    def _parse_container(self) -> None:
        """Validates the headers of `self.data`, and sets the metadata attributes."""

    @abstractmethod
    def _decode_page(self) -> Page: ...

    @abstractmethod
    def _encode_file(self, page: Page) -> bytes | memoryview: ...

    def _decode_pages(self, previews: bool) -> Iterator[Page]:
        page = self._decode_page()
        structure, directory = tiff.parse_exif(self.exif) or (None, None)
        exif_orientation = structure.read_integers(directory, tiff.ORIENTATION) if structure and directory else []
        page.orientation = self.orientation or next((code for code in exif_orientation if 1 <= code <= 8), 1)
        yield page

    def write_page(self, output: BinaryIO, page: Page) -> None:
        output.write(self._encode_float_tiff(page) if self.as_float else self._encode_file(page))

    def _encode_float_tiff(self, page: Page) -> memoryview:
        """EXIF is a TIFF without pixels, so the pixels are appended to it, and the offsets within it stay valid."""
        self.add_note("written as a float32 TIFF, which keeps only the EXIF, XMP and ICC metadata")
        pixels = page.pixels
        if page.nodata_value is not None:  # a transparent color
            pixels = np.dstack([pixels, ~page.match_nodata_value(pixels) * np.float32(2 ** (page.bit_depth or 8) - 1)])
        height, width, channel_count = pixels.shape
        structure, directory = tiff.parse_exif(self.exif) or tiff.parse_first_directory(io.BytesIO(_EMPTY_TIFF))
        strip = np.ascontiguousarray(pixels, structure.byte_order + "f4").data.cast("B")
        changes: tiff.TagChanges = dict.fromkeys(
            tiff.ENCODING_TAGS | tiff.TILE_TAGS | {tiff.COLOR_MAP, tiff.SUB_DIRECTORIES}
        )
        changes |= tiff.create_float_tags(channel_count) | {
            tiff.IMAGE_WIDTH: (tiff.LONG, [width]),
            tiff.IMAGE_LENGTH: (tiff.LONG, [height]),
            tiff.COMPRESSION: (tiff.SHORT, [1]),
            tiff.PHOTOMETRIC: (tiff.SHORT, [2 if channel_count > 2 else 1]),
            tiff.STRIP_OFFSETS: (tiff.LONG, [structure.append_bytes(strip)]),
            tiff.ORIENTATION: (tiff.SHORT, [page.orientation]),
            tiff.SAMPLES_PER_PIXEL: (tiff.SHORT, [channel_count]),
            tiff.ROWS_PER_STRIP: (tiff.LONG, [height]),
            tiff.STRIP_BYTE_COUNTS: (tiff.LONG, [len(strip)]),
            tiff.PLANAR_CONFIGURATION: (tiff.SHORT, [1]),
            tiff.EXTRA_SAMPLES: None if channel_count % 2 else (tiff.SHORT, [2]),
        }
        for code, type, value in (tiff.XMP, tiff.BYTE, self.xmp), (tiff.ICC_PROFILE, tiff.UNDEFINED, self.icc_profile):
            if value:
                changes[code] = type, value
        structure.write_first_offset(structure.rewrite_directory(directory, changes, next_offset=0))
        assert isinstance(structure.file, io.BytesIO)
        return structure.file.getbuffer()
