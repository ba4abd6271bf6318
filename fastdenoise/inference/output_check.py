"""The check of a model's residual, its input minus its output. What does not look like noise is put back."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdenoise.inference.cell_statistics import CellStatistics
from fastdenoise.inference.cells import (
    CELL_SIDE,
    compute_local_median,
    get_cell_region,
    list_strips,
    pad_map,
    sum_blocks,
    sum_neighbors,
    upsample_map,
)
from fastdenoise.inference.noise_estimation import ChannelNoise, NoiseMaps
from fastdenoise.inference.tiling import Region
from fastdenoise.models.bases import view_blocks
from fastdenoise.models.pyramid import compute_binomial_sums

CHECK_PERIOD = 32
CHECK_RADIUS = 96
"""The result within a window that starts at a multiple of `CHECK_PERIOD` is exact at this distance from its border."""

# The limit on the residual's energy over the noise floor, at these values of whiteness. The floor underestimates
# correlated noise more, since part of that lies below a cell's frequencies.
_WHITE_TOLERANCE, _CORRELATED_TOLERANCE = 3.0, 10.0
_STRUCTURED_TOLERANCE = 1.8  # where structure fills the image, which a network easily takes for noise
_LOCAL_WHITE_TOLERANCE = 1.5
_CELL_TOLERANCE = 2.0  # for one cell, over that for 3×3 cells
_MAX_CONTRAST_RATIO = 100.0
_MAX_EDGE_RATIO, _EDGE_RADIUS = 0.5, 2  # of the cells within that radius
_MAX_HOT_PIXEL_COUNT = 2.5  # in one cell
_INPUT_TOLERANCE = 3.0
_SPIKE_SIGMAS = 4.7
_SKEWNESS_TOLERANCE, _SIGMAS_PER_SKEWNESS = 0.15, 14.0
_SPIKE_RADIUS = 2
_SMOOTHING_POWER = 36.0  # the binomial filter's gain for white noise
_MAX_NOISE_ANISOTROPY, _MIN_STROKE_ANISOTROPY = 0.3, 0.5
_PEAK_RATIO = 55.0
_MEAN_RADIUS = 3  # cells
_BACKED_OFF_GAIN = 0.5


class ResidualLimits(NamedTuple):
    """Maps (C, h, w) of one frame."""

    energy: Tensor
    """The greatest mean square of the residual."""
    is_variable: Tensor
    """False for constant cells, which stay as they are."""
    keeps_mean: Tensor
    max_gain: Tensor
    """The greatest fraction of the residual that is removed."""


def compute_limits(
    statistics: CellStatistics, maps: NoiseMaps, noise: Sequence[ChannelNoise], unit: float, keeps_edges: Sequence[bool]
) -> ResidualLimits:
    """Returns the limits for a residual in multiples of `unit`.

    Nothing may be removed from a cell whose contrast is far above the noise, if most nearby cells are like it or its
    channel has `keeps_edges`.
    """
    factors = [(_select_tolerance(channel), channel.confidence) for channel in noise]
    tolerance, confidence = maps.brightness.new_tensor(factors).T[..., None, None]
    energy = (tolerance * maps.floor_variance).maximum(_LOCAL_WHITE_TOLERANCE * maps.white_variance)
    energy *= confidence.clamp(min=1)
    variance = statistics.variance.nan_to_num(torch.inf)
    energy = energy.minimum(_INPUT_TOLERANCE * _average_neighbors(variance, 1))
    is_edge = (variance > _MAX_CONTRAST_RATIO * energy) & variance.isfinite()
    has_hot_pixel = _MAX_HOT_PIXEL_COUNT * statistics.amplitude.square() > CELL_SIDE**2 * variance
    is_among_edges = _average_neighbors((is_edge & ~has_hot_pixel).float(), _EDGE_RADIUS) > _MAX_EDGE_RATIO
    energy.masked_fill_(is_edge & (is_among_edges | is_edge.new_tensor(keeps_edges)[:, None, None]), 0)
    is_variable = statistics.variance != 0
    max_gain = confidence.clamp(max=1).float().expand(energy.shape)
    return ResidualLimits((energy / unit / unit).float(), is_variable, torch.ones_like(is_variable), max_gain)


def _select_tolerance(noise: ChannelNoise) -> float:
    if not noise.is_dense:
        return _STRUCTURED_TOLERANCE
    return _CORRELATED_TOLERANCE + (_WHITE_TOLERANCE - _CORRELATED_TOLERANCE) * min(noise.whiteness, 1)


def check_residual(residual: Tensor, limits: ResidualLimits, region: Region) -> Tensor:
    """Corrects the contiguous `residual` (C, H, W) of `region` in place. Returns the map of cells that backed off."""
    energy_limit, is_variable, keeps_mean, max_gain = (
        values[:, *get_cell_region(region)].to(residual.device) for values in limits
    )
    height, width = residual.shape[1:]
    counts = sum_blocks(residual.new_ones(height, 1)) * sum_blocks(residual.new_ones(1, width))
    mask = None if is_variable.all() else _repeat_cells(is_variable.float())[:, :height, :width]
    if mask is not None:
        residual *= mask
    for rows in list_strips(residual, CHECK_PERIOD, residual.device):
        _restore_spectral_peaks(residual[:, rows])
    _restore_spikes(residual, counts, energy_limit)

    # The further the energy is above its limit, the less of the residual is noise.
    energy = sum_blocks(residual.square()) / counts
    ratio = (sum_neighbors(energy_limit, 1) / sum_neighbors(energy, 1)).minimum(_CELL_TOLERANCE * energy_limit / energy)
    gain = ratio.nan_to_num(1).square_().minimum(max_gain)
    gain = gain.minimum(_limit_diagonal_structure(residual, energy * counts))
    if gain.min() < 1:
        residual *= upsample_map(pad_map(gain), height, width)

    weights = gain * is_variable
    total_weight = sum_neighbors(weights * counts, _MEAN_RADIUS).clamp_(min=1)
    # Each cell's sum is spread over its neighbors by their weights, so the total is kept.
    bias = gain * sum_neighbors(sum_blocks(residual) * keeps_mean / total_weight, _MEAN_RADIUS)
    correction = upsample_map(pad_map(bias), height, width)
    residual -= correction if mask is None else correction * mask
    return (gain < _BACKED_OFF_GAIN) & is_variable


def _average_neighbors(values: Tensor, radius: int) -> Tensor:
    return sum_neighbors(values, radius) / sum_neighbors(torch.ones_like(values[:1]), radius)


def _repeat_cells(values: Tensor) -> Tensor:
    return values.repeat_interleave(CELL_SIDE, 2).repeat_interleave(CELL_SIDE, 1)


def _limit_diagonal_structure(residual: Tensor, power: Tensor) -> Tensor:
    """Returns the greatest gain of each cell. A sensor's noise may follow its rows, but not one of the diagonals."""
    products = torch.zeros_like(residual)
    torch.mul(residual[:, 1:, 1:], residual[:, :-1, :-1], out=products[:, 1:, 1:])
    products[:, 1:, 1:].addcmul_(residual[:, 1:, :-1], residual[:, :-1, 1:], value=-1)
    anisotropy = (sum_neighbors(sum_blocks(products), 1) / sum_neighbors(power, 1)).nan_to_num(0).abs()
    return ((_MIN_STROKE_ANISOTROPY - anisotropy) / (_MIN_STROKE_ANISOTROPY - _MAX_NOISE_ANISOTROPY)).clamp(0, 1)


def _measure_smoothed_cells(padded: Tensor) -> Tensor:
    """Returns (3, C, h, w): each cell's sum of squares, sum of cubes and greatest square, after the binomial filter."""
    smooth = compute_binomial_sums(padded)
    squares = smooth.square()
    peaks = squares.unflatten(1, (-1, CELL_SIDE)).amax(2).unflatten(2, (-1, CELL_SIDE)).amax(3)
    return torch.stack([sum_blocks(squares), sum_blocks(smooth.mul_(squares)), peaks])


def _restore_spikes(residual: Tensor, counts: Tensor, energy_limit: Tensor) -> None:
    """Zeroes the residual around each spot that is too strong for the noise around it, such as a star."""
    padded = F.pad(residual, (1, 1 + -residual.shape[2] % CELL_SIDE, 1, 1 + -residual.shape[1] % CELL_SIDE))
    strips = (padded[:, rows.start : rows.stop + 2] for rows in list_strips(residual, CELL_SIDE, residual.device))
    square_sums, cube_sums, peaks = torch.cat(list(map(_measure_smoothed_cells, strips)), dim=2)
    variances, cubes = square_sums / counts, cube_sums / counts
    variance = _average_neighbors(compute_local_median(variances), 1)
    # The noise of a few photons is skewed. Its tail is longer.
    skewness = (_average_neighbors(compute_local_median(cubes), 1) / variance**1.5).nan_to_num(0).abs().clamp(max=3)
    # Shot noise is stronger in a bright spot than around it.
    level_ratio = (energy_limit / _average_neighbors(compute_local_median(energy_limit), 1)).nan_to_num(1).clamp(1, 16)
    # Where a model removes little, as between the strokes of text, ordinary noise would stand out.
    variance = variance.maximum(_SMOOTHING_POWER / _WHITE_TOLERANCE * energy_limit / level_ratio)
    threshold = (
        (_SPIKE_SIGMAS + _SIGMAS_PER_SKEWNESS * (skewness - _SKEWNESS_TOLERANCE).relu()).square()
        * variance
        * level_ratio
    )
    channels, cell_rows, cell_columns = (peaks > threshold).nonzero().unbind(1)
    windows = padded.unfold(1, CELL_SIDE + 2, CELL_SIDE).unfold(2, CELL_SIDE + 2, CELL_SIDE)
    cells = compute_binomial_sums(windows[channels, cell_rows, cell_columns]).square_()
    indices, ys, xs = (cells > threshold[channels, cell_rows, cell_columns, None, None]).nonzero().unbind(1)
    offsets = torch.arange(-_SPIKE_RADIUS, _SPIKE_RADIUS + 1, device=residual.device)
    ys = ((cell_rows[indices] * CELL_SIDE + ys)[:, None] + offsets).clamp_(0, residual.shape[1] - 1)
    xs = ((cell_columns[indices] * CELL_SIDE + xs)[:, None] + offsets).clamp_(0, residual.shape[2] - 1)
    residual[channels[indices, None, None], ys[:, :, None], xs[:, None]] = 0


@functools.cache
@torch.inference_mode(False)
def _create_ring_weights(device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the membership (frequencies, rings) of a block's spectrum, and the weights that average each ring."""

    down, across = torch.meshgrid(
        torch.fft.fftfreq(CHECK_PERIOD, device="cpu"), torch.fft.rfftfreq(CHECK_PERIOD, device="cpu"), indexing="ij"
    )
    rings = (down.hypot(across) * 8).long().clamp(max=4)
    members = F.one_hot(rings.flatten()).float().to(device)
    return members, members / members.sum(0)


def _restore_spectral_peaks(residual: Tensor) -> None:
    """Removes from each 32×32 block the frequencies that stand out from the others of their magnitude."""
    if min(residual.shape[1:]) < CHECK_PERIOD:
        return
    blocks = view_blocks(residual, CHECK_PERIOD)
    spectra = torch.fft.rfft2(blocks.contiguous())
    members, weights = _create_ring_weights(residual.device)
    power = (spectra.real.square() + spectra.imag.square()).flatten(3)
    # A peak raises the mean amplitude of its ring less than the mean power.
    threshold = (power.sqrt() @ weights).square_() @ (_PEAK_RATIO * members.T)
    has_peak = (power - threshold).amax(-1) > 0
    if has_peak.any():
        is_peak = (power[has_peak] > threshold[has_peak] / 4).view(-1, *spectra.shape[3:])
        blocks[has_peak] -= torch.fft.irfft2(spectra[has_peak] * is_peak, blocks.shape[3:])
