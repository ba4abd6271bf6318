"""Noise2Noise with a caller's network, noise and loss, with any number of channels, and on mosaics."""

from unittest import mock

import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F
from torch import nn

import fastdenoise
from fastdenoise import denoise, load_model, save_model, train_noise2noise
from fastdenoise.data.corruptions import CustomCorruption
from fastdenoise.data.datasets import open_image_set
from fastdenoise.models.inpainting import InpaintingNetwork
from fastdenoise.training.losses import CustomLoss
from tests.recipes.support import held_out_photo, psnr, quiet, tiny_unet, training_photos
from tests.training.support import ResidualFilter

CPU = torch.device("cpu")


def measure_gain(model, clean, sigma=0.1):
    noisy = clean + sigma * torch.randn_like(clean)
    with torch.no_grad():
        return psnr(model(noisy[None])[0], clean) - psnr(noisy, clean)


@pytest.mark.parametrize(
    ("noise", "expected_std"),
    [
        (fastdenoise.GaussianNoise(0.1, draws=2), 0.1),
        (fastdenoise.PoissonGaussianNoise(0.02, 0.0), 0.1),
        (fastdenoise.SensorNoise(0.02), 0.1),
        (fastdenoise.ImpulseNoise(0.48), 0.2),
        (lambda clean: clean.add_(0.1 * torch.randn_like(clean)), 0.1),
        (fastdenoise.PseudoISP(), None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_noise_module_or_callable_gives_independent_sources_and_targets(noise, expected_std):
    clean, pairs = torch.full((16, 3, 32, 32), 0.5), []

    def record_pair(result, target):
        pairs.append(torch.stack([result.detach(), target]).flatten(1))
        return F.mse_loss(result, target)

    train_noise2noise(clean, quiet(1), noise=noise, network=ResidualFilter(), loss=record_pair)
    assert pairs[0].std(1).tolist() == pytest.approx([expected_std or noise(clean).std().item()] * 2, rel=0.1)
    assert pairs[0].corrcoef()[0, 1].abs() < 0.03


def test_a_modules_clip_applies_only_to_the_source():
    module = fastdenoise.GaussianNoise(0.2, clip=(0, 1))
    (source, target), _ = CustomCorruption(module, CPU)(torch.zeros(8, 3, 32, 32), 2)
    assert source.min() == 0
    assert target.mean().abs() < 0.005
    assert module.clip == (0, 1)


@pytest.mark.parametrize("loss", [None, fastdenoise.PatchOHEMLoss(ratio=1.0, loss="l2"), F.mse_loss])
def test_dropped_target_pixels_do_not_darken_the_result(loss):
    """Without the mask, the optimum would be half of the clean value."""
    options = {"noise": fastdenoise.BernoulliNoise(0.5), "network": ResidualFilter(1), "loss": loss, "batch": 2}
    model = train_noise2noise([torch.full((32, 32), 0.8)], quiet(120, learning_rate=0.1), **options)
    assert model(options["noise"](torch.full((1, 1, 64, 64), 0.8))).mean().item() == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("l1", 0.25),
        ("l2", 0.25**2),
        ("charbonnier", (0.25**2 + 1e-6) ** 0.5),
        ("huber", 0.25**2 / 2),
        ("l0", (0.25 + 0.02) ** 2 / 2),
        ("relative_l2", 0.25**2 / 0.51**2),
        (fastdenoise.PatchOHEMLoss(8), 0.25),
        (nn.SmoothL1Loss(reduction="none"), 0.25**2 / 2),
    ],
    ids=str,
)
def test_each_loss_is_minimized(loss, expected):
    history, pair = [], (torch.full((32, 32), 0.5), torch.full((32, 32), 0.75))
    model = train_noise2noise([pair], quiet(3, callbacks=[history.append]), network=ResidualFilter(1), loss=loss)
    assert history[0].loss == pytest.approx(expected, rel=1e-3)
    assert model.filter.bias > 0


def test_a_masked_pixel_gets_no_gradient_from_a_callable_loss():
    result, mask = torch.rand(1, 1, 4, 4, requires_grad=True), torch.rand(1, 1, 4, 4) < 0.5
    CustomLoss(lambda result, target: (result - target).sum(), CPU)(
        result, [torch.zeros(1, 1, 4, 4)], [mask], 0
    ).backward()
    assert torch.equal(result.grad, mask.float())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": lambda clean: clean[0]}, "noise must return a tensor of its input's shape"),
        ({"noise": fastdenoise.SensorNoise(), "level": 1}, "level applies only to a named noise"),
        ({"loss": "l3"}, "loss must be one of"),
        ({"loss": lambda result, target: 1.0}, "loss must return a tensor"),
        ({"loss": F.l1_loss, "ohem": 0.5}, "ohem applies only to a named loss"),
        ({"network": nn.Conv2d(3, 3, 3)}, "network must return a tensor of its input's shape"),
        ({"network": nn.Identity()}, "no parameters"),
        ({"mosaic": "RGGB"}, "mosaic is 'RGGB', but image 0 has 3 channels"),
    ],
)
def test_invalid_components_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        train_noise2noise(training_photos(), quiet(1), **{"noise": "gaussian", **options})


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def create_convolution(in_channels=16, out_channels=16):
    return nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)


def create_blocks(count):
    return [Residual(create_convolution(), nn.ReLU(), create_convolution()) for _ in range(count)]


def create_unet():
    inner = Residual(nn.Conv2d(16, 16, 2, 2), *create_blocks(1), nn.ConvTranspose2d(16, 16, 2, 2))
    return Residual(nn.Conv2d(16, 16, 2, 2), inner, nn.ConvTranspose2d(16, 16, 2, 2))


@pytest.mark.parametrize(
    "create_body",
    [
        lambda: nn.Sequential(*create_blocks(4)),
        create_unet,
        lambda: nn.Sequential(*(nn.Sequential(create_convolution(), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(3))),
    ],
    ids=["residual", "unet", "batchnorm"],
)
def test_the_defaults_train_a_custom_network(create_body):
    network = Residual(create_convolution(3, 16), create_body(), create_convolution(16, 3))
    nn.init.zeros_(network[-1].weight)  # or a run this short is spent on reaching the identity
    model = train_noise2noise(
        training_photos(), quiet(80), noise="gaussian", level=25, network=network, batch=4, crop=16
    )
    assert measure_gain(model, held_out_photo()[:, :128, :128]) > 1


def test_a_downsampling_network_trains_on_images_that_reduce_the_crop_size():
    network = nn.Sequential(create_convolution(1, 16), create_unet(), create_convolution(16, 1))
    with pytest.warns(UserWarning, match="undertrained"):
        train_noise2noise([torch.full((34, 50), 0.5)], quiet(1), network=network, batch=1)


@pytest.mark.parametrize("channel_count", [2, 5])
def test_a_model_of_any_channel_count_denoises_every_channel(tmp_path, channel_count):
    def expand_channels(photo):
        return photo[torch.arange(channel_count) % 3]

    images, network = list(map(expand_channels, training_photos())), tiny_unet(channel_count)
    save_model(
        train_noise2noise(images, quiet(80), noise="gaussian", network=network, batch=4, crop=16), tmp_path / "m"
    )
    clean = expand_channels(held_out_photo())
    noisy = clean + 0.1 * torch.randn_like(clean)
    result = denoise(noisy, load_model(tmp_path / "m"), device="cpu")
    assert min(psnr(*planes) for planes in zip(result, clean, strict=True)) > 23


def create_mosaic(photo):
    """Linear RGGB, without white balance."""
    linear = photo**2.2 * torch.tensor([0.5, 1.0, 0.6]).view(3, 1, 1)
    mosaic = linear[1].clone()
    mosaic[::2, ::2], mosaic[1::2, 1::2] = linear[0, ::2, ::2], linear[2, 1::2, 1::2]
    return mosaic


def add_shot_noise(image):
    return torch.poisson(image / 0.02) * 0.02


@pytest.mark.parametrize("channel_count", [4, 1])
def test_training_on_single_noisy_mosaics_improves_a_mosaic(channel_count):
    mosaics = [add_shot_noise(create_mosaic(photo)) for photo in training_photos()]
    model = train_noise2noise(mosaics, quiet(100), network=tiny_unet(channel_count), batch=channel_count, crop=16)
    clean = create_mosaic(held_out_photo())[:149]
    noisy = add_shot_noise(clean)
    assert psnr(denoise(noisy, model, device="cpu"), clean) > psnr(noisy, clean) + 3


@pytest.mark.parametrize("wrap", [list, torch.utils.data.ConcatDataset, iter])
def test_mosaics_are_detected_and_packed_by_color_site(wrap):
    mosaic = create_mosaic(held_out_photo())[:65, :67]
    images = [[mosaic]] if wrap is torch.utils.data.ConcatDataset else [mosaic]
    (scene,) = open_image_set(wrap(images), mosaic="auto").select_scenes(1, 32)
    assert np.array_equal(scene.shots[0], [mosaic[y:64:2, x:66:2].numpy() for y in (0, 1) for x in (0, 1)])


def test_the_mosaic_option_overrides_detection_and_rgb_images_cannot_join_mosaics():
    mosaic, gray = create_mosaic(held_out_photo()), held_out_photo()[1]
    for image, option, expected in (mosaic, "auto", 4), (mosaic, "none", 1), (gray, "auto", 1), (gray, "GRBG", 4):
        assert train_noise2noise([image], quiet(1), mosaic=option, batch=1, crop=16).channels == expected
    with pytest.raises(ValueError, match="image 1 is a Bayer mosaic, but image 0 has 3 channels"):
        train_noise2noise([held_out_photo(), mosaic], quiet(1))


@pytest.mark.parametrize("channel_count", [4, 1])
def test_a_custom_network_gets_a_mosaic_with_its_own_channel_count(channel_count):
    network = ResidualFilter(channel_count)
    train_noise2noise([create_mosaic(held_out_photo())], quiet(1), network=network, batch=2, crop=16)
    assert network.inputs[0].shape == (8 // channel_count, channel_count, 16, 16)


def test_a_declared_filter_array_is_packed_if_it_is_2_by_2_and_otherwise_refused(tmp_path):
    for side in 2, 6:
        tags = [(33421, "H", 2, (side, side)), (33422, "B", side**2, [0, 1, 1, 2] * (side**2 // 4))]
        tifffile.imwrite(tmp_path / f"{side}.tif", np.zeros((36, 36), np.uint16), photometric="cfa", extratags=tags)
    assert open_image_set([tmp_path / "2.tif"], mosaic="auto").mosaic == "RGGB"
    with pytest.raises(ValueError, match=r"6\.tif has a filter array of 6×6"):
        open_image_set([tmp_path / "6.tif"], mosaic="auto")


def test_adaptation_gets_a_mosaics_color_sites_apart(monkeypatch):
    mosaic = torch.tensor([[0.1, 0.4], [0.5, 0.3]]).repeat(32, 32) + 0.01 * torch.randn(64, 64)
    monkeypatch.setattr("fastdenoise.recipes.adaptation.train", train := mock.Mock())
    fastdenoise.adapt([mosaic], quiet(1), model=tiny_unet(), clean=[mosaic])
    (photo,) = train.call_args.args[0].photos
    assert torch.equal(photo[0, 32:, :32], mosaic[1::2, ::2])


def test_the_bernoulli_network_keeps_present_pixels_and_fills_the_others(tmp_path):
    save_model(train_noise2noise(training_photos(), quiet(3), noise="bernoulli", batch=1, crop=16), tmp_path / "model")
    clean = held_out_photo()
    noisy, mask = fastdenoise.BernoulliNoise(0.5, return_mask=True)(clean)
    result = denoise(noisy, tmp_path / "model", device="cpu")
    torch.testing.assert_close(result * mask, noisy)
    assert psnr(result, clean) > 30


def test_tiles_do_not_change_the_result_of_inpainting():
    model, noisy = InpaintingNetwork(depth=2), fastdenoise.BernoulliNoise(0.9)(held_out_photo())
    nn.init.normal_(model.tail.weight, std=0.1)
    torch.testing.assert_close(denoise(noisy, model, tile=1, device="cpu"), model(noisy[None])[0], atol=1e-4, rtol=0)
