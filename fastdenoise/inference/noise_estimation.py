"""Estimation of noise levels with no network. Every result follows the image's gain and offset."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdenoise.inference.cell_samples import CellSample, sample_cells
from fastdenoise.inference.cell_statistics import CellStatistics
from fastdenoise.inference.cells import CELL_SIDE, compute_local_median, compute_local_minimum, sum_neighbors

_MAX_CELL_COUNT, _MIN_CELL_COUNT = 2**15, 4
_CORRELATION_CELL_COUNT = 256
_MAX_BIN_COUNT, _MIN_CELLS_PER_BIN, _MIN_CELLS_PER_SPREAD_BIN = 16, 32, 192
_FLOOR_QUANTILE, _SPREAD_QUANTILE, _BLACK_QUANTILE = 0.1, 0.3, 0.02
_MAX_SMOOTH_SIGMAS = 30  # a cell that varies more holds a border or a hot pixel

# The greatest spread of noise (without, with) color, and the width of the transition to texture.
_MAX_SPREADS, _SPREAD_TRANSITION = (1.5, 1.77), 0.14
# Each pair is the value at which the evidence for noise is (absent, complete).
_WHITENESS_RANGE = 0.5, 0.75
_COLOR_RANGE = 0.97, 0.89  # of the correlation between channels
_INDEPENDENCE_RANGE = 0.4, 0.2  # of the same
_SPREAD_UNCERTAINTY = 4.0  # times the inverse square root of the cell count
_MIN_CONFIDENCE = 0.2
_MIN_USABLE_RATIO = 0.15  # of usable cells to drawn ones

_MIN_DENSE_RATIO, _MIN_DENSE_BIN_RATIO = 0.6, 0.7
_MIN_WHITENESS, _MIN_WHITE_BIN_COUNT = 0.8, 2
_FLOOR_TOLERANCE, _MAX_WHITE_FLOOR_RATIO, _MAX_PEAK_FLOOR_RATIO = 1.3, 4.0, 100.0
_MAX_FLOOR_DECLINE, _CLIPPING_SIGMAS = 20.0, 2.0  # toward brighter bins, apart from those this near the brightest
_LOCAL_RADIUS = 2
_MAX_LOCAL_SPREAD = 5.0  # of the mean variance of nearby cells to the least


class ChannelNoise(NamedTuple):
    """The noise of one channel, in stored units. The defaults stand for a channel with no usable cells."""

    sigma: float = 0.0
    """At the median brightness."""
    black: float = 0.0
    """The brightness of the darkest flat cells."""
    whiteness: float = 0.0
    """Fine variance over variance in the flattest cells: 1 for white noise, about 0.1 for a camera's JPEG."""
    confidence: float = 0.0
    """From 0 to 1: whether the flattest cells show noise rather than texture. It scales what is removed."""
    is_dense: bool = False
    """False if, at many brightnesses, even the flattest cells hold strokes or periodic structure."""
    brightnesses: np.ndarray = np.zeros(1)
    variances: np.ndarray = np.zeros(1)
    """The noise floor: the variance of the flattest cells at each of `brightnesses`."""


class NoiseMaps(NamedTuple):
    """Maps (C, h, w) of one frame, in stored units."""

    brightness: Tensor
    floor_variance: Tensor
    """The noise floor at `brightness`."""
    white_variance: Tensor
    """The local variance where the spectrum is flat, and 0 elsewhere. It finds levels that vary with position."""


def estimate_noise(frames: Sequence[Tensor], statistics: Sequence[CellStatistics]) -> list[ChannelNoise]:
    """Returns one estimate for each channel, pooled over stored `frames` (C, H, W) with their `statistics`."""
    correlation = _measure_channel_correlation(frames[len(frames) // 2], statistics[len(frames) // 2])
    estimates = []
    for channel in (slice(index, index + 1) for index in range(len(frames[0]))):
        pairs = zip(frames, statistics, strict=True)
        samples = [sample_cells(frame[channel], cells.select_channels(channel)) for frame, cells in pairs]
        estimate = _estimate_channel_noise(CellSample(*np.concatenate(samples, axis=1)), correlation)
        # In a drawing, the few cells that pass for noise are where strokes cross.
        usable_count = sum(cells.is_usable[channel].sum() for cells in statistics)
        drawn_count = sum(cells.is_drawn[channel].sum() for cells in statistics)
        is_drawing = usable_count < _MIN_USABLE_RATIO * drawn_count
        estimates.append(estimate._replace(confidence=0.0) if is_drawing else estimate)
    return estimates


def _measure_channel_correlation(frame: Tensor, statistics: CellStatistics) -> float:
    """Returns the mean correlation between the channels in the flattest cells, or 1 if that is undefined."""
    rows, columns = (size // CELL_SIDE for size in frame.shape[1:])
    indices = statistics.is_usable.all(dim=0)[:rows, :columns].nonzero()
    if len(frame) < 2 or len(indices) < _MIN_CELL_COUNT:
        return 1.0
    indices = indices[:: len(indices) // _MAX_CELL_COUNT + 1]
    flattest = statistics.variance[:, *indices.T].sum(dim=0).argsort(stable=True)[: len(indices) // 4]
    corners = indices[flattest[:: len(flattest) // _CORRELATION_CELL_COUNT + 1]] * CELL_SIDE
    cells = torch.stack([frame[:, y : y + CELL_SIDE, x : x + CELL_SIDE] for y, x in corners.tolist()], 1).cpu().double()
    cells = cells - cells.mean(2, keepdim=True)
    cells = (cells - cells.mean(3, keepdim=True)).flatten(2)
    matrix = (cells / cells.norm(dim=(0, 2), keepdim=True)).nan_to_num().flatten(1).corrcoef()
    return float(((matrix.sum() - len(frame)) / (len(frame) * (len(frame) - 1))).nan_to_num(1))


def _estimate_channel_noise(sample: CellSample, correlation: float) -> ChannelNoise:
    if len(sample.mean) < _MIN_CELL_COUNT:
        return ChannelNoise()
    bins = _split_by_brightness(sample, _MIN_CELLS_PER_BIN)
    brightnesses = _compute_quantiles(sample.mean, bins, 0.5)
    floors, fine_floors, dense_floors = (
        _compute_quantiles(values, bins, _FLOOR_QUANTILE)
        for values in (sample.variance, sample.fine_variance, sample.dense_variance)
    )
    is_dense = dense_floors > _MIN_DENSE_RATIO * floors
    # Texture lowers the whiteness, so the bins with the least of it decide.
    whiteness = float(np.quantile(fine_floors / floors, 0.75))
    is_white = is_dense & (fine_floors > _MIN_WHITENESS * floors)
    has_white_bins, raw_floors = is_white.sum() >= _MIN_WHITE_BIN_COUNT, floors
    floors = np.minimum(floors, _FLOOR_TOLERANCE * dense_floors)
    if whiteness > _WHITENESS_RANGE[0]:
        floors = np.minimum(floors, _FLOOR_TOLERANCE * fine_floors / whiteness)
    if has_white_bins:  # shot noise grows with brightness, so what darker bins have beyond white noise is texture
        white_floors = np.interp(brightnesses, brightnesses[is_white], floors[is_white], right=np.inf)
        floors = np.where(floors > _MAX_WHITE_FLOOR_RATIO * white_floors, white_floors, floors)
    floors = _lower_implausible_floors(brightnesses, floors)
    is_mostly_dense = bool(np.mean(floors > _MIN_DENSE_RATIO * raw_floors) > _MIN_DENSE_BIN_RATIO)

    sigma = float(np.median(floors)) ** 0.5
    black = float(np.quantile(sample.mean[sample.variance <= np.median(sample.variance)], _BLACK_QUANTILE))
    # Natural texture is independent neither between pixels nor between channels.
    independence = max(_rescale(whiteness, *_WHITENESS_RANGE), _rescale(correlation, *_INDEPENDENCE_RANGE))
    return ChannelNoise(
        sigma=sigma,
        black=black,
        whiteness=whiteness,
        confidence=_compute_confidence(sample, correlation, independence)
        if is_dense.mean() > _MIN_DENSE_BIN_RATIO or has_white_bins
        else 0.0,
        is_dense=is_mostly_dense,
        brightnesses=brightnesses,
        variances=floors,
    )


def _lower_implausible_floors(brightnesses: np.ndarray, floors: np.ndarray) -> np.ndarray:
    """Noise falls with brightness only as far as a tone curve or clipping flattens it. A higher floor is texture."""
    is_brighter = np.triu(np.ones((len(floors),) * 2, bool))  # row: a bin; column: itself or a brighter one
    # A few bins far above the median, as of cells that an edge halves.
    is_noise = floors <= _MAX_PEAK_FLOOR_RATIO * np.where(is_brighter, floors, np.inf).min(1).clip(np.median(floors))
    floors = np.where(is_noise, floors, np.interp(brightnesses, brightnesses[is_noise], floors[is_noise]))
    is_unclipped = brightnesses[-1] - brightnesses > _CLIPPING_SIGMAS * np.sqrt(floors)[:, None]
    least = np.where(is_brighter & is_unclipped, floors, floors[:, None]).min(1)
    return np.maximum(floors * np.minimum(_MAX_FLOOR_DECLINE * least / (floors + np.finfo(float).tiny), 1) ** 3, least)


def _compute_confidence(sample: CellSample, correlation: float, independence: float) -> float:
    """Noise gives the flattest cells of one brightness nearly the same variance, whereas that of texture spreads."""
    bins = _split_by_brightness(sample, _MIN_CELLS_PER_SPREAD_BIN)
    floors, uppers = (_compute_quantiles(sample.variance, bins, q) for q in (_FLOOR_QUANTILE, _SPREAD_QUANTILE))
    spread = np.quantile(uppers / floors, 0.25) + _SPREAD_UNCERTAINTY / len(sample.mean) ** 0.5
    # Where the spread is inconclusive, color decides: a sensor's noise has some, and most texture has none.
    max_spread = np.interp(_rescale(correlation, *_COLOR_RANGE), (0, 1), _MAX_SPREADS)
    evenness = _rescale(spread - max_spread, _SPREAD_TRANSITION / 2, -_SPREAD_TRANSITION / 2)
    confidence = max(evenness, independence)
    return confidence if confidence > _MIN_CONFIDENCE else 0.0


def _split_by_brightness(sample: CellSample, min_size: int) -> list[np.ndarray]:
    bin_count = min(max(len(sample.mean) // min_size, 1), _MAX_BIN_COUNT)
    return np.array_split(sample.mean.argsort(kind="stable"), bin_count)


def _compute_quantiles(values: np.ndarray, bins: Sequence[np.ndarray], quantile: float) -> np.ndarray:
    return np.array([np.sort(values[indices])[round(quantile * (len(indices) - 1))] for indices in bins])


def _rescale(value: float, zero: float, one: float) -> float:
    return min(max(float(value - zero) / (one - zero), 0.0), 1.0)


def compute_noise_maps(statistics: CellStatistics, noise: Sequence[ChannelNoise]) -> NoiseMaps:
    brightness = _compute_local_brightness(statistics, noise)
    floors = [
        _look_up_floor(plane, channel.brightnesses, channel.variances)
        for plane, channel in zip(brightness.numpy(), noise, strict=True)
    ]
    counts = sum_neighbors((statistics.variance > 0).double(), _LOCAL_RADIUS).clamp_(min=1)
    variance, fine_variance = (
        sum_neighbors(compute_local_median(values.nan_to_num()), _LOCAL_RADIUS) / counts
        for values in (statistics.variance, statistics.fine_variance)
    )
    is_white = (fine_variance > _MIN_WHITENESS * variance) & statistics.is_usable
    is_white &= variance < _MAX_LOCAL_SPREAD * compute_local_minimum(
        statistics.variance.nan_to_num(), _LOCAL_RADIUS + 1
    )
    is_white &= torch.tensor([channel.is_dense for channel in noise], device="cpu")[:, None, None]
    return NoiseMaps(brightness, torch.from_numpy(np.stack(floors)), fine_variance.minimum(variance) * is_white)


def _compute_local_brightness(statistics: CellStatistics, noise: Sequence[ChannelNoise]) -> Tensor:
    """Returns the local mean. Constant, missing and extreme cells take that of their neighbors, if they have any."""
    mean, variance = statistics.mean, statistics.variance
    sigma, black = mean.new_tensor([(channel.sigma, channel.black) for channel in noise]).T[..., None, None]
    is_valid = (variance > 0) & (variance < (_MAX_SMOOTH_SIGMAS * sigma).square())
    if not is_valid.all():
        filled = sum_neighbors(mean.where(is_valid, 0), 2) / sum_neighbors(is_valid.double(), 2)
        mean = mean.where(is_valid, filled.where(filled.isfinite(), mean.where(mean.isfinite(), black)))
    return compute_local_median(mean)


def _look_up_floor(brightness: np.ndarray, brightnesses: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Above the brightest bin, the floor continues with its median slope, as shot noise does."""
    steps = np.diff(brightnesses)
    slopes = np.diff(variances)[steps > 0] / steps[steps > 0]
    slope = max(float(np.median(slopes)), 0) if len(slopes) else 0
    excess = np.maximum(brightness - brightnesses[-1], 0)
    return np.interp(brightness, brightnesses, variances) + slope * excess
