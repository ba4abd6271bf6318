"""One image of a file, and what its samples mean."""

from dataclasses import dataclass

import numpy as np

MAX_PIXELS = 250_000_000
"""The limit for one page. It falls in proportion for more than four channels."""


@dataclass(kw_only=True)
class Page:
    pixels: np.ndarray
    """(H, W, C) with every channel, as stored: not rotated, color-converted or premultiplied."""
    color_slices: list[slice]
    """The groups of one or three channels that hold intensities, unlike alpha or depth."""
    bit_depth: int | None = None
    """The significant low bits of unsigned samples, if the file states them."""
    nodata_value: float | tuple[int, ...] | None = None
    """Marks a missing sample; a tuple marks a pixel whose channels all match."""
    nodata_mask: np.ndarray | None = None
    """(H, W), true for the pixels that the file marks as missing by other means."""
    mosaic_period: tuple[int, int] | None = None
    """The height and width of the repeated cell, if the file marks the page as a color filter mosaic."""
    orientation: int = 1
    """EXIF's code."""
    is_linear: bool = False
    is_preview: bool = False
    """Whether it is a thumbnail or a reduced level of a pyramid."""

    def get_max_value(self) -> int | None:
        """Returns the largest storable value if that is below the maximum of the dtype."""
        is_narrow = self.pixels.dtype.kind == "u" and self.bit_depth and self.bit_depth < 8 * self.pixels.itemsize
        return 2**self.bit_depth - 1 if self.bit_depth and is_narrow else None

    def match_nodata_value(self, samples: np.ndarray) -> np.ndarray:
        """Returns a mask that broadcasts to `samples` (H, W, C)."""
        if self.nodata_value is None:
            return np.zeros((1, 1, 1), bool)
        if isinstance(self.nodata_value, tuple):
            return (samples == self.nodata_value).all(axis=-1, keepdims=True)
        return samples == self.nodata_value


def create_page(pixels: np.ndarray, bit_depth: int | None = None) -> Page:
    """Wraps grayscale or RGB `pixels`, (H, W) or (H, W, C), in which a second or fourth channel is alpha."""
    pixels = np.atleast_3d(pixels)
    return Page(pixels=pixels, color_slices=[slice(0, 3 if pixels.shape[2] > 2 else 1)], bit_depth=bit_depth)


def check_pixel_limit(height: int, width: int, channel_count: int = 1) -> None:
    if height * width * max(channel_count, 4) > MAX_PIXELS * 4:
        raise ValueError(
            f"{width}×{height} pixels of {channel_count} channels exceed the limit of "
            f"{MAX_PIXELS // 10**6} megapixels of 4 channels"
        )


def is_intensity_ramp(palette: np.ndarray) -> bool:
    """Whether `palette` (N, C) is a display lookup table: at least 256 entries, monotonic in each channel."""
    steps = np.diff(palette.astype(np.int32), axis=0)
    return len(palette) >= 256 and bool(((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)).all())
