"""Measures noise in the differences between consecutive frames of a static scene."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdenoise.raw import variance_fit

_BIN_COUNT = 48
_MAX_CORRELATION = 0.05


def _sum_neighbors(plane: Tensor) -> Tensor:
    """The sum of the 8 neighbors of each pixel of (H, W), with reflected borders."""
    padded = F.pad(plane[None], (1, 1, 1, 1), "reflect")[0]
    rows = padded[:-2] + padded[1:-1] + padded[2:]
    return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] - plane


def _check_static(frames: Tensor) -> None:
    """Noise is uncorrelated between diagonal neighbors, row and column noise included. A change of the scene is not."""
    covariance = variance = 0.0
    for difference in map(torch.sub, frames[1:], frames):
        covariance += float((difference[..., 1:, 1:] * difference[..., :-1, :-1]).sum())
        variance += float(difference.square().sum())
    if covariance > (_MAX_CORRELATION + 4 / math.sqrt(frames[1:].numel())) * variance:
        raise ValueError(
            "frames must differ only by noise that is independent between pixels, got a correlation of "
            f"{covariance / variance:.2f}: the scene or the exposure changed, or the frames are not raw"
        )


def _sum_frame_pairs(planes: Tensor, is_clipped: Tensor, edges: Tensor) -> Iterator[Tensor]:
    """For each pair of frames of one channel (K, H, W): the bins' degrees of freedom, and their weighted sums."""
    frame_count, total = len(planes), planes.sum(0)
    # Excluding a pixel for one of its own values would truncate its distribution.
    is_usable = (_sum_neighbors(is_clipped.any(0).float()) == 0) & ~is_clipped.all(0)
    pair_count = frame_count if frame_count > 2 else 1
    weights = is_usable * ((frame_count - 1) / pair_count)
    for index in range(pair_count):
        first, second = planes[index - 1], planes[index]
        keys = (total - first - second) / (frame_count - 2) if frame_count > 2 else _sum_neighbors(total) / 16
        terms = weights, weights * (first + second) / 2, weights * (first - second).square() / 2
        indices = torch.bucketize(keys.flatten(), edges)
        yield variance_fit.sum_bins(indices, [term.flatten() for term in terms], _BIN_COUNT)


def fit_frames(frames: Tensor, is_clipped: Tensor, clipping_bounds: tuple[float, float]) -> variance_fit.VarianceLine:
    """For (K, C, H, W) with K > 1. The other frames select a pair's bin; with K = 2, the neighboring pixels do."""
    _check_static(frames)
    edges = variance_fit.compute_bin_edges(frames[0], _BIN_COUNT)
    channels = zip(frames.unbind(1), is_clipped.unbind(1), strict=True)
    sums = torch.stack([pair_sums for channel in channels for pair_sums in _sum_frame_pairs(*channel, edges)]).sum(0)
    bins = variance_fit.Bins(sums[0], *(sums[1:] / sums[0]))
    is_usable = variance_fit.select_usable_bins(bins, clipping_bounds)
    bins = variance_fit.Bins(*(values[is_usable] for values in bins))
    line = variance_fit.fit_variance_line(bins, variance_fit.compute_squared_errors(bins, bins.variances))
    # Weights from the measured variances favor the bins that are too low, so the second fit uses the fitted ones.
    fitted = (line.slope * bins.means + line.intercept).clamp_min(bins.variances / 2)
    return variance_fit.fit_variance_line(bins, variance_fit.compute_squared_errors(bins, fitted))
