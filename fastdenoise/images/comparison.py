"""What denoising did to one frame: crops to look at, and the removed noise against brightness."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

CROP_SIDE = 320
_SCATTERED_PIXELS = 2**18
_BINS = 16
_MIN_PIXELS_IN_BIN = 32
_SHOWN_DEVIATIONS = 4  # of the noise, from mid-gray to white
_DISPLAY_GAMMA = 2.2


class Excerpt(NamedTuple):
    crop: np.ndarray
    """(h, w, C), from the center."""
    scattered: np.ndarray
    """(pixels, C), from all over the frame."""
    size: tuple[int, int]


class Comparison(NamedTuple):
    size: tuple[int, int]
    """The frame's width and height, upright."""
    pictures: tuple[np.ndarray, ...]
    """Before, after and the removed noise: upright, 8-bit, (h, w, C)."""
    gain: int
    """By how much the picture of the noise is amplified."""
    level: float
    """The root mean square of the removed noise, with white at 255."""
    curves: list[list[tuple[float, float]]]
    """For each channel, points (brightness, level), with white at 255."""


def extract_excerpt(frame: Tensor) -> Excerpt:
    """Copies as much of a frame (C, H, W) as a comparison needs."""
    channels, height, width = frame.shape
    pixels = frame.permute(1, 2, 0).numpy()
    top, left = (max(0, (side - CROP_SIDE) // 2) for side in (height, width))
    step = math.isqrt(height * width // _SCATTERED_PIXELS) | 1
    crop, scattered = pixels[top : top + CROP_SIDE, left : left + CROP_SIDE], pixels[::step, ::step]
    return Excerpt(crop.astype(float), scattered.astype(float).reshape(-1, channels), (width, height))


@np.errstate(invalid="ignore")  # infinite pixels
def compare_excerpts(
    before: Excerpt, after: Excerpt, levels: tuple[float, float], orientation: int, *, linear: bool
) -> Comparison:
    """`levels` is the stored (black, white), and `orientation` EXIF's."""
    black, span = levels[0], levels[1] - levels[0]
    noise = (before.scattered - after.scattered) / span * 255
    valid = np.isfinite(noise).all(axis=1)
    noise, brightness = noise[valid], (after.scattered[valid] - black) / span * 255
    level = _compute_root_mean_square(noise)
    gain = int(np.clip(128 / _SHOWN_DEVIATIONS / max(level, 1e-9), 1, 32))
    exponent = 1 / _DISPLAY_GAMMA if linear else 1
    pictures = [((excerpt.crop - black) / span).clip(0, 1) ** exponent for excerpt in (before, after)]
    pictures.append(0.5 + (before.crop - after.crop) / span * gain)
    return Comparison(
        before.size[::-1] if orientation > 4 else before.size,
        tuple(_apply_orientation(_convert_to_uint8(picture), orientation) for picture in pictures),
        gain,
        level,
        [_compute_noise_curve(*channel) for channel in zip(brightness.T, noise.T, strict=True)],
    )


def _compute_root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(np.square(values).sum() / max(values.size, 1))


def _compute_noise_curve(brightness: np.ndarray, noise: np.ndarray) -> list[tuple[float, float]]:
    brightness = brightness.clip(0, 255)
    bins = brightness // (256 / _BINS)
    return [
        (float(brightness[is_in_bin].mean()), _compute_root_mean_square(noise[is_in_bin]))
        for is_in_bin in (bins == index for index in range(_BINS))
        if is_in_bin.sum() >= _MIN_PIXELS_IN_BIN
    ]


def _convert_to_uint8(picture: np.ndarray) -> np.ndarray:
    return (np.nan_to_num(picture).clip(0, 1) * 255).round().astype(np.uint8)


def _apply_orientation(picture: np.ndarray, orientation: int) -> np.ndarray:
    picture = picture.swapaxes(0, 1) if orientation > 4 else picture
    return picture[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
