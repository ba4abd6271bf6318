"""TIFF: every page, plane and sub-directory is decoded, and replaced in a copy of the file."""

import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import tifffile

from fastdenoise.images.codecs import tiff_directories as tiff
from fastdenoise.images.codecs.base import ImageFile, check_range
from fastdenoise.images.codecs.tiff_pages import PageRecord, count_planes, raise_logged_errors
from fastdenoise.images.codecs.tiff_segments import REWRITABLE_COMPRESSIONS, Range, find_overlapping_ranges
from fastdenoise.images.codecs.tiff_writing import TiffWriter
from fastdenoise.images.page import Page, check_pixel_limit

# Their own metadata holds the sample type or the offsets of the pixels.
_FIXED_LAYOUT_FLAGS = {"lsm": "Zeiss LSM", "mmstack": "Micro-Manager", "ndtiff": "NDTiff", "ndpi": "Hamamatsu NDPI"}
_FIXED_LAYOUT_FLAGS |= {"fluoview": "FluoView", "dng": "DNG"}
_FIRST_PRIVATE_TAG, _MAX_PADDING = 32768, 16


@dataclass(kw_only=True)
class _TiffPlane(Page):
    record: PageRecord
    plane_index: int
    checksum: int | None
    """Of the decoded pixels, for a page that is converted only if they change."""


class TiffFile(ImageFile):
    def __init__(self, path: Path, as_float: bool) -> None:
        super().__init__(path, as_float)
        self._writer: TiffWriter | None = None
        with ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            structure = tiff.TiffStructure(file)
            self._directories = structure.read_directory_tree()
            with raise_logged_errors():
                self._library_file = tifffile.TiffFile(file, offset=0, is_scanimage=False)
                self._records = self._read_records()
            self._shared_ranges = self._validate_ranges(structure, file.seek(0, 2))
            self._masks = {record.header.shape: record for record in self._records if record.header.is_mask}
            self._denoised_records = self._select_records()
            self._check_layout()
            self._file = stack.pop_all()
        self.page_count = sum(record.plane_count for record in self._denoised_records)

    def close(self) -> None:
        self._file.close()

    def write_page(self, output: BinaryIO, page: Page) -> None:
        assert isinstance(page, _TiffPlane)
        writer = self._get_writer(output)
        if page.color_slices and (page.checksum is None or page.checksum != _compute_checksum(page.pixels)):
            writer.write_plane(page.record, page.plane_index, page.pixels)

    def finish_writing(self, output: BinaryIO) -> None:
        self._get_writer(output).finish_file(self._directories)

    def _get_writer(self, output: BinaryIO) -> TiffWriter:
        if self._writer is None:
            with self.path.open("rb") as source:
                shutil.copyfileobj(source, output)
            self._writer = TiffWriter(output, self._shared_ranges, self.add_note)
        return self._writer

    def _decode_pages(self, previews: bool) -> Iterator[Page]:
        for record in self._denoised_records:
            if previews or not record.is_preview:
                yield from (self._decode_plane(record, index) for index in range(record.plane_count))

    def _decode_plane(self, record: PageRecord, plane_index: int) -> _TiffPlane:
        header, pixels = record.header, record.decode_pixels(plane_index)
        is_bilevel, mask = not record.has_intensities(), self._masks.get(header.shaped[2:4])
        orientation = header.tags.valueof(tiff.ORIENTATION, 1)
        is_conversion_optional = record.is_converted_to_rgb() and header.compression in REWRITABLE_COMPRESSIONS
        return _TiffPlane(
            pixels=pixels,
            color_slices=[] if is_bilevel else record.select_color_slices(pixels.shape[2]),
            bit_depth=None if record.read_palette() is not None else header.bitspersample,
            nodata_value=None if is_bilevel else record.read_nodata_value(),
            nodata_mask=None if mask is None else mask.decode_pixels()[..., 0] == 0,
            mosaic_period=record.read_mosaic_period(),
            orientation=int(orientation) if orientation in range(1, 9) else 1,
            is_preview=record.is_preview,
            record=record,
            plane_index=plane_index,
            checksum=_compute_checksum(pixels) if is_conversion_optional else None,
        )

    def _read_records(self) -> list[PageRecord]:
        file, records = self._library_file, []
        by_offset = {directory.offset: directory for directory in self._directories}
        page_indices: dict[int, int] = {}
        offset = self._directories[0].offset
        while offset and offset not in page_indices:
            page_indices[offset], offset = len(page_indices), by_offset[offset].next_offset
        is_stack = file.is_ome or file.is_lsm or file.is_stk or file.is_fluoview or file.is_nih
        is_stack = is_stack or (len(page_indices) > 1 and (file.is_imagej or file.is_shaped))
        for directory in self._directories:
            if not any(map(directory.find_entry, (tiff.IMAGE_WIDTH, tiff.STRIP_OFFSETS, tiff.TILE_OFFSETS))):
                continue  # metadata, or an EXIF thumbnail
            file.filehandle.seek(directory.offset)
            header = tifffile.TiffPage(file, page_indices.get(directory.offset, (0, 0)))
            plane_count = count_planes(header, len(page_indices))
            records.append(PageRecord(directory, header, is_stack or plane_count > 1, plane_count))
        if not records:
            raise ValueError("the file has no pages")
        max_area = max(record.header.imagelength * record.header.imagewidth for record in records)
        for record in records:
            header = record.header
            is_smaller = header.imagelength * header.imagewidth < max_area
            record.is_preview = is_smaller and (header.is_reduced or header.is_subifd)
        return records

    def _validate_ranges(self, structure: tiff.TiffStructure, file_size: int) -> set[Range]:
        """Raises ValueError if any data lies past the end. Returns the ranges that overlap another."""
        entries = (entry for directory in self._directories for entry in directory.entries)
        # Editors leave private tags that point far past the end, whereas truncation cuts at the end.
        ranges = list(
            {
                pair
                for entry in entries
                if (pair := structure.get_value_range(entry))
                and (entry.code < _FIRST_PRIVATE_TAG or pair[0] <= file_size + _MAX_PADDING)
            }
        )
        ranges += [(directory.offset, directory.size) for directory in self._directories]
        ranges += [pair for record in self._records for pair in record.get_segment_ranges()]
        check_range(*max(ranges, key=sum), file_size)
        return find_overlapping_ranges(ranges)

    def _select_records(self) -> list[PageRecord]:
        selected = []
        for record in self._records:
            header = record.header
            check_pixel_limit(header.imagelength, header.imagewidth, header.samplesperpixel)
            check_pixel_limit(header.tilelength, header.tilewidth, header.samplesperpixel)
            reason = record.get_unsupported_reason() if record.has_intensities() else None
            if reason and not record.is_preview:
                raise ValueError(reason)
            if reason:
                self.add_note(f"a preview is not denoised: {reason}")
            elif not header.is_mask:
                selected.append(record)
        return selected

    def _check_layout(self) -> None:
        file = self._library_file
        fixed_layout = next((name for flag, name in _FIXED_LAYOUT_FLAGS.items() if getattr(file, f"is_{flag}")), None)
        if fixed_layout and self.as_float:
            raise ValueError(f"dtype float32 is not supported for {fixed_layout} files, whose metadata fixes the type")
        for record in self._denoised_records:
            header = record.header
            is_shared = not self._shared_ranges.isdisjoint(record.get_segment_ranges())
            if record.plane_count > 1 and (not header.is_final or is_shared):
                raise ValueError(f"{record.plane_count} planes with one directory must be uncompressed and adjacent")
            has_private_index = file.is_lsm or file.is_ndtiff
            compressions = {tifffile.COMPRESSION.NONE} if has_private_index else REWRITABLE_COMPRESSIONS
            if fixed_layout and header.compression not in compressions:
                raise ValueError(f"Compression {int(header.compression)} is not supported for {fixed_layout} files")
        if not file.is_bigtiff and file.filehandle.size >= 2**32 and len(self._records) > 1:
            raise ValueError("the offsets of a classic TIFF of over 4 GB are ambiguous; convert it to BigTIFF")


def _compute_checksum(pixels: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(pixels).data)
