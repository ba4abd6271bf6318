"""Small real photos, and a recipe that trains in milliseconds."""

import functools

import skimage
import torch
from PIL import Image

from fastdenoise import Training
from fastdenoise.models.unet import FastUNet
from fastdenoise.recipes import adaptation, noise_fitting


@functools.cache
def photo(name):
    """(3, H, W) in [0, 1], at half size, which also takes out the photo's own noise."""
    pixels = torch.from_numpy(getattr(skimage.data, name)()).movedim(-1, 0) / 255
    return torch.nn.functional.avg_pool2d(pixels, 2)


def soft_photo():
    """Enlarged, so that like a camera's photo at full size it has no detail as fine as its noise."""
    part = photo("rocket")[None, :, 40:168, 100:228]
    return torch.nn.functional.interpolate(part, scale_factor=2, mode="bilinear")[0]


def training_photos():
    return [photo(name) for name in ("astronaut", "coffee", "rocket")]


def held_out_photo():
    return photo("chelsea")


def tiny_unet(channels=3, **options):
    return FastUNet(channels, widths=(24, 32), **options)


def quiet(steps=None, **options):
    return Training(steps=steps, progress_bar=False, **{"device": "cpu", **options})


def shorten_noise_fitting(monkeypatch, steps=2):
    """For tests of `adapt` that do not depend on the quality of its noise models."""
    monkeypatch.setitem(noise_fitting.SCHEDULES, "cpu", noise_fitting.SCHEDULES["cpu"]._replace(steps=steps))
    monkeypatch.setattr(adaptation, "_POOL_SIZE", 16)


def psnr(result, truth):
    return skimage.metrics.peak_signal_noise_ratio(truth.numpy(), result.numpy(), data_range=1)


def write_png(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((image.clamp(0, 1) * 255).round().byte().movedim(0, -1).squeeze(-1).numpy()).save(path)


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
