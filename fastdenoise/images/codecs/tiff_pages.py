"""Decoding one TIFF page with tifffile, and what its tags say about its samples."""

import json
import logging
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from fastdenoise.images.codecs import tiff_directories as tiff
from fastdenoise.images.codecs.base import read_range
from fastdenoise.images.page import is_intensity_ramp

_SUPPORTED_PHOTOMETRICS = (
    PHOTOMETRIC.MINISWHITE,
    PHOTOMETRIC.MINISBLACK,
    PHOTOMETRIC.RGB,
    PHOTOMETRIC.PALETTE,
    PHOTOMETRIC.YCBCR,
    PHOTOMETRIC.CFA,
    PHOTOMETRIC.LINEAR_RAW,
)
_STK_PLANE_TABLE, _CFA_PERIOD, _CFA_PATTERN, _GDAL_NODATA = 33629, 33421, 33422, 42113
_MAX_SMOOTH_PALETTE_STEP = 8  # of 255, between adjacent entries

_logged_errors: ContextVar[list[str] | None] = ContextVar("logged_errors", default=None)


def _capture_log_record(record: logging.LogRecord) -> bool:
    if (errors := _logged_errors.get()) is not None and record.levelno >= logging.ERROR:
        errors.append(record.getMessage())
    return errors is None


logging.getLogger("tifffile").addFilter(_capture_log_record)


@contextmanager
def raise_logged_errors() -> Iterator[None]:
    """tifffile logs damage, such as a short strip, and then fills in zeros."""
    errors: list[str] = []
    token = _logged_errors.set(errors)
    try:
        yield
    finally:
        _logged_errors.reset(token)
    if errors:
        raise ValueError(f"malformed file: {errors[0]}")


@dataclass
class PageRecord:
    directory: tiff.Directory
    header: Any
    """The `tifffile.TiffPage`."""
    is_in_stack: bool
    plane_count: int = 1
    """Above 1 if further planes follow the pixels of this page, with no directories of their own."""
    is_preview: bool = False

    def has_intensities(self) -> bool:
        """False for masks and 1-bit images."""
        return self.header.bitspersample != 1 and not self.header.is_mask

    def get_segment_ranges(self) -> list[tuple[int, int]]:
        """Returns the (offset, size) of the pixel data, without the absent segments of a sparse file."""
        header = self.header
        if header.is_contiguous and header.dataoffsets[0] and not header.is_subsampled:
            return [(header.dataoffsets[0], header.nbytes * self.plane_count)]
        return [pair for pair in zip(header.dataoffsets, header.databytecounts, strict=False) if all(pair)]

    def is_segment_absent(self, index: int) -> bool:
        """A sparse file omits the tiles or strips that hold no data."""
        header = self.header
        if header.is_contiguous and header.dataoffsets[0]:
            return False
        return 0 in (*header.dataoffsets[index : index + 1], *header.databytecounts[index : index + 1])

    def get_unsupported_reason(self) -> str | None:
        header = self.header
        if header.photometric not in _SUPPORTED_PHOTOMETRICS:
            name = "CMYK" if header.photometric == PHOTOMETRIC.SEPARATED else getattr(header.photometric, "name", None)
            return f"{name or header.photometric} color is not supported; convert the image to RGB"
        if 0 in (*header.shaped, header.tilelength if header.is_tiled else header.rowsperstrip):
            return f"malformed file: a page of shape {header.shape} has no pixels, or its segments have no rows"
        if header.imagedepth > 1:
            return "volume pages (ImageDepth) are not supported"
        if header.dtype is None or header.dtype.kind not in "iuf" or header.dtype == np.uint64:
            return f"SampleFormat {header.sampleformat} with {header.bitspersample} bits is not supported"
        is_packed = header.bitspersample != 8 * header.dtype.itemsize
        if isinstance(header.bitspersample, tuple) or (is_packed and header.predictor != 1):
            return f"BitsPerSample {header.bitspersample} with Predictor {int(header.predictor)} is not supported"
        if self._requires_libtiff() and (header.bitspersample, header.samplesperpixel) != (8, 3):
            return "YCbCr color is supported only with three 8-bit samples"
        if header.compression == COMPRESSION.OJPEG and header.is_subifd:
            return "old-style JPEG in a sub-directory is not supported"
        if self.read_palette() is not None and header.tags.get(_GDAL_NODATA):
            return "a palette with a no-data index holds classes, which cannot be denoised"
        return None

    def is_converted_to_rgb(self) -> bool:
        return self.header.photometric == PHOTOMETRIC.YCBCR or self.read_palette() is not None

    def read_palette(self) -> np.ndarray | None:
        """Returns the 8-bit colors (N, 3) of a palette image, or None if the samples are intensities."""
        header = self.header
        if header.photometric != PHOTOMETRIC.PALETTE or header.bitspersample > 8 or self.is_in_stack:
            return None
        if header.colormap is None:
            return None
        palette = header.colormap.T >> (8 if header.colormap.max() > 255 else 0)  # some writers store 8-bit values
        steps = np.abs(np.diff(palette.astype(int), axis=0)).max(axis=1)
        is_smooth = steps.any() and np.median(steps[steps > 0]) <= _MAX_SMOOTH_PALETTE_STEP
        # ImageJ stores both display lookup tables and indexed color as a palette.
        return None if is_intensity_ramp(palette) or (header.is_imagej and is_smooth) else palette.astype(np.uint8)

    def decode_pixels(self, plane_index: int = 0) -> np.ndarray:
        """Returns (H, W, C) in native byte order."""
        header = self.header
        if self._requires_libtiff():
            return self._decode_with_libtiff()
        if self.plane_count > 1:
            data = read_range(
                header.parent.filehandle, header.dataoffsets[0] + plane_index * header.nbytes, header.nbytes
            )
            samples = np.frombuffer(data, header.dtype.newbyteorder(header.parent.byteorder)).astype(header.dtype)
        else:
            with raise_logged_errors():
                samples = header.asarray(maxworkers=1)
        separate_count, _, height, width, contiguous_count = header.shaped
        planes = samples.reshape(separate_count, height, width, contiguous_count)
        pixels = np.moveaxis(planes[..., 0], 0, -1) if separate_count > 1 else planes[0]
        pixels = pixels.astype(np.uint8) if pixels.dtype == bool else pixels
        palette = self.read_palette()
        if palette is None:
            return pixels
        extra_samples = np.rint(pixels[..., 1:] * (255 / (2**header.bitspersample - 1))).astype(np.uint8)
        return np.dstack([palette[pixels[..., 0]], extra_samples])

    def select_color_slices(self, channel_count: int) -> list[slice]:
        """A sample is alpha only if ExtraSamples says so. Any other extra sample is a band."""
        header = self.header
        extra_types = dict(zip(range(channel_count - 1, 0, -1), reversed(header.extrasamples), strict=False))
        has_rgb = self.is_converted_to_rgb() or (header.photometric == PHOTOMETRIC.RGB and channel_count >= 3)
        # Zeiss marks independent detector channels as RGB.
        first_band = 3 if has_rgb and not header.parent.is_lsm else 0
        alpha_types = EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA
        bands = [index for index in range(first_band, channel_count) if extra_types.get(index) not in alpha_types]
        return [slice(0, 3)] * bool(first_band) + [slice(index, index + 1) for index in bands]

    def read_nodata_value(self) -> float | None:
        if (text := self.header.tags.valueof(_GDAL_NODATA)) in (None, ""):
            return None
        value, dtype = float(str(text).replace(",", ".")), self.header.dtype
        if dtype.kind != "f":
            return int(value) if value.is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max else None
        largest = float(np.finfo(dtype).max)
        # Writers print the largest float with too few digits.
        return float(np.copysign(largest, value)) if abs(value) > largest * (1 - 1e-5) else value

    def read_mosaic_period(self) -> tuple[int, int] | None:
        header = self.header
        if header.samplesperpixel > 1 or (header.photometric != PHOTOMETRIC.CFA and _CFA_PATTERN not in header.tags):
            return None
        height, width = header.tags.valueof(_CFA_PERIOD, (2, 2))
        if not 0 < min(height, width) <= max(height, width) <= 16:
            raise ValueError(f"malformed file: CFARepeatPatternDim is ({height}, {width})")
        return height, width

    def _requires_libtiff(self) -> bool:
        """tifffile converts YCbCr only through a codec such as JPEG."""
        header = self.header
        has_color_codec = header.compression in tifffile.TIFF.IMAGE_COMPRESSIONS - {COMPRESSION.OJPEG}
        is_converted = has_color_codec and header.planarconfig == PLANARCONFIG.CONTIG and not header.extrasamples
        return header.photometric == PHOTOMETRIC.YCBCR and not is_converted

    def _decode_with_libtiff(self) -> np.ndarray:
        header = self.header
        if header.is_subifd:
            raise ValueError("YCbCr color in a sub-directory is supported only with JPEG compression")
        with mmap.mmap(header.parent.filehandle.fileno(), 0, access=mmap.ACCESS_READ) as data:
            rgba = imagecodecs.tiff_decode(data, index=header.index, asrgb=True)
        # libtiff applies the flips of the orientation, but does not transpose.
        flips = (int(header.tags.valueof(tiff.ORIENTATION, 1)) - 1) % 4
        return np.ascontiguousarray(rgba[:: -1 if flips > 1 else 1, :: -1 if flips in (1, 2) else 1, :3])


def count_planes(header: Any, page_count: int) -> int:
    """MetaMorph, ImageJ and tifffile may write one directory for a whole stack."""
    if header.is_stk and (plane_table := header.tags.get(_STK_PLANE_TABLE)):
        return plane_table.count
    if header.shaped_description and '"truncated": true' in header.shaped_description:
        return int(np.prod(json.loads(header.shaped_description)["shape"])) // header.size
    if page_count == 1 and header.is_imagej and not header.is_ome and header.is_final:
        return int(header.parent.imagej_metadata.get("images", 1)) if header.parent.imagej_metadata else 1
    return 1
