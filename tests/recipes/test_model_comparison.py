"""The noise model from a residual, and the choice between two denoisers that rests on it."""

import pytest
import scipy.ndimage
import torch

from fastdenoise import denoise, load_model
from fastdenoise.models.residual_noise import ResidualNoise
from fastdenoise.recipes.model_comparison import AdaptationResult
from tests.inference.test_output_check import Filter
from tests.recipes.support import soft_photo

RAMP = torch.linspace(0.05, 1, 256).expand(1, 256, 256)


def test_the_model_has_the_level_and_skewness_of_photon_noise_at_each_brightness():
    photon_count = 10
    model = ResidualNoise(torch.poisson(photon_count * RAMP) / photon_count, RAMP)
    for brightness in 0.2, 0.8:
        noise = model.noise(torch.full((1, 256, 256), brightness))
        assert noise.var() == pytest.approx(brightness / photon_count, rel=0.1)
        assert noise.pow(3).mean() / noise.std() ** 3 == pytest.approx((photon_count * brightness) ** -0.5, abs=0.12)


def test_the_model_has_the_correlation_between_pixels_and_between_channels():
    def measure_correlations(noise):
        pairs = (noise[..., 1:], noise[..., :-1]), (noise[:, 1:], noise[:, :-1]), (noise[0], noise[1])
        return torch.stack([(first * second).mean() for first, second in pairs]) / noise.var()

    noise = 0.1 * torch.from_numpy(scipy.ndimage.gaussian_filter(torch.randn(3, 256, 256).numpy(), (0.6, 0.1, 0.9)))
    clean = RAMP.expand(3, -1, -1)
    drawn = ResidualNoise(clean + noise, clean).noise(clean)
    assert drawn.std() == pytest.approx(float(noise.std()), rel=0.05)
    torch.testing.assert_close(measure_correlations(drawn), measure_correlations(noise), atol=0.05, rtol=0)


def test_a_photo_without_noise_gets_none():
    assert not ResidualNoise(RAMP, RAMP).noise(RAMP).any()


@pytest.mark.parametrize("strength", [0.7, 1.3], ids=["too weak", "too strong"])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_the_estimated_loss_of_a_worse_model_is_the_true_one(strength, channel_count):
    start, clean = load_model(), soft_photo()[:channel_count, :192, :192]
    noisy, worse = clean + 0.05 * torch.randn_like(clean), Filter(lambda x: torch.lerp(x, start(x), strength))
    result = denoise(noisy, start, check=False)
    errors = [(image - clean).square().mean() for image in (result, torch.lerp(noisy, result, strength))]
    estimate = AdaptationResult(start, worse, 3, True).estimate_error_reduction(noisy, "cpu")
    assert estimate == pytest.approx(float(errors[0] - errors[1]), rel=0.35)
