import pytest
import torch

import fastdenoise.functional as FD
from fastdenoise import denoise, train_noise2noise
from fastdenoise.data.corruptions import KINDS, Corruption
from fastdenoise.data.neighbors import sample_neighbor_indices, subsample
from tests.recipes.support import held_out_photo, psnr, quiet, tiny_unet, training_photos

SIGMA = 0.1


def train_briefly(images, channels=3, norm="none", **options):
    return train_noise2noise(images, quiet(160), network=tiny_unet(channels, norm=norm), batch=8, crop=32, **options)


def measure_gain(model, noisy, clean):
    return psnr(denoise(noisy, model), clean) - psnr(noisy, clean)


@pytest.mark.parametrize(
    ("kind", "level", "min_gain"),
    [
        ("gaussian", 25, 7),
        ("poisson", 30, 7),
        ("poisson-gaussian", 0.012, 5),
        ("sensor", 0.012, 5),
        ("bernoulli", 0.5, 12),
        ("impulse", 0.5, 9),
        ("text", 0.25, 2),
    ],
)
def test_psnr_rises_on_a_held_out_photo(kind, level, min_gain):
    clean = held_out_photo()
    noisy = Corruption(kind, level)(clean[None])[0][0, 0]
    assert measure_gain(train_briefly(training_photos(), noise=kind, level=level), noisy, clean) > min_gain


def test_mining_and_switchnorm_learn_too():
    model, clean = (
        train_briefly(training_photos(), norm="switch", noise="gaussian", level=25, ohem=0.5),
        held_out_photo(),
    )
    assert measure_gain(model, FD.gaussian_noise(clean, SIGMA), clean) > 7


def test_pairs_teach_a_color_model_that_also_serves_gray():
    first, second = zip(*(FD.gaussian_noise(photo, SIGMA, draws=2) for photo in training_photos()), strict=True)
    model, clean = train_briefly(first, pairs=second), held_out_photo()
    assert measure_gain(model, FD.gaussian_noise(clean, SIGMA), clean) > 7
    assert measure_gain(model, FD.gaussian_noise(clean[:1], SIGMA), clean[:1]) > 5


def test_single_noisy_images_are_enough():
    model = train_briefly([FD.gaussian_noise(photo[:1], SIGMA) for photo in training_photos()], channels=1)
    clean = held_out_photo()[:1]
    assert measure_gain(model, FD.gaussian_noise(clean, SIGMA), clean) > 6


def test_neighbors_share_a_cell_and_a_side():
    coordinates = torch.stack(torch.meshgrid(torch.arange(40), torch.arange(60), indexing="ij"))[None]
    first, second = (subsample(coordinates, choice) for choice in sample_neighbor_indices(coordinates))
    assert ((first - second).abs().sum(1) == 1).all()
    assert torch.equal(first // 2, coordinates[..., :20, :30])
    assert torch.equal(second // 2, coordinates[..., :20, :30])
    assert len(torch.cat([first % 2, second % 2], dim=1)[0].flatten(1).unique(dim=1).T) == 8


@pytest.mark.parametrize("kind", KINDS)
def test_draws_are_independent_and_their_own_loss_points_at_the_clean_value(kind):
    clean = torch.full((64, 3, 32, 32), 0.3)
    corruption = Corruption(kind, {"impulse": 0.6, "bernoulli": 0.5, "text": 0.25}.get(kind), size=32)
    (first, second), masks = corruption(clean, 2)
    assert abs(torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1]) < 0.03
    values = first if masks is None else first[masks[0].expand_as(first)]
    optimum = {"l2": values.mean(), "l1": values.median(), "l0": values.flatten().mode().values}[corruption.loss]
    assert optimum == pytest.approx(0.3, abs=0.002)


def test_text_covers_the_requested_fraction():
    noisy, _ = Corruption("text", 0.25, size=64)(torch.full((200, 1, 64, 64), -1.0))
    assert (noisy >= 0).float().mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": "speckle"}, "noise must be one of"),
        ({"noise": "gaussian", "pairs": []}, "mutually exclusive"),
        ({"noise": "bernoulli", "level": 25}, "between 0 and 0.99"),
        ({"level": 25}, "require noise"),
        ({"ohem": 0}, "ohem must be"),
        ({"network": "slow"}, "network must be"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        train_noise2noise(training_photos(), quiet(1), **options)
