"""A noise model from what a denoiser removes: a level for each channel and brightness, and one spectrum."""

import torch
from torch import Tensor, nn

import fastdenoise.functional as FD
from fastdenoise.models import spectra

_MAX_BIN_COUNT, _MIN_BIN_COUNT, _MIN_BIN_SIZE = 16, 3, 2048
_SKEWNESS_LIMITS = 0.05, 3.0


def _measure_moments(estimate: Tensor, residual: Tensor) -> Tensor:
    """Returns (3, points) for one channel: brightnesses, and the residual's variance and skewness at each."""
    brightness, order = estimate.flatten().double().sort(stable=True)
    bin_count = min(max(len(order) // _MIN_BIN_SIZE, _MIN_BIN_COUNT), _MAX_BIN_COUNT)
    terms = torch.stack([brightness, *(residual.flatten()[order].double() ** power for power in (2, 3))])
    means, variances, cubes = torch.stack([part.mean(1) for part in terms.tensor_split(bin_count, 1)], 1)
    skewnesses = (cubes / variances**1.5).nan_to_num().clamp(*_SKEWNESS_LIMITS)
    # Shot noise continues to grow in the few pixels that are much brighter than the last bin.
    slope = ((variances[-1] - variances[-3]) / (means[-1] - means[-3])).nan_to_num(0, 0, 0).clamp_min(0)
    last = torch.stack([brightness[-1], variances[-1] + slope * (brightness[-1] - means[-1]), skewnesses[-1]])
    return torch.column_stack([torch.stack([means, variances, skewnesses]), last]).float()


class ResidualNoise(nn.Module):
    """Fitted to one `photo` (C, H, W), with sides of at least 32, and to a denoiser's `estimate` of it.

    It assumes no mosaic, so it serves microscopes too. It lacks any noise that the denoiser does not recognize.
    """

    def __init__(self, photo: Tensor, estimate: Tensor) -> None:
        super().__init__()
        residual = photo - estimate
        self.moments = nn.Buffer(torch.stack(list(map(_measure_moments, estimate, residual)), dim=1))
        weights = spectra.extract_patches(self._look_up_moments(estimate)[0].rsqrt().nan_to_num(posinf=0))
        # For the denoiser with the least squared error, the covariance of the photo with the residual is the noise's.
        patches = (spectra.extract_detrended_patches(image) * weights for image in (photo, residual))
        white = torch.eye(len(photo)) * spectra.WHITE_POWER
        self.shaping = nn.Buffer(spectra.compute_matching_filter(white, spectra.compute_spectrum(*patches)))

    def _look_up_moments(self, clean: Tensor) -> Tensor:
        """Returns the variance before `shaping` and the skewness along a new first axis, for (..., C, H, W)."""
        planes, brightnesses = clean.movedim(-3, 0), self.moments[0]
        values = planes.flatten(1).contiguous()
        index = torch.searchsorted(brightnesses, values).clamp(1, brightnesses.shape[1] - 1).expand(3, -1, -1)
        low, high = self.moments.gather(2, index - 1), self.moments.gather(2, index)
        weight = ((values - low[0]) / (high[0] - low[0])).nan_to_num().clamp(0, 1)
        return torch.lerp(low[1:], high[1:], weight).view(2, *planes.shape).movedim(1, -3)

    @torch.no_grad()
    def noise(self, clean: Tensor) -> Tensor:
        """Returns a fresh draw for images (..., C, H, W), with sides of at least 32."""
        variance, skewness = self._look_up_moments(clean)
        # Poisson counts with a mean of 1 / skewness², scaled to a variance of 1.
        white = FD.poisson_gaussian_noise(1 / skewness, skewness, 0.0) - 1 / skewness
        shaped = spectra.apply_filter(self.shaping, white.reshape(-1, *clean.shape[-3:]))
        return variance.sqrt() * shaped.view(clean.shape)

    def forward(self, clean: Tensor) -> Tensor:
        return clean + self.noise(clean)
