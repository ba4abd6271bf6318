"""Estimates `shot` and `read_var` from raw frames, as the slope and intercept of variance against mean."""

import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from fastdenoise._checks import UNBOUNDED, check_number
from fastdenoise.noise.checks import check_image
from fastdenoise.noise.constants import INTEGER_DTYPES
from fastdenoise.raw.spatial_variance import MIN_FRAME_SIZE, fit_frame
from fastdenoise.raw.temporal_variance import fit_frames
from fastdenoise.raw.variance_fit import VarianceLine

_MAX_RELATIVE_ERROR = 0.1


class NoiseLevels(NamedTuple):
    """The variance at the value x is shot * x + read_var, with black at 0 and white at 1."""

    shot: float
    read_var: float


def _normalize_frames(frames: Tensor, black_level: float, white_level: float | None) -> Tensor:
    check_image("frames", frames)
    if frames.dim() != 4 or not frames.numel() or min(frames.shape[2:]) < MIN_FRAME_SIZE:
        raise ValueError(
            f"frames must have shape (K, C, H, W) with sides of {MIN_FRAME_SIZE} or more, got {tuple(frames.shape)}"
        )
    if white_level is None:
        white_level = torch.iinfo(frames.dtype).max if frames.dtype in INTEGER_DTYPES else 1.0
    check_number("black_level", black_level, -UNBOUNDED)
    check_number("white_level", white_level)
    if white_level <= black_level:
        raise ValueError(f"white_level must be above black_level, got {white_level} and {black_level}")
    frames = frames.detach().to("cpu", torch.float32, copy=True).sub_(black_level).div_(white_level - black_level)
    if invalid_count := int(frames.isfinite().logical_not_().sum()):
        raise ValueError(f"frames must be finite, got {invalid_count} values that are NaN or infinite")
    return frames


def _find_clipping(frames: Tensor) -> tuple[Tensor, tuple[float, float]]:
    """The clipped values and the two bounds. An extreme value that occurs only once is not a bound."""
    low, high = map(float, frames.aminmax())
    if low == high:
        raise ValueError(f"frames must have a range of brightness, got the constant {low:.4g}")
    low = low if (frames == low).count_nonzero() > 1 else -math.inf
    high = high if (frames == high).count_nonzero() > 1 else math.inf
    return (frames == low) | (frames == high), (low, high)


def _check_black_level(line: VarianceLine, black_level: float) -> None:
    if -line.intercept > max(5 * line.intercept_error, line.min_variance / 2):
        raise ValueError(
            f"the variance extrapolates to 0 at {-line.intercept / line.slope:.4g} of the range above "
            f"black_level={black_level}: pass the sensor's black level, or several frames if the scene is textured"
        )


def _warn_if_imprecise(levels: NoiseLevels, line: VarianceLine) -> None:
    """`shot` is judged by its effect on the brightest bin, so that a true value of 0 is no cause."""
    max_variance = levels.shot * line.max_mean + levels.read_var
    is_shot_imprecise = line.slope_error * line.max_mean > _MAX_RELATIVE_ERROR / 2 * max_variance
    if is_shot_imprecise or line.intercept_error > _MAX_RELATIVE_ERROR * levels.read_var:
        warnings.warn(
            f"the noise levels are imprecise: shot={levels.shot:.3g} ± {line.slope_error:.2g}, "
            f"read_var={levels.read_var:.3g} ± {line.intercept_error:.2g} (standard errors). "
            "Use more frames, or a scene with darker and flatter regions.",
            stacklevel=3,
        )


def estimate_noise_levels(frames: Tensor, *, black_level: float = 0, white_level: float | None = None) -> NoiseLevels:
    """The `shot` and `read_var` of `poisson_gaussian_noise` that match a camera's frames.

    Args:
        frames: (K, C, H, W) linear frames of one static scene with dark and bright regions, such as packed raw data.
            With K = 1 the noise is measured in flat regions.
        black_level: the stored value of no light.
        white_level: the stored value that becomes 1. The default is the dtype's maximum for integers, and otherwise 1.

    Raises:
        ValueError: if the frames are not finite, have no noise or no range of brightness, show motion or demosaicing,
            or contradict `black_level`. An imprecise estimate gives a warning.
    """
    frames = _normalize_frames(frames, black_level, white_level)
    is_clipped, bounds = _find_clipping(frames)
    line = fit_frames(frames, is_clipped, bounds) if len(frames) > 1 else fit_frame(frames[0], is_clipped[0], bounds)
    _check_black_level(line, black_level)
    levels = NoiseLevels(max(line.slope, 0.0), max(line.intercept, 0.0))
    _warn_if_imprecise(levels, line)
    return levels
