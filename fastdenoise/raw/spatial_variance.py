"""Measures noise in the small blocks of a single frame.

Texture is concentrated in the first principal components of blocks that span the channels, and noise is spread over
all. The components form three bands, whose noise is independent: the first ranks the blocks by texture, the last
measures the noise, and the middle one predicts how much texture remains in the last.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdenoise.raw import variance_fit

MIN_FRAME_SIZE = 16
_BLOCK_SIZES = {1: 8, 2: 6, 3: 4, 4: 4}  # by channel count, for about 64 values
_STRIP_HEIGHT = 32
_BLOCK_DEGREES_OF_FREEDOM = 10  # the last band has about 30 components, and blocks overlap by half
_BRIGHTNESS_BIN_COUNT = 24
_TEXTURE_QUANTILES = (0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85)
_LEAKAGES = [step / 20 for step in range(12)]  # the last band's texture, as a fraction of the middle band's
# The standard error that texture adds to a bin, as fractions of the excess power of the first and the middle band.
_FIRST_BAND_ERROR, _MIDDLE_BAND_ERROR = 0.03, 0.1


class _Bands(NamedTuple):
    """Vectors over blocks or bins. A band's mean is the value whose noise variance the band has."""

    first_power: Tensor
    middle_power: Tensor
    last_power: Tensor
    first_mean: Tensor
    middle_mean: Tensor
    last_mean: Tensor


def _extract_blocks(strip: Tensor, is_clipped: Tensor) -> tuple[Tensor, Tensor]:
    """The unclipped blocks of (C, H, W): centered values (N, C * size²), and the channels' means (N, C)."""
    size = _BLOCK_SIZES[len(strip)]
    blocks = strip.unfold(1, size, size // 2).unfold(2, size, size // 2).permute(1, 2, 0, 3, 4)
    is_usable = F.max_pool2d(is_clipped.any(0)[None].float(), size, size // 2)[0] == 0
    blocks = blocks[is_usable].flatten(2).double()
    means = blocks.mean(2)
    return (blocks - means[..., None]).flatten(1), means


def _compute_components(strips: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Columns in descending order of power. Each block has the same weight, so that edges do not dominate."""
    channel_count = len(strips[0][0])
    area = _BLOCK_SIZES[channel_count] ** 2
    # This gives the channels' means negative eigenvalues, which tells them from other directions of no power.
    covariance = -torch.block_diag(*torch.ones(channel_count, area, area, dtype=torch.float64))
    for strip in strips:
        directions = F.normalize(_extract_blocks(*strip)[0])
        covariance += directions.T @ directions
    return torch.linalg.eigh(covariance).eigenvectors[:, channel_count:].flip(1)


def _measure_blocks(planes: Tensor, is_clipped: Tensor) -> Iterator[Tensor]:
    """The fields of `_Bands` for each strip of up to four channels."""
    height = min(_STRIP_HEIGHT, planes.shape[1] // 2)
    strips = list(zip(planes.split(height, 1), is_clipped.split(height, 1), strict=True))
    strips = [strip for strip in strips if strip[0].shape[1] >= _BLOCK_SIZES[len(planes)]]
    for parity in 0, 1:
        # Components from the measured strips themselves would fit their noise, and underestimate it.
        components = _compute_components(strips[1 - parity :: 2])
        channel_weights = components.square().unflatten(0, (len(planes), -1)).sum(1)
        boundaries = [components.shape[1] // 4, components.shape[1] // 2]
        for strip in strips[parity::2]:
            values, means = _extract_blocks(*strip)
            terms = (values @ components).square(), means @ channel_weights
            yield torch.stack([band.mean(1) for term in terms for band in term.tensor_split(boundaries, 1)])


def _bin_blocks(blocks: _Bands) -> tuple[Tensor, _Bands]:
    """The block counts and the averages of bins by brightness, and within each by the quantile of texture."""
    edges = variance_fit.compute_bin_edges(blocks.last_mean, _BRIGHTNESS_BIN_COUNT)
    brightness = torch.bucketize(blocks.last_mean, edges)
    order = blocks.first_power.argsort()
    order = order[brightness[order].argsort(stable=True)]
    counts = brightness.bincount()
    ranks = order.argsort() - (counts.cumsum(0) - counts)[brightness]
    texture = torch.bucketize(ranks / counts[brightness], torch.tensor(_TEXTURE_QUANTILES))
    indices = texture * _BRIGHTNESS_BIN_COUNT + brightness
    bin_count = (len(_TEXTURE_QUANTILES) + 1) * _BRIGHTNESS_BIN_COUNT
    sums = variance_fit.sum_bins(indices, [torch.ones_like(indices), *blocks], bin_count)
    return sums[0], _Bands(*(sums[1:] / sums[0]))


def fit_frame(frame: Tensor, is_clipped: Tensor, clipping_bounds: tuple[float, float]) -> variance_fit.VarianceLine:
    """For (C, H, W) with sides of MIN_FRAME_SIZE or more."""
    groups = zip(frame.split(max(_BLOCK_SIZES)), is_clipped.split(max(_BLOCK_SIZES)), strict=True)
    blocks = torch.cat([strip for group in groups for strip in _measure_blocks(*group)], dim=1)
    if not blocks.numel():
        raise ValueError(
            f"frames must have unclipped regions, got {int(is_clipped.sum())} clipped values in all blocks"
        )
    counts, bands = _bin_blocks(_Bands(*blocks))
    bins = variance_fit.Bins(counts * _BLOCK_DEGREES_OF_FREEDOM, bands.last_mean, bands.last_power)
    is_usable = variance_fit.select_usable_bins(bins, clipping_bounds)
    bins, bands = variance_fit.Bins(*torch.stack(bins)[:, is_usable]), _Bands(*torch.stack(bands)[:, is_usable])
    texture_errors = _FIRST_BAND_ERROR * (bands.first_power - bands.last_power).clamp_min(0)
    texture_errors += _MIDDLE_BAND_ERROR * (bands.middle_power - bands.last_power).clamp_min(0)
    squared_errors = variance_fit.compute_squared_errors(bins, bins.variances) + texture_errors.square()

    def fit_with_leakage(leakage: float) -> variance_fit.VarianceLine:
        means = (bands.last_mean - leakage * bands.middle_mean) / (1 - leakage)
        variances = (bands.last_power - leakage * bands.middle_power) / (1 - leakage)
        corrected = bins._replace(means=means, variances=variances)
        return variance_fit.fit_variance_line(corrected, squared_errors / (1 - leakage) ** 2)

    line = min(map(fit_with_leakage, _LEAKAGES), key=lambda line: line.chi_square)
    return line._replace(min_variance=float(bins.variances.min()))
