"""The spectrum and color covariance of noise, and the filter that gives other noise the same."""

import torch
import torch.nn.functional as F
from torch import Tensor

PATCH_SIZE = 32
WHITE_POWER = PATCH_SIZE**2 / 4
"""What `compute_spectrum` gives for white noise with a variance of 1."""


def extract_patches(image: Tensor) -> Tensor:
    """Half-overlapping patches of (C, H, W) as (count, C, size, size)."""
    patches = image.unfold(1, PATCH_SIZE, PATCH_SIZE // 2).unfold(2, PATCH_SIZE, PATCH_SIZE // 2)
    return patches.flatten(1, 2).transpose(0, 1)


def extract_detrended_patches(image: Tensor) -> Tensor:
    """`extract_patches`, each minus its least-squares plane."""
    patches = extract_patches(image).flatten(2)
    ramp = torch.linspace(-1, 1, PATCH_SIZE, device=image.device).expand(PATCH_SIZE, -1)
    planes = F.normalize(torch.stack([ramp, ramp.T, torch.ones_like(ramp)]).flatten(1), dim=1)
    return (patches - patches @ planes.T @ planes).unflatten(2, (PATCH_SIZE, PATCH_SIZE))


def compute_cross_power(first: Tensor, second: Tensor) -> float:
    """The mean product of two images (C, H, W), without the brightness and gradient of each patch."""
    return float((extract_detrended_patches(first) * extract_detrended_patches(second)).mean())


def compute_spectrum(patches: Tensor, others: Tensor | None = None) -> Tensor:
    """A real symmetric (C, C) matrix for each frequency, smoothed over its neighbors. `others` gives cross power."""
    index = torch.arange(PATCH_SIZE, device=patches.device)
    taper = ((index + 0.5) * (torch.pi / PATCH_SIZE)).sin()
    coefficients = torch.fft.fft2(patches * taper * taper[:, None])
    other_coefficients = coefficients if others is None else torch.fft.fft2(others * taper * taper[:, None])
    spectrum = torch.einsum("nahw,nbhw->abhw", coefficients, other_coefficients.conj()).real / len(coefficients)
    spectrum = (spectrum + spectrum.transpose(0, 1)) / 2
    window = (-0.5 * (torch.minimum(index, PATCH_SIZE - index) / 7).square()).exp()
    return torch.fft.fft2(torch.fft.ifft2(spectrum) * window * window[:, None]).real.permute(2, 3, 0, 1)


def _compute_matrix_power(matrices: Tensor, exponent: float, floor: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrices.cpu().double())
    return vectors * values.clamp_min(floor)[..., None, :] ** exponent @ vectors.mT


def compute_matching_filter(source: Tensor, target: Tensor) -> Tensor:
    """The centered kernel (C, C, PATCH_SIZE, PATCH_SIZE) that gives noise of spectrum `source` that of `target`."""
    whitening = _compute_matrix_power(source, -0.5, 1e-6 * float(source.max()) + 1e-30)
    response = _compute_matrix_power(target, 0.5, 0.0) @ whitening
    return torch.fft.fftshift(torch.fft.ifft2(response.permute(2, 3, 0, 1)).real, (2, 3)).to(source)


def apply_filter(kernel: Tensor, noise: Tensor) -> Tensor:
    """Filters (N, C, H, W), of at least PATCH_SIZE pixels a side. Opposite edges wrap, which noise does not show."""
    size = noise.shape[2:]
    padded = F.pad(kernel, (0, size[1] - PATCH_SIZE, 0, size[0] - PATCH_SIZE)).roll(
        (-PATCH_SIZE // 2, -PATCH_SIZE // 2), (2, 3)
    )
    return torch.fft.irfft2((torch.fft.rfft2(padded) * torch.fft.rfft2(noise)[:, None]).sum(2), size)
