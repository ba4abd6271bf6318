"""The mean and variance of each 8×8 cell of a frame, from which its noise is estimated."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdenoise.inference.cells import CELL_SIDE, compute_local_median, count_cells, list_strips, sum_neighbors
from fastdenoise.models.bases import get_cosine_basis, view_blocks

_MIN_REPEAT_COUNT = 24  # of the 63 pairs of consecutive values in a cell
_MAX_SINGLE_PHOTON_COUNT = 14
MIN_STROKE_CORRELATION = 0.16  # independent pixels give about 0.06


class CellStatistics(NamedTuple):
    """CPU maps (C, h, w), in float64 and stored units. They are NaN for a cell with a missing value."""

    mean: Tensor
    variance: Tensor
    """Around the cell's gradient."""
    fine_variance: Tensor
    """The mean power of the highest frequencies, which equals `variance` for white noise."""
    amplitude: Tensor
    """The greatest difference from the cell's first value."""
    is_drawn: Tensor
    """True for strokes on a flat background."""
    is_usable: Tensor
    """False at and next to constant, drawn and missing cells, which say nothing about the noise elsewhere."""

    def select_channels(self, channels: slice) -> "CellStatistics":
        return CellStatistics(*(values[channels] for values in self))


@functools.cache
@torch.inference_mode(False)
def _create_transform(device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the detrended DCT (64, 64), and the weights (64, 2) that average its powers into the two variances."""
    cosines, index = get_cosine_basis(CELL_SIDE, device), torch.arange(CELL_SIDE, device=device)
    order = (index + index[:, None]).flatten()
    bands = torch.stack([order > 1, order >= CELL_SIDE], dim=1).float()
    # A steep gradient would leak into the odd cosines, and hide faint noise.
    ramp, constant = F.normalize(index - (CELL_SIDE - 1) / 2, dim=0), cosines[0]
    gradients, transform = torch.stack([ramp.kron(constant), constant.kron(ramp)]), torch.kron(cosines, cosines).T
    return (transform - gradients.T @ gradients @ transform).contiguous(), bands / bands.sum(0)


def measure_cells(frame: Tensor, device: torch.device) -> CellStatistics:
    """Measures a stored frame (C, H, W) of at least one cell. Partial cells get their neighbors' values."""
    (_, height, width), whole_rows = frame.shape, frame[:, : frame.shape[1] // CELL_SIDE * CELL_SIDE]
    strips = (whole_rows[:, rows].to(device) for rows in list_strips(whole_rows, CELL_SIDE, device))
    maps = torch.cat(list(map(_measure_strip, strips)), dim=2)
    maps = maps.where(maps.sum(dim=0).isfinite(), torch.nan)
    padding = 0, count_cells(width) - maps.shape[3], 0, count_cells(height) - maps.shape[2]
    mean, variance, fine_variance, correlation, amplitude = F.pad(maps, padding, "replicate")
    is_drawn = compute_local_median(correlation.float()) > MIN_STROKE_CORRELATION
    is_usable = sum_neighbors((is_drawn | ~(variance > 0)).float(), 1) == 0
    return CellStatistics(mean, variance, fine_variance, amplitude, is_drawn, is_usable)


def _measure_strip(strip: Tensor) -> Tensor:
    """Returns (5, C, h, w): the mean, both variances, the stroke correlation and the amplitude."""
    transform, bands = _create_transform(strip.device)
    dtype = get_exact_dtype(strip.dtype)
    cells = view_blocks(strip, CELL_SIDE).to(dtype, memory_format=torch.contiguous_format, copy=True).flatten(3)
    # Relative to the first value, a constant cell is exactly 0, and a large offset costs no precision.
    first = cells[..., :1].clone()
    cells -= first
    amplitude = cells.abs().amax(-1, keepdim=True)
    scale = amplitude if strip.is_floating_point() else torch.ones_like(first)
    cells = (cells.div_(scale.where(scale > 0, 1)) if strip.is_floating_point() else cells).float()
    coefficients = cells @ transform
    mean = coefficients[..., :1] / CELL_SIDE
    values = torch.cat([mean, coefficients.square_() @ bands, _measure_stroke_correlation(cells)], -1).cpu().double()
    scale = scale.cpu().double()
    values[..., :1].mul_(scale).add_(first.cpu())
    values[..., 1:3] *= scale.square()
    return torch.cat([values, amplitude.cpu().double()], -1).movedim(-1, 0)


def _measure_stroke_correlation(cells: Tensor) -> Tensor:
    """For cells (..., 64) that mostly repeat one value, returns `measure_adjacent_correlation`. Others get 0.

    Such a cell is a drawing on a flat background, or holds a few photons. Only a drawing's pixels are connected.
    """
    is_sparse = cells.diff().sign_().abs_().sum(-1) <= cells.shape[-1] - 1 - _MIN_REPEAT_COUNT
    correlation = torch.zeros_like(cells[..., 0])
    sparse = cells[is_sparse]
    top_count, bottom_count = ((sparse == level).sum(1) for level in reversed(sparse.aminmax(dim=1, keepdim=True)))
    # Crossing strokes have little correlation. But so many photons would not all be single.
    is_bilevel = (top_count + bottom_count == cells.shape[-1]) & (top_count > _MAX_SINGLE_PHOTON_COUNT)
    correlation[is_sparse] = measure_adjacent_correlation(sparse).masked_fill_(is_bilevel, 1)
    return correlation[..., None]


def measure_adjacent_correlation(cells: Tensor) -> Tensor:
    """Returns, for cells (N, 64), the sum over four directions of the squared correlation of adjacent pixels."""
    centered = cells.unflatten(1, (CELL_SIDE, CELL_SIDE))
    centered = centered - centered.mean((1, 2), keepdim=True)
    pairs = (
        (centered[:, 1:], centered[:, :-1]),
        (centered[:, :, 1:], centered[:, :, :-1]),
        (centered[:, 1:, 1:], centered[:, :-1, :-1]),
        (centered[:, 1:, :-1], centered[:, :-1, 1:]),
    )
    covariances = torch.stack([(first * second).mean((1, 2)) for first, second in pairs])
    return (covariances / centered.square().mean((1, 2))).square().sum(0).nan_to_num()


def get_exact_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the floating-point type in which stored values are processed."""
    return torch.float32 if dtype.itemsize <= 2 or dtype is torch.float32 else torch.float64
