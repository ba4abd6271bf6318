"""Which of two denoisers is better on a photo, with no clean version of it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastdenoise.data.seeding import use_seed
from fastdenoise.inference.denoising import Device, denoise_normalized
from fastdenoise.inference.tiling import spread_patches
from fastdenoise.models.residual_noise import ResidualNoise
from fastdenoise.models.spectra import PATCH_SIZE
from fastdenoise.recipes.photo_samples import convert_channels

_PATCH_COUNT, _PATCH_SIDE = 16, 128
_PROBE_GAIN = 0.2


def run_denoiser(model: nn.Module, photo: Tensor, channel_count: int, device: Device) -> Tensor:
    """Returns the unchecked result for `photo` (C, H, W), from a model that takes `channel_count` channels."""
    parts = (convert_channels(part, channel_count).contiguous() for part in photo.split(channel_count))
    results = [denoise_normalized(part, model, device) for part in parts]
    return convert_channels(torch.cat(results), len(photo))


class AdaptationResult(NamedTuple):
    start: nn.Module
    adapted: nn.Module
    channel_count: int | None
    """That both models take. None if there was no photo to adapt to."""
    is_start_trusted: bool
    """Whether `start` recognizes the photos' noise. If so, it has no part in the errors of adaptation."""

    def estimate_error_reduction(self, photo: Tensor, device: Device) -> float:
        """Returns Stein's estimate of the mean squared error of `start` minus that of `adapted`.

        `photo` is (C, H, W), with white at 1. The result is 0 if it is too small to show its noise.
        """
        if self.channel_count is None or min(photo.shape[1:]) < PATCH_SIZE:
            return 0.0
        if photo[0].numel() > _PATCH_COUNT * _PATCH_SIDE**2:
            regions = spread_patches(photo.shape[1], photo.shape[2], _PATCH_COUNT, _PATCH_SIDE)
            photo = torch.cat([photo[:, *region] for region in regions], dim=1)
        models = self.start, self.adapted
        results = [run_denoiser(model, photo, self.channel_count, device) for model in models]
        estimate = results[0] if self.is_start_trusted else results[1]
        with use_seed(torch.device("cpu"), "probe"):
            probe = ResidualNoise(photo, estimate).noise(estimate)
        errors = []
        for model, result in zip(models, results, strict=True):
            response = run_denoiser(model, photo + _PROBE_GAIN * probe, self.channel_count, device) - result
            errors.append(float((photo - result).square().mean() + 2 / _PROBE_GAIN * (probe * response).mean()))
        return errors[0] - errors[1]
