import numpy as np
import pytest
import skimage.data
import torch
from torch import nn

from fastdenoise import denoise
from fastdenoise.inference.mosaics import is_mosaic
from tests.images.support import Blur, assert_blurred, create_pixels

LINEAR = (skimage.data.astronaut()[:201, 150:351] / 255) ** 2.2


def create_mosaic(pattern, gains=(0.5, 1, 0.6)):
    mosaic = np.empty(LINEAR.shape[:2])
    for (row, column), color in zip(np.ndindex(2, 2), map("RGB".index, pattern), strict=True):
        mosaic[row::2, column::2] = gains[color] * LINEAR[row::2, column::2, color]
    return mosaic


def add_shot_noise(clean):
    return np.random.default_rng(0).poisson(clean / 0.02) * 0.02


@pytest.mark.parametrize("pattern", ["RGGB", "GBRG"])
@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (4000, 512)])
def test_noisy_mosaics_are_detected_and_grayscale_images_are_not(pattern, gain, offset):
    assert is_mosaic(torch.from_numpy(add_shot_noise(create_mosaic(pattern)) * gain + offset)[None])
    row_noise = create_pixels(201, 1) / 255
    for gray in LINEAR[..., 1], add_shot_noise(LINEAR[..., 1]), LINEAR[..., 1] + row_noise, LINEAR[..., 0] * 0:
        assert not is_mosaic(torch.from_numpy(gray * gain + offset)[None])


def test_the_built_in_model_improves_a_mosaic():
    noisy = add_shot_noise(clean := create_mosaic("RGGB"))
    assert np.mean((denoise(noisy) - clean) ** 2) < np.mean((noisy - clean) ** 2) / 2


def test_the_option_overrides_detection():
    gray, mosaic = create_pixels(21, 31), (create_mosaic("RGGB") * 255).astype("u1")
    result = denoise(gray, Blur(), mosaic="BGGR")
    for row, column in np.ndindex(2, 2):
        assert_blurred(result[row::2, column::2], gray[row::2, column::2])
    assert_blurred(denoise(mosaic, Blur(), mosaic="none"), mosaic, atol=0.99)  # dark blocks round to keep their mean


def test_a_four_channel_model_gets_the_packed_sites_with_red_first():
    remove_red = nn.Conv2d(4, 4, 1, bias=False)
    remove_red.weight.data[..., 0, 0] = torch.diag(torch.tensor([0.0, 1, 1, 1]))
    expected = (image := create_pixels(21, 31, dtype="u2")).copy()
    expected[1::2, ::2] = 0
    np.testing.assert_array_equal(denoise(image, remove_red, mosaic="GBRG", check=False), expected)
