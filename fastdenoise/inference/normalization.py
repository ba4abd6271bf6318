"""Conversion of stored values to a network's float32 input. NaN and infinite values count as missing."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdenoise.inference.cell_statistics import CellStatistics, get_exact_dtype
from fastdenoise.inference.cells import (
    CELL_SIDE,
    compute_local_minimum,
    crop_padded_map,
    pad_map,
    pad_to_multiple,
    upsample_map,
)
from fastdenoise.inference.noise_estimation import ChannelNoise, NoiseMaps
from fastdenoise.inference.tiling import Region
from fastdenoise.models.bases import view_blocks

type Levels = tuple[float, float]
"""The stored values (black, white) that map to 0 and 1."""

FILL_RADIUS = 8
"""The maximum distance between a missing value and the valid values that replace it."""

# Networks are not trained outside these limits; hot pixels and HDR highlights would cause ringing.
_RANGE_LIMITS = -1.0, 2.0
_NOISE_LIMITS = -1e9, 1e9  # only so that squares are finite
_NEAR_FILL_RADIUS = 2
_OUTLIER_SIGMAS, _OUTLIER_RADIUS = 300.0, 2


class Outliers(NamedTuple):
    """Maps (C, h + 2, w + 2) in the network's units, with a margin of one cell."""

    background: Tensor
    max_deviation: Tensor
    """A value that is further from `background` is an outlier."""
    is_candidate: Tensor
    """False for cells that cannot hold one, and are not next to one that can."""


class Normalization(NamedTuple):
    """Maps `levels` to 0 and 1, replaces outliers by their background, and clamps to `limits`."""

    levels: Levels
    limits: tuple[float, float] = _RANGE_LIMITS
    outliers: Outliers | None = None

    @property
    def unit(self) -> float:
        return self.levels[1] - self.levels[0]

    def apply(self, stored: Tensor, regions: Sequence[Region] = ()) -> tuple[Tensor, Tensor | None]:
        """Returns the input for `stored` (N, C, H, W), and the mask of values that were not replaced, if any was.

        `outliers` needs the region of each image, which starts at a cell's corner.
        """
        values = stored.to(get_exact_dtype(stored.dtype), memory_format=torch.contiguous_format, copy=True)
        values = (values.sub_(self.levels[0]) if self.levels[0] else values).div_(self.unit).float()
        (low, high), is_kept = self.limits, None
        lowest, highest = map(float, values.aminmax())
        if self.outliers:
            values, is_kept = _replace_outliers(values, self.outliers, regions)
        if low <= lowest and highest <= high:
            return values, is_kept
        values = values.clamp_(low, high)
        if not math.isfinite(lowest + highest):
            is_valid = stored.isfinite()
            values, is_kept = (
                _fill_missing_values(values, is_valid),
                is_valid if is_kept is None else is_kept & is_valid,
            )
        return values, is_kept


def normalize(stored: Tensor, black: float, white: float) -> Tensor:
    """Returns a finite float32 copy of `stored` (N, C, H, W), with `black` at 0 and `white` at 1."""
    return Normalization((black, white)).apply(stored)[0]


def _replace_outliers(images: Tensor, outliers: Outliers, regions: Sequence[Region]) -> tuple[Tensor, Tensor | None]:
    """May overwrite `images`. Returns the result, and the mask of the values that were kept, or None if all were."""
    background, max_deviation, is_candidate = (
        torch.stack([crop_padded_map(padded, region) for region in regions]).to(images.device) for padded in outliers
    )
    indices = is_candidate[..., 1:-1, 1:-1].nonzero(as_tuple=True)
    if not len(indices[0]):
        return images, None
    background, max_deviation = (
        upsample_map(padded.unfold(2, 3, 1).unfold(3, 3, 1)[indices], CELL_SIDE, CELL_SIDE)
        for padded in (background, max_deviation)
    )
    padded, (height, width) = pad_to_multiple(images, CELL_SIDE), images.shape[2:]
    cells = view_blocks(padded, CELL_SIDE)[indices]
    if not (is_outlier := (cells - background).abs_() > max_deviation).any():
        return images, None
    is_kept = torch.ones_like(padded, dtype=torch.bool)
    view_blocks(is_kept, CELL_SIDE)[indices] = ~is_outlier
    view_blocks(padded, CELL_SIDE)[indices] = background.where(is_outlier, cells)
    return padded[..., :height, :width], is_kept[..., :height, :width]


def compute_noise_levels(noise: Sequence[ChannelNoise]) -> Levels:
    """Returns levels at which the noise has a standard deviation of about 1, so that float32 suits any dtype."""
    black = min(channel.black for channel in noise)
    return black, black + math.exp(sum(math.log(channel.sigma) for channel in noise) / len(noise))


def create_noise_normalization(levels: Levels, statistics: CellStatistics, maps: NoiseMaps) -> Normalization:
    """Hot pixels, highlights and no-data values would hide their surroundings from the network."""
    unit = levels[1] - levels[0]
    variance = statistics.variance.where(statistics.variance > 0, torch.inf)
    typical_variance = (
        compute_local_minimum(variance, _OUTLIER_RADIUS).nan_to_num(posinf=0).maximum(maps.floor_variance)
    )
    max_deviation = _OUTLIER_SIGMAS * typical_variance.sqrt()
    # The variance leaves out the cell's gradient and the interpolation of the maps, hence the factor of 2.
    deviation = (statistics.mean - maps.brightness).abs() + CELL_SIDE * statistics.variance.sqrt()
    is_possible = ~(2 * deviation <= max_deviation)
    if not is_possible.any():
        return Normalization(levels, _NOISE_LIMITS)
    # Elsewhere nothing is replaced, so that the result does not depend on the tiles.
    is_candidate = -compute_local_minimum(-is_possible.float(), 1) > 0
    max_deviation = (max_deviation / unit).where(is_candidate, torch.inf).clamp(max=_NOISE_LIMITS[1] ** 2)
    background = ((maps.brightness - levels[0]) / unit).clamp(*_NOISE_LIMITS)
    padded = (pad_map(values.float()) for values in (background, max_deviation, is_candidate))
    return Normalization(levels, _NOISE_LIMITS, Outliers(*padded))


def _fill_missing_values(values: Tensor, is_valid: Tensor) -> Tensor:
    """Replaces each missing value by the mean of the nearest valid ones, or by 0 beyond `FILL_RADIUS`."""
    values, weights = values.masked_fill_(~is_valid, 0), is_valid.float()
    for radius in _NEAR_FILL_RADIUS, FILL_RADIUS - _NEAR_FILL_RADIUS:
        local_weights = _compute_box_mean(weights, radius)
        values = values.where(weights > 0, _compute_box_mean(values, radius) / local_weights.clamp(min=1e-6))
        weights = (local_weights > 0).float()
    return values


def _compute_box_mean(images: Tensor, radius: int) -> Tensor:
    side = 2 * radius + 1
    return F.avg_pool2d(F.avg_pool2d(images, (side, 1), 1, (radius, 0)), (1, side), 1, (0, radius))
