"""PNG: the IDAT chunks are replaced, and the other chunks are kept in order."""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import imagecodecs
import numpy as np

from fastdenoise.images.codecs.base import PALETTE_NOTE, SIGNATURE_NOTE, slice_range
from fastdenoise.images.codecs.single_page import SinglePageFile
from fastdenoise.images.page import Page, check_pixel_limit, create_page, is_intensity_ramp

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_GRAY, _RGB, _PALETTE, _RGBA = 0, 2, 3, 6
_SIGNATURE_CHUNKS = b"caBX", b"dSIG"
_IDAT_INDEX_CHUNK = b"iDOT"  # Apple's offsets into the old IDAT chunks
_XMP_PREFIX = b"XML:com.adobe.xmp\0"
_COMPRESSION_LEVEL = 2
# (first row, first column, row step, column step) of each pass
_ADAM7_PASSES = (0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)


class _Header(NamedTuple):
    width: int
    height: int
    bit_depth: int
    color_type: int
    compression: int
    filter: int
    is_interlaced: int

    def pack_body(self) -> bytes:
        return struct.pack(">IIBBBBB", *self)


class _Chunk(NamedTuple):
    type: bytes
    data: memoryview
    """With its length, type and CRC."""


class PngFile(SinglePageFile):
    def _parse_container(self) -> None:
        self._chunks = list(_parse_chunks(self.data))
        self._header = _Header(*struct.unpack(">IIBBBBB", self._get_body(b"IHDR")))
        check_pixel_limit(self._header.height, self._header.width)
        for type, data in self._chunks:
            if type == b"acTL":
                raise ValueError("animations are not supported")
            if type[:1].isupper() and type not in (b"IHDR", b"PLTE", b"IDAT", b"IEND"):
                raise ValueError(f"critical chunk {type.decode('latin-1')} is not supported")
            if type in (b"IHDR", b"PLTE") and zlib.crc32(data[4:-4]) != int.from_bytes(data[-4:]):
                raise ValueError(f"CRC mismatch in chunk {type.decode()}")
        self.exif = self._get_body(b"eXIf").removeprefix(b"Exif\0\0") or None
        if self.as_float:
            self.icc_profile = imagecodecs.png_info(self.data)["iccprofile"]
            if text := self._get_body(b"iTXt", _XMP_PREFIX).removeprefix(_XMP_PREFIX):
                self.xmp = (zlib.decompress if text[0] else bytes)(text[2:].split(b"\0", 2)[2])

    def _decode_page(self) -> Page:
        samples, palette, header = self._decode_samples(), self._read_palette(), self._header
        page = create_page(samples, header.bit_depth) if palette is None else create_page(palette[samples])
        if header.bit_depth == 1:
            page.color_slices = []
        key = self._get_body(b"tRNS")
        if (header.color_type, len(key)) in ((_GRAY, 2), (_RGB, 6)):
            page.nodata_value = struct.unpack(f">{len(key) // 2}H", key)
        return page

    def _encode_file(self, page: Page) -> bytes | memoryview:
        header, palette = self._header, self._read_palette()
        replacements = dict.fromkeys((*_SIGNATURE_CHUNKS, _IDAT_INDEX_CHUNK), b"")
        if palette is not None:
            if np.array_equal(page.pixels, palette[self._decode_samples()]):
                return self.data
            self.add_note(PALETTE_NOTE)
            has_alpha = palette.shape[1] == 4
            header = header._replace(bit_depth=8, color_type=_RGBA if has_alpha else _RGB)
            # PLTE and hIST remain valid, as a suggested palette.
            replacements |= {b"IHDR": _pack_chunk(b"IHDR", header.pack_body()), b"tRNS": b""}
            if index := self._get_body(b"bKGD"):
                replacements[b"bKGD"] = _pack_chunk(b"bKGD", palette[index[0], :3].astype(">u2").tobytes())
            if has_alpha and (significant_bits := self._get_body(b"sBIT")):
                replacements[b"sBIT"] = _pack_chunk(b"sBIT", significant_bits + b"\x08")
        if any(chunk.type in _SIGNATURE_CHUNKS for chunk in self._chunks):
            self.add_note(SIGNATURE_NOTE)
        replacements[b"IDAT"] = _encode_idat_chunks(page.pixels, header)
        parts = [_SIGNATURE]
        for type, data in self._chunks:
            parts.append(replacements[type] if type in replacements else bytes(data))
            if type == b"IDAT":
                replacements[type] = b""
        trailer = self.data[len(_SIGNATURE) + sum(len(chunk.data) for chunk in self._chunks) :]
        return b"".join([*parts, trailer])

    def _get_body(self, type: bytes, prefix: bytes = b"") -> bytes:
        bodies = (bytes(chunk.data[8:-4]) for chunk in self._chunks if chunk.type == type)
        return next((body for body in bodies if body.startswith(prefix)), b"")

    def _decode_samples(self) -> np.ndarray:
        """Decodes without the ancillary chunks, and indices as grayscale, so that libpng applies no transform."""
        header = self._header._replace(color_type=_GRAY) if self._header.color_type == _PALETTE else self._header
        idat_chunks = (chunk.data for chunk in self._chunks if chunk.type == b"IDAT")
        samples = imagecodecs.png_decode(
            b"".join([_SIGNATURE, _pack_chunk(b"IHDR", header.pack_body()), *idat_chunks, _pack_chunk(b"IEND", b"")])
        )
        return samples >> (8 - header.bit_depth) if header.bit_depth < 8 else samples

    def _read_palette(self) -> np.ndarray | None:
        """Returns (256, 3 or 4), or None if the samples are intensities."""
        if self._header.color_type != _PALETTE:
            return None
        colors, alpha = np.frombuffer(self._get_body(b"PLTE"), np.uint8).reshape(-1, 3), self._get_body(b"tRNS")
        if not len(colors):
            raise ValueError("malformed file: missing PLTE chunk")
        if self._header.bit_depth == 8 and not alpha and is_intensity_ramp(colors):
            return None
        palette = np.pad(colors[:256], ((0, 256 - len(colors[:256])), (0, 0)))
        return np.column_stack([palette, np.frombuffer(alpha.ljust(256, b"\xff"), np.uint8, 256)]) if alpha else palette


def encode_png(pixels: np.ndarray) -> bytes:
    """Returns a file without metadata for 8- or 16-bit `pixels` (H, W, C)."""
    pixels = np.ascontiguousarray(pixels)
    return bytes(imagecodecs.png_encode(pixels, _COMPRESSION_LEVEL, filter=imagecodecs.PNG.FILTER.PAETH))


def _encode_idat_chunks(pixels: np.ndarray, header: _Header) -> bytes:
    if header.bit_depth >= 8 and not header.is_interlaced:
        return b"".join(data for type, data in _parse_chunks(memoryview(encode_png(pixels))) if type == b"IDAT")
    # imagecodecs writes neither interlaced nor packed samples.
    scanlines = []
    for row, column, row_step, column_step in _ADAM7_PASSES if header.is_interlaced else [(0, 0, 1, 1)]:
        samples = np.ascontiguousarray(pixels[row::row_step, column::column_step], pixels.dtype.newbyteorder(">"))
        if samples.size:
            data = samples.tobytes()
            if header.bit_depth < 8:
                data = bytes(imagecodecs.packints_encode(samples, header.bit_depth, runlen=samples.shape[1]))
            rows = np.frombuffer(data, np.uint8).reshape(len(samples), -1)
            up_filtered = np.diff(rows, axis=0, prepend=np.uint8(0))
            scanlines.append(np.pad(up_filtered, ((0, 0), (1, 0)), constant_values=2).tobytes())
    return _pack_chunk(b"IDAT", zlib.compress(b"".join(scanlines), _COMPRESSION_LEVEL))


def _parse_chunks(data: memoryview) -> Iterator[_Chunk]:
    offset, type = len(_SIGNATURE), b""
    while type != b"IEND":
        size, type = struct.unpack(">I4s", slice_range(data, offset, 8))
        yield _Chunk(type, slice_range(data, offset, size + 12))
        offset += size + 12


def _pack_chunk(type: bytes, body: bytes) -> bytes:
    return len(body).to_bytes(4) + type + body + zlib.crc32(type + body).to_bytes(4)
