"""Replacing the pixels in a copy of a TIFF. All other data stays at its offset."""

import re
from collections.abc import Callable
from typing import BinaryIO

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, PREDICTOR

from fastdenoise.images.codecs import tiff_directories as tiff
from fastdenoise.images.codecs.base import PALETTE_NOTE, SIGNATURE_NOTE, read_range
from fastdenoise.images.codecs.tiff_pages import PageRecord
from fastdenoise.images.codecs.tiff_segments import (
    REWRITABLE_COMPRESSIONS,
    Encoding,
    Range,
    SegmentAllocator,
    encode_segments,
)

# C2PA's manifest, and DNG's two digests of the raw pixels
_SIGNATURE_TAGS = 52545, 50972, 51111
_PHOTOSHOP_LAYERS = 37724
_COG_FLAG, _COG_FLAG_AFTER_EDIT = b"KNOWN_INCOMPATIBLE_EDITION=NO\n ", b"KNOWN_INCOMPATIBLE_EDITION=YES\n"
_COG_HEADER_SIZE = 512
_OME_PIXELS_ELEMENT = re.compile(rb"<(?:\w+:)?Pixels\s[^>]*>")


class TiffWriter:
    def __init__(self, copy: BinaryIO, shared_ranges: set[Range], add_note: Callable[[str], None]) -> None:
        """`shared_ranges` overlap other data, so they are never overwritten."""
        self._structure, self._shared_ranges, self._add_note = tiff.TiffStructure(copy), shared_ranges, add_note
        self._changes: dict[int, tiff.TagChanges] = {}

    def write_plane(self, record: PageRecord, plane_index: int, pixels: np.ndarray) -> None:
        header, ranges = record.header, record.get_segment_ranges()
        encoding, changes = self._select_encoding(record, pixels)
        segments = encode_segments(pixels, encoding)
        if header.is_contiguous and ranges and ranges[0] not in self._shared_ranges and not changes:
            # ImageJ, MetaMorph and Micro-Manager locate uncompressed planes without the offsets tag.
            self._structure.file.seek(ranges[0][0] + plane_index * header.nbytes)
            self._structure.file.writelines(segments)
            return
        owned_ranges = [] if plane_index else [pair for pair in ranges if pair not in self._shared_ranges]
        # Uncompressed planes are only appended, so that they remain adjacent.
        allocator = SegmentAllocator(self._structure, owned_ranges, encoding.compression != COMPRESSION.NONE)
        offsets, sizes = [], []
        for index, data in enumerate(segments):
            is_absent = not record.is_converted_to_rgb() and record.is_segment_absent(index)
            offsets.append(0 if is_absent else allocator.write_segment(data))
            sizes.append(0 if is_absent else len(data))
        if plane_index == 0:
            is_tiled, type = encoding.is_tiled, self._structure.offset_type
            changes[tiff.TILE_OFFSETS if is_tiled else tiff.STRIP_OFFSETS] = type, offsets
            changes[tiff.TILE_BYTE_COUNTS if is_tiled else tiff.STRIP_BYTE_COUNTS] = type, sizes
            self._changes[record.directory.offset] = changes

    def finish_file(self, directories: list[tiff.Directory]) -> None:
        """Rewrites the changed directories, last first, so that each knows where those that it refers to are."""
        structure, new_offsets = self._structure, {0: 0}
        for directory in reversed(directories):
            changes = self._changes.get(directory.offset, {}) | self._remove_signatures(directory)
            if directory.find_entry(_PHOTOSHOP_LAYERS):
                self._add_note("only the composite image is denoised, not the Photoshop layers")
            children = structure.read_integers(directory, tiff.SUB_DIRECTORIES)
            if (new_children := [new_offsets.get(child, child) for child in children]) != children:
                changes[tiff.SUB_DIRECTORIES] = structure.offset_type, new_children
            next_offset = new_offsets.get(directory.next_offset, 0)  # a chain that loops ends here
            if all(entry.code in _SIGNATURE_TAGS for entry in directory.entries):
                new_offsets[directory.offset] = next_offset
            elif changes or next_offset != directory.next_offset:
                new_offsets[directory.offset] = structure.rewrite_directory(directory, changes, next_offset)
            else:
                new_offsets[directory.offset] = directory.offset
        structure.write_first_offset(new_offsets[directories[0].offset])
        self._mark_cloud_optimized_layout_as_edited()

    def _select_encoding(self, record: PageRecord, pixels: np.ndarray) -> tuple[Encoding, tiff.TagChanges]:
        """Returns the page's own encoding where it can hold `pixels`, and the tags that differ otherwise."""
        header, channel_count = record.header, pixels.shape[2]
        size = (header.tilelength, header.tilewidth) if header.is_tiled else (header.rowsperstrip, header.imagewidth)
        is_planar = header.planarconfig == PLANARCONFIG.SEPARATE
        encoding = Encoding(
            size, header.is_tiled, is_planar, self._structure.byte_order, header.bitspersample, header.compression
        )
        is_float_conversion = pixels.dtype != header.dtype and pixels.dtype.kind == "f"
        is_rewritable, is_rgb_conversion = header.compression in REWRITABLE_COMPRESSIONS, record.is_converted_to_rgb()
        if is_rewritable and not is_float_conversion and not is_rgb_conversion:
            return encoding._replace(predictor=header.predictor, fill_order=header.fillorder), {}

        if is_float_conversion or is_rgb_conversion:
            encoding = encoding._replace(bit_depth=8 * pixels.itemsize)
        changes: tiff.TagChanges = dict.fromkeys(tiff.ENCODING_TAGS)
        changes[tiff.BITS_PER_SAMPLE] = tiff.SHORT, [encoding.bit_depth] * channel_count
        if not header.is_tiled:
            changes[tiff.ROWS_PER_STRIP] = tiff.LONG, [header.rowsperstrip]
        if not is_rewritable:
            self._add_note(f"replaced {COMPRESSION(header.compression).name} compression by Deflate, which is lossless")
            encoding = encoding._replace(compression=COMPRESSION.ADOBE_DEFLATE)
            changes[tiff.COMPRESSION] = tiff.SHORT, [encoding.compression]
            changes |= dict.fromkeys(tiff.YCBCR_TAGS)
            if pixels.dtype.kind != "f" and encoding.bit_depth == 8 * pixels.itemsize:
                encoding = encoding._replace(predictor=PREDICTOR.HORIZONTAL)
                changes[tiff.PREDICTOR] = tiff.SHORT, [encoding.predictor]
        if is_rgb_conversion:
            self._add_note(PALETTE_NOTE if header.photometric == PHOTOMETRIC.PALETTE else "converted YCbCr to RGB")
            encoding = encoding._replace(is_planar=False)
            changes |= dict.fromkeys((*tiff.YCBCR_TAGS, tiff.COLOR_MAP, tiff.SAMPLE_FORMAT))
            changes[tiff.PHOTOMETRIC] = tiff.SHORT, [PHOTOMETRIC.RGB]
            changes[tiff.SAMPLES_PER_PIXEL] = tiff.SHORT, [channel_count]
            changes[tiff.PLANAR_CONFIGURATION] = tiff.SHORT, [PLANARCONFIG.CONTIG]
            if header.shaped_description and channel_count != header.samplesperpixel:
                changes[tiff.IMAGE_DESCRIPTION] = None  # tifffile's record of the array's shape
        if is_float_conversion:
            changes |= tiff.create_float_tags(channel_count) | self._convert_metadata_to_float(record)
        return encoding, changes

    def _convert_metadata_to_float(self, record: PageRecord) -> tiff.TagChanges:
        changes: tiff.TagChanges = {}
        if record.directory.find_entry(tiff.COLOR_MAP) and not record.is_converted_to_rgb():
            self._add_note("removed the lookup table, which applies only to integers")
            changes[tiff.COLOR_MAP] = None
            if record.header.photometric == PHOTOMETRIC.PALETTE:
                changes[tiff.PHOTOMETRIC] = tiff.SHORT, [PHOTOMETRIC.MINISBLACK]
        if record.header.is_ome and (entry := record.directory.find_entry(tiff.IMAGE_DESCRIPTION)):
            xml = _OME_PIXELS_ELEMENT.sub(_set_ome_float_type, self._structure.read_bytes(entry))
            changes[tiff.IMAGE_DESCRIPTION] = tiff.ASCII, xml
        return changes

    def _remove_signatures(self, directory: tiff.Directory) -> tiff.TagChanges:
        codes = [code for code in _SIGNATURE_TAGS if directory.find_entry(code)]
        if codes:
            self._add_note(SIGNATURE_NOTE)
        return dict.fromkeys(codes)

    def _mark_cloud_optimized_layout_as_edited(self) -> None:
        """GDAL's flag for a file whose tiles are no longer ordered and framed as its header says."""
        file = self._structure.file
        offset = read_range(file, 0, min(_COG_HEADER_SIZE, file.seek(0, 2))).find(_COG_FLAG)
        if offset >= 0:
            self._structure.write_bytes(offset, _COG_FLAG_AFTER_EDIT)
            self._add_note("the tiles are no longer in cloud-optimized order; gdal_translate -of COG restores it")


def _set_ome_float_type(element: re.Match[bytes]) -> bytes:
    if re.search(rb"\s(?:Pixel)?Type=.(?:double|bit)", element[0]):  # these pages are not converted
        return element[0]
    converted = re.sub(rb"(\s(?:Pixel)?Type=.)\w+", rb"\g<1>float", element[0])
    return re.sub(rb"(\sSignificantBits=.)\d+", rb"\g<1>32", converted)
