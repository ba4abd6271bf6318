"""A sample of a channel's cells, with a variance that leaves out strokes, hot pixels and periodic structure.

Noise is dense both in space and in frequency, so medians in either domain ignore what is sparse there.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdenoise.inference.cell_statistics import (
    MIN_STROKE_CORRELATION,
    CellStatistics,
    measure_adjacent_correlation,
)
from fastdenoise.inference.cells import CELL_SIDE
from fastdenoise.models.bases import view_blocks

_BLOCK_SIDE, _MAX_BLOCK_COUNT = 32, 256
_VARIANCE_PER_SQUARED_MEDIAN = 2.198  # of a Gaussian's absolute values
_MAX_STROKE_RATIO, _MAX_HOT_PIXEL_RATIO = 0.4, 0.01  # of the median-based variance to the plain one
_ISOTROPY_TOLERANCE = 2.0
_RING_EDGES = 0.09, 0.15, 0.22, 0.3, 0.4, 0.5, 1.0  # cycles per pixel


class CellSample(NamedTuple):
    """Arrays with one value for each usable cell of the sample, in stored units."""

    mean: np.ndarray
    """The median, for a cell with a hot pixel."""
    variance: np.ndarray
    fine_variance: np.ndarray
    dense_variance: np.ndarray


def sample_cells(plane: Tensor, statistics: CellStatistics) -> CellSample:
    """`plane` is a stored (1, H, W) with sides of at least 16, and `statistics` are its own."""
    side = _BLOCK_SIDE if min(plane.shape[1:]) >= _BLOCK_SIDE else _BLOCK_SIDE // 2
    blocks = view_blocks(plane[0], side)

    def split_map(values: Tensor) -> Tensor:
        return view_blocks(values[0], side // CELL_SIDE)[: blocks.shape[0], : blocks.shape[1]].flatten(2)

    indices = split_map(statistics.is_usable).any(dim=-1).nonzero()
    if not len(indices):
        return CellSample(*np.zeros((4, 0)))
    indices = indices[torch.linspace(0, len(indices) - 1, min(len(indices), _MAX_BLOCK_COUNT), device="cpu").long()]
    maps = statistics.mean, statistics.variance, statistics.fine_variance
    is_usable, mean, variance, fine_variance = (
        split_map(values)[*indices.T] for values in (statistics.is_usable, *maps)
    )
    pixels = torch.stack([blocks[row, column] for row, column in indices.tolist()]).cpu().double()
    cells = view_blocks(pixels, CELL_SIDE).flatten(1, 2).flatten(2)
    median = torch.from_numpy(np.sort(cells.numpy())[..., CELL_SIDE**2 // 2])
    deviations = cells - median[..., None]
    spread = torch.from_numpy(np.sort(deviations.abs().numpy())[..., CELL_SIDE**2 // 2])
    median_variance = _VARIANCE_PER_SQUARED_MEDIAN * spread.square()
    has_hot_pixel = (median_variance > 0) & (median_variance < _MAX_HOT_PIXEL_RATIO * variance)
    # A few photons are sparse too, but not connected.
    has_stroke = (median_variance > 0) & (median_variance < _MAX_STROKE_RATIO * variance)
    has_stroke[has_stroke.clone()] = measure_adjacent_correlation(deviations[has_stroke]) > MIN_STROKE_CORRELATION
    dense_variance = median_variance.where(has_hot_pixel | has_stroke, variance).fmin(_bound_by_spectrum(pixels))
    columns = median.where(has_hot_pixel, mean), variance, fine_variance, dense_variance
    return CellSample(*(values[is_usable].numpy() for values in columns))


@functools.cache
@torch.inference_mode(False)
def _create_spectrum_tables(side: int) -> tuple[Tensor, list[Tensor]]:
    """Returns a window of unit energy, and the indices of each ring of frequencies."""
    taper = torch.hann_window(side + 2, periodic=False, dtype=torch.float64, device="cpu")[1:-1]
    radius = torch.fft.fftfreq(side, device="cpu")[:, None].hypot(torch.fft.rfftfreq(side, device="cpu")).flatten()
    rings = [((low <= radius) & (radius < high)).nonzero()[:, 0] for low, high in itertools.pairwise(_RING_EDGES)]
    return taper[:, None] * taper / taper.square().sum(), rings


def _bound_by_spectrum(blocks: Tensor) -> Tensor:
    """Returns (N, 1): a bound on the noise variance of each block whose power lies at few angles, or else infinity."""
    window, rings = _create_spectrum_tables(blocks.shape[-1])
    spectra = torch.fft.rfft2((blocks - blocks.mean((1, 2), keepdim=True)) * window).flatten(1)
    power = spectra.real.square() + spectra.imag.square()
    count = sum(map(len, rings))
    total = torch.stack([power[:, ring].sum(dim=1) for ring in rings]).sum(dim=0) / count
    isotropic = torch.stack([len(ring) * power[:, ring].median(dim=1).values for ring in rings]).sum(dim=0)
    bound = _ISOTROPY_TOLERANCE * isotropic / (count * math.log(2))  # the median of an exponential distribution
    return bound.where(bound < total, torch.inf)[:, None]
