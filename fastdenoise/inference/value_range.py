"""Estimation of the black and white levels that normalization maps to 0 and 1."""

import math

import numpy as np
import torch
from torch import Tensor

_SAMPLE_SIZE = 2**18
_RUN_LENGTH = 16  # the mean of this many neighbors has a quarter of their noise
_OVERSHOOT = 0.2  # of the range: what such means of noise with sigma 0.2 stay within
_MIN_UNIT_RANGE_PEAK = 0.1
_MIN_SPAN = 1e-30


def estimate_value_range(*frames: Tensor) -> tuple[float, float]:
    """The stored values (black, white) that map to 0 and 1, for frames (..., H, W) that share one scale.

    8-bit data has (0, 255). Other data gets the first of ..., 1/4, 1, 4, 16, 64, 255, 1023, 4095, 16383,
    65535, ... that holds nearly all of it, so that 12-bit data in a 16-bit file has exactly (0, 4095).
    """
    if all(frame.dtype is torch.uint8 for frame in frames):
        return 0.0, 255.0
    values = np.concatenate([_sample_values(frame, _SAMPLE_SIZE // len(frames)) for frame in frames])
    values = values[np.isfinite(values)]
    if not values.size:
        return 0.0, 1.0
    low, high = _compute_trimmed_extent(values, 0.001)
    if any(frame.is_floating_point() for frame in frames):
        black, white = _estimate_float_range(values.clip(low, high))
        if (black, white) == (0, 1):
            return black, white
        min_span = max(abs(low) * 2**-12, _MIN_SPAN)  # less would be lost in float32's rounding
    else:
        min_span = 255.0
        white = _round_up_white_level(max(-low, high, min_span))
        black = -white if low < -_OVERSHOOT * white else 0.0

    # A signal on a large offset, as from a scientific camera, would have almost no contrast.
    span = _round_up_white_level(max(high - low, min_span))
    if span < white and 0 < high - low < 2 * max(low, -high):
        return low, low + span
    return black, white


def _estimate_float_range(values: np.ndarray) -> tuple[float, float]:
    """Noise in floats is not clipped to the signal's range, so the range is estimated from local means."""
    run = min(_RUN_LENGTH, values.size)
    low, high = _compute_trimmed_extent(values[: values.size // run * run].reshape(-1, run).mean(axis=1), 0.01)
    largest = np.abs(values).max()
    if largest == 0 or (largest > _MIN_UNIT_RANGE_PEAK and low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT):
        return 0.0, 1.0
    # Where means cancel out, most values must still be within the clamping limits of the network input.
    noisy_peak = _compute_trimmed_extent(np.abs(values), 0.01)[1]
    white = _round_up_white_level(max(max(-low, high) / (1 + _OVERSHOOT), noisy_peak / 2, _MIN_SPAN))
    return (-white if low < -_OVERSHOOT * white else 0.0), white


def _sample_values(frame: Tensor, size: int) -> np.ndarray:
    """About `size` values, as runs of neighbors spread over the frame."""
    step = math.isqrt(frame.numel() // max(size, 1))
    if step > 1:
        step |= 1  # an even step would see only one color of a Bayer mosaic's rows
        frame = frame[..., ::step, :].unfold(-1, min(_RUN_LENGTH, frame.shape[-1]), _RUN_LENGTH * step)
    return frame.detach().cpu().double().flatten().numpy()


def _compute_trimmed_extent(values: np.ndarray, outlier_ratio: float) -> tuple[float, float]:
    """(minimum, maximum) without `outlier_ratio` of the values at each end, or up to 16 in a small image."""
    trim_count = max(int(values.size * outlier_ratio), min(values.size // 50, 16))
    ends = [trim_count, values.size - 1 - trim_count]
    low, high = np.partition(values, ends)[ends]
    return float(low), float(high)


def _round_up_white_level(value: float) -> float:
    """The first power of 4 that reaches `value`; from 8 bits up, the greatest integer of that many bits."""
    power = 4.0 ** min(math.ceil(math.log2(value) / 2), 511)
    return power - 1 if power >= 256 else power
