"""BMP: the pixel array is overwritten in place, so the headers, masks and color profile are kept."""

import struct

import imagecodecs
import numpy as np

from fastdenoise.images.codecs.base import check_range, slice_range
from fastdenoise.images.codecs.single_page import SinglePageFile
from fastdenoise.images.page import Page, check_pixel_limit, create_page, is_intensity_ramp

_BYTE_MASKS = [0xFF << shift for shift in (0, 8, 16, 24)]
_DEFAULT_MASKS = 0xFF0000, 0xFF00, 0xFF
_FILE_HEADER_SIZE, _V5_HEADER_SIZE = 14, 124


class BmpFile(SinglePageFile):
    def _parse_container(self) -> None:
        info = self._info = imagecodecs.bmp_info(self.data)
        check_pixel_limit(*info["shape"])
        is_uncompressed = not info["compression"].startswith("BI_RLE")
        self._has_intensities = info["bitcount"] == 8 and (
            len(info["shape"]) == 2 or is_intensity_ramp(info["palette"])
        )
        masks = (info["masks"] or _DEFAULT_MASKS)[:3]
        self._byte_indices = []  # of each color channel within a pixel, if it has a byte of its own
        if is_uncompressed and self._has_intensities:
            self._byte_indices = [0]
        elif info["bitcount"] >= 24 and set(masks) <= set(_BYTE_MASKS):
            self._byte_indices = [_BYTE_MASKS.index(mask) for mask in masks]
        elif info["bitcount"] > 24:
            raise ValueError(f"channel masks {', '.join(map(hex, masks))} are not supported")
        self._pixel_offset, header_size = struct.unpack_from("<II", self.data, 10)
        if header_size >= _V5_HEADER_SIZE and self.data[70:74] == b"DEBM":  # PROFILE_EMBEDDED
            offset, size = struct.unpack_from("<II", self.data, 126)
            self.icc_profile = bytes(slice_range(self.data, _FILE_HEADER_SIZE + offset, size))
        if not is_uncompressed:
            check_range(self._pixel_offset, struct.unpack_from("<I", self.data, 34)[0], len(self.data))

    def _decode_page(self) -> Page:
        page = create_page(imagecodecs.bmp_decode(self.data, asrgb=False if self._byte_indices == [0] else None))
        if self._info["bitcount"] == 1:
            page.color_slices = []
        return page

    def _encode_file(self, page: Page) -> bytes | memoryview:
        if not self._byte_indices:
            if np.array_equal(page.pixels, self._decode_page().pixels):
                return self.data
            self.add_note("converted to uncompressed 8-bit channels, with only the resolution of the old header")
            pixels = page.pixels[..., 0] if page.pixels.shape[2] == 1 else page.pixels
            return bytes(imagecodecs.bmp_encode(pixels, ppm=self._info["x_ppm"]))
        height, width, _ = page.pixels.shape
        pixel_size = self._info["bitcount"] // 8
        strides = (width * pixel_size + 3) // 4 * 4, pixel_size, 1
        result = bytearray(self.data)
        stored: np.ndarray = np.ndarray((height, width, pixel_size), np.uint8, result, self._pixel_offset, strides)
        rows = stored if self._info["top_down"] else stored[::-1]
        rows[..., self._byte_indices] = page.pixels[..., : len(self._byte_indices)]
        return memoryview(result)
