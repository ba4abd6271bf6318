"""Estimates the noise power of a whole photo from a denoiser's result for it."""

import math

import torch
from torch import Tensor

from fastdenoise.models import spectra

MAX_NOISE_PER_REMOVED = 3.0
"""The bound on the noise's standard deviation, relative to that of what a denoiser removed."""
_FLAT_RATIO = 0.1
# The increase of the kept power from the flattest group to the next: at most for noise, and at least for texture.
_MAX_NOISE_GROWTH, _MIN_TEXTURE_GROWTH = 1.1, 1.25


def rank_by_flatness(noisy: Tensor, estimate: Tensor) -> tuple[Tensor, ...]:
    """The indices of the detrended patches (N, C, H, W) in groups of a tenth, the flattest group first."""
    signal_power, removed_power = (patches.square().mean((1, 2, 3)) for patches in (estimate, noisy - estimate))
    return ((signal_power + 1e-7) / (removed_power + 1e-12)).argsort().split(math.ceil(_FLAT_RATIO * len(noisy)))


def _measure_stationarity(photo: Tensor, estimate: Tensor) -> float:
    """Near 1 if what the denoiser kept of the flattest patches is noise, and 0 if it is texture.

    Relative to the removed noise, the kept noise is the same in the two flattest groups, whereas texture increases.
    """
    noisy, kept = map(spectra.extract_detrended_patches, (photo, estimate))
    residual = noisy - kept
    ratios = []
    for indices in rank_by_flatness(noisy, kept)[:2]:
        removed_power = torch.maximum((noisy[indices] * residual[indices]).mean(), residual[indices].square().mean())
        ratios.append(float(noisy[indices].square().mean() / (removed_power + 1e-12)) - 1)
    growth = ratios[-1] / ratios[0] if ratios[0] > 0 else math.inf
    return min(max((_MIN_TEXTURE_GROWTH - growth) / (_MIN_TEXTURE_GROWTH - _MAX_NOISE_GROWTH), 0.0), 1.0)


def _extrapolate_flat_power(photo: Tensor, estimate: Tensor, synthetic_noise: Tensor) -> float:
    """The result if the flattest patches contain only noise, which varies over the photo as `synthetic_noise` does."""
    noisy, kept, noise = map(spectra.extract_detrended_patches, (photo, estimate, synthetic_noise))
    flat = rank_by_flatness(noisy, kept)[0]
    return float(noisy[flat].square().mean() * noise.square().mean() / (noise[flat].square().mean() + 1e-20))


def estimate_noise_power(photo: Tensor, estimate: Tensor, built_in_estimate: Tensor, synthetic_noise: Tensor) -> float:
    """For images (C, H, W). `estimate` may come from any denoiser, and `synthetic_noise` may have any scale.

    For the denoiser with the least squared error, E[photo * (photo - result)] is the noise power, with or without
    texture: the removed power plus the remaining error. For noise that the denoiser does not recognize it is too low.
    """
    flat_power, residual = _extrapolate_flat_power(photo, estimate, synthetic_noise), photo - estimate
    power = max(spectra.compute_cross_power(photo, photo - built_in_estimate), 0.0)
    power += _measure_stationarity(photo, built_in_estimate) * max(flat_power - power, 0.0)
    # `estimate` may be better than the built-in model's or may blur, so the flat patches bound its result.
    power = max(power, min(spectra.compute_cross_power(photo, residual), flat_power))
    return min(power, MAX_NOISE_PER_REMOVED**2 * spectra.compute_cross_power(residual, residual))
