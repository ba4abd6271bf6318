"""Fits a line to the variance against the mean, over bins of variance samples.

A sample's bin must not depend on its own noise. The mean variance of a bin is then linear in its mean value without
bias, however noisy the key that selected the bin.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_QUANTILE_SAMPLES = 1 << 16
_MIN_DEGREES_OF_FREEDOM = 40
_CLIPPING_MARGIN = 3.0  # in standard deviations
_MIN_RELATIVE_SPREAD, _MIN_SPREAD_PER_DEVIATION = 0.05, 0.25


class Bins(NamedTuple):
    """float64 vectors with one value for each bin."""

    degrees_of_freedom: Tensor
    means: Tensor
    variances: Tensor


class VarianceLine(NamedTuple):
    slope: float
    intercept: float
    slope_error: float
    intercept_error: float
    chi_square: float
    min_variance: float
    """This and `max_mean` are of the bins."""
    max_mean: float


def compute_bin_edges(values: Tensor, bin_count: int) -> Tensor:
    """Quantiles that are denser towards black, where the intercept is determined."""
    subset = values.flatten()[:: values.numel() // _MAX_QUANTILE_SAMPLES | 1]
    return subset.quantile(torch.linspace(0, 1, bin_count + 1, dtype=values.dtype)[1:-1].square())


def sum_bins(indices: Tensor, terms: Sequence[Tensor], bin_count: int) -> Tensor:
    """(len(terms), bin_count), in float64."""
    return torch.stack([indices.bincount(term.double(), bin_count) for term in terms])


def select_usable_bins(bins: Bins, clipping_bounds: tuple[float, float]) -> Tensor:
    """The mask of the bins that are large enough and unclipped. Raises ValueError if they cannot determine a line."""
    (low, high), margins = clipping_bounds, _CLIPPING_MARGIN * bins.variances.sqrt()
    is_unclipped = (bins.means - margins >= low) & (bins.means + margins <= high)
    is_usable = is_unclipped & (bins.degrees_of_freedom >= _MIN_DEGREES_OF_FREEDOM)
    counts, means, variances = (values[is_usable] for values in bins)
    if len(counts) < 3:
        raise ValueError(
            f"frames must fill 3 or more brightness bins, got {len(counts)}: "
            "they are too small, mostly clipped, or have no range of brightness"
        )
    if not variances.all():
        raise ValueError(f"frames must contain noise, got a variance of 0 at the value {means[variances.argmin()]:.4g}")
    weights = counts / counts.sum()
    mean, deviation = float(weights @ means), math.sqrt(weights @ variances)
    spread = math.sqrt(weights @ (means - mean).square())
    if spread < max(_MIN_RELATIVE_SPREAD * abs(mean), _MIN_SPREAD_PER_DEVIATION * deviation):
        raise ValueError(
            "frames must have a range of brightness to separate shot from read_var, "
            f"got local means from {means.min():.4g} to {means.max():.4g}"
        )
    return is_usable


def fit_variance_line(bins: Bins, squared_errors: Tensor) -> VarianceLine:
    """Weighted least squares, with one squared standard error for each bin's variance."""
    design = torch.stack([bins.means, torch.ones_like(bins.means)], dim=1)
    weighted = design.T / squared_errors
    covariance = torch.linalg.inv(weighted @ design)
    slope, intercept = (covariance @ weighted @ bins.variances).tolist()
    chi_square = float(((slope * bins.means + intercept - bins.variances).square() / squared_errors).sum())
    # Bins that scatter more than their errors allow make the result less certain.
    slope_error, intercept_error = (covariance.diagonal() * max(chi_square / (len(design) - 2), 1)).sqrt().tolist()
    min_variance, max_mean = float(bins.variances.min()), float(bins.means.max())
    return VarianceLine(slope, intercept, slope_error, intercept_error, chi_square, min_variance, max_mean)


def compute_squared_errors(bins: Bins, variances: Tensor) -> Tensor:
    """Of the bins' sample variances, if the true ones are `variances`."""
    return 2 * variances.square() / bins.degrees_of_freedom
