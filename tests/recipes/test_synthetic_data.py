"""The generated pairs on which the built-in model is trained."""

import functools

import pytest
import torch

from fastdenoise.data.synthetic.pairs import SOURCES, generate_source_pairs
from fastdenoise.data.synthetic.pool import ScenePool
from fastdenoise.data.synthetic.storage import compute_clipped_mean, simulate_jpeg
from tests.models.test_built_in import as_8_bits, psnr, through_jpeg
from tests.recipes.support import photo


@functools.cache
def generate_noise(source):
    """Returns the mean and the root mean square of each image's noise, in 8-bit steps."""
    torch.manual_seed(0)
    noisy, clean = generate_source_pairs(ScenePool(16, 64, torch.device("cpu")), SOURCES[source], 96)
    noise = 255 * (noisy - clean)
    return noise.mean((1, 2, 3)), noise.square().mean((1, 2, 3)).sqrt()


@pytest.mark.parametrize("source", SOURCES)
def test_the_target_is_the_mean_of_the_noisy_images(source):
    means, sigmas = generate_noise(source)
    assert sigmas.isfinite().all()
    assert (means.abs() / sigmas)[sigmas > 0].quantile(0.75) < 0.06


def test_the_levels_span_clean_to_very_noisy():
    assert (generate_noise("clean")[1] == 0).float().mean() == pytest.approx(0.5, abs=0.15)
    assert generate_noise("additive")[1].min() < 0.2
    assert generate_noise("additive")[1].max() > 60
    assert 3 < generate_noise("processed")[1].median() < 10


def test_the_clipped_mean_is_that_of_many_draws():
    clean = torch.tensor([0, 0.05, 0.5, 0.9, 1.1])
    expected = (clean + 0.1 * torch.randn(200_000, 5)).clamp(0, 1).mean(0)
    torch.testing.assert_close(compute_clipped_mean(clean, torch.tensor(0.1)), expected, atol=1e-3, rtol=0)


def test_simulated_jpeg_loses_about_as_much_as_the_real_one():
    image = photo("astronaut")
    pixels = as_8_bits(image)
    simulated = as_8_bits(simulate_jpeg(image[None], torch.tensor(0.5), probability=1)[0])
    assert psnr(pixels, simulated) == pytest.approx(psnr(pixels, through_jpeg(pixels, 75)), abs=2)
