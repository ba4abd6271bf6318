"""PSNR and SSIM, as scikit-image defines them by default, in float64 and in bounded memory."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

SSIM_WINDOW = 7
_TILE_PIXELS = 2**16


def psnr(result: Tensor, truth: Tensor, data_range: float = 1.0) -> float:
    """Peak signal-to-noise ratio of two images (..., H, W), in dB."""
    return convert_to_decibels(mean_squared_error(result, truth) / data_range**2)


def convert_to_decibels(relative_squared_error: float) -> float:
    return -10 * math.log10(relative_squared_error) if relative_squared_error else math.inf


def mean_squared_error(result: Tensor, truth: Tensor, *, result_scale: float = 1.0) -> float:
    """`result_scale` converts the result's values to the truth's units."""
    tiles = _iterate_tile_pairs(result, truth, result_scale, overlap=0)
    return sum((x - y).square_().sum().item() for x, y in tiles) / truth.numel()


def ssim(result: Tensor, truth: Tensor, data_range: float = 1.0, *, result_scale: float = 1.0) -> float:
    """Mean structural similarity of two images (..., H, W) over all 7×7 windows; NaN if none fits."""
    if min(truth.shape[-2:]) < SSIM_WINDOW:
        return math.nan
    c1, c2 = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2
    unbiased = SSIM_WINDOW**2 / (SSIM_WINDOW**2 - 1)
    total, count = 0.0, 0
    for x, y in _iterate_tile_pairs(result, truth, result_scale, overlap=SSIM_WINDOW - 1):
        mean_x, mean_y = _compute_window_means(x), _compute_window_means(y)
        product, squares = mean_x * mean_y, mean_x.square() + mean_y.square()
        covariance = unbiased * (_compute_window_means(x * y) - product)
        variances = unbiased * (_compute_window_means(x * x + y * y) - squares)
        similarity = (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))
        total, count = total + similarity.sum().item(), count + similarity.numel()
    return total / count


def _iterate_tile_pairs(
    result: Tensor, truth: Tensor, result_scale: float, overlap: int
) -> Iterator[tuple[Tensor, Tensor]]:
    if result.shape != truth.shape:
        raise ValueError(f"result and truth must have one shape, got {tuple(result.shape)} and {tuple(truth.shape)}")

    height, width = truth.shape[-2:]
    tile_height = min(height, max(math.isqrt(_TILE_PIXELS), _TILE_PIXELS // width))
    tile_width = _TILE_PIXELS // tile_height
    for row, column in itertools.product(
        range(0, height - overlap, tile_height), range(0, width - overlap, tile_width)
    ):
        window = ..., slice(row, row + tile_height + overlap), slice(column, column + tile_width + overlap)
        x, y = (
            image[window].to("cpu", torch.float64, memory_format=torch.contiguous_format) for image in (result, truth)
        )
        yield x * result_scale, y


def _compute_window_means(x: Tensor) -> Tensor:
    for axis in (-2, -1):
        length = x.shape[axis] - SSIM_WINDOW + 1
        sums = x.narrow(axis, 0, length).clone()
        for offset in range(1, SSIM_WINDOW):
            sums += x.narrow(axis, offset, length)
        x = sums
    return x.div_(SSIM_WINDOW**2)
