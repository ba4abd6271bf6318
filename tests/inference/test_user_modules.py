import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastdenoise
from tests.images.support import Blur, assert_blurred, create_pixels

# The random networks of these tests remove signal, which the output check would put back.
denoise = functools.partial(fastdenoise.denoise, check=False)


class SmallUNet(nn.Module):
    """Fails unless both sides are multiples of `stride`, and records the sizes of its inputs."""

    def __init__(self, channel_count, stride):
        super().__init__()
        self.down = nn.Conv2d(channel_count, 4, stride, stride)
        self.middle = nn.Conv2d(4, 4, (3, 5), padding=(1, 2))
        self.up = nn.ConvTranspose2d(4, channel_count, stride, stride)
        self.sizes = []

    def forward(self, x):
        self.sizes.append(tuple(x.shape[-2:]))
        return x + self.up(self.middle(self.down(x).tanh()))


class InternallyPadded(SmallUNet):
    def forward(self, x):
        height, width = x.shape[-2:]
        return super().forward(F.pad(x, (0, -width % 8, 0, -height % 8)))[..., :height, :width]


@pytest.mark.parametrize(("channel_count", "stride"), [(3, 16), (1, 3), (2, 2), (4, 8), (7, 4)])
def test_any_size_is_padded_to_the_stride_and_all_channels_are_used(channel_count, stride):
    model, image = SmallUNet(channel_count, stride), torch.rand(channel_count, 41, 61)
    padded = F.pad(image[None], (0, -61 % stride, 0, -41 % stride), "replicate")
    torch.testing.assert_close(denoise(image, model), model(padded)[0, :, :41, :61].detach())


@pytest.mark.parametrize("create_model", [lambda: SmallUNet(3, 4), lambda: InternallyPadded(3, 8)])
def test_tiles_give_the_result_of_the_whole_image(create_model):
    model, image = create_model(), torch.rand(3, 161, 203)
    torch.testing.assert_close(denoise(image, model), denoise(image, model, tile=90))
    assert max(height * width for height, width in model.sizes[-4:]) <= 90**2


def test_a_large_image_is_tiled_by_default_unless_the_module_is_not_local(monkeypatch):
    monkeypatch.setattr("fastdenoise.inference.frames._TILE_BYTES", 1500 * 60**2)
    image, local, normalized = torch.rand(1, 100, 100), SmallUNet(1, 2), nn.InstanceNorm2d(1)
    torch.testing.assert_close(denoise(image, local), local(image[None])[0].detach())
    assert local.sizes[-2] < (100, 100)
    torch.testing.assert_close(denoise(image, normalized), normalized(image[None])[0])
    with pytest.raises(ValueError, match=r"tile requires a local.* InstanceNorm2d"):
        denoise(image, normalized, tile=64)


def test_a_module_for_one_fixed_size_is_given_that_size():
    model, image = nn.Linear(10, 10), torch.rand(3, 10, 10)
    torch.testing.assert_close(denoise(image, model), model(image).detach())


def test_grayscale_and_color_modules_serve_each_other():
    gray, color, image = SmallUNet(1, 1), SmallUNet(3, 1), torch.rand(3, 9, 9)
    torch.testing.assert_close(denoise(image, gray), gray(image[:, None])[:, 0].detach())
    torch.testing.assert_close(denoise(image[0], color), color(image[0].expand(1, 3, 9, 9))[0].mean(0).detach())


@pytest.mark.parametrize("channel_count", [2, 4])
def test_the_last_channel_is_alpha_unless_the_model_or_the_caller_says_otherwise(channel_count):
    image = create_pixels(9, 9, channel_count)
    for model in Blur(), nn.AvgPool2d(3, 1, 1), SmallUNet(channel_count - 1, 1):
        np.testing.assert_array_equal(denoise(image, model)[..., -1], image[..., -1])
    assert_blurred(denoise(image, Blur(), alpha=False), image)
    assert_blurred(denoise(image, packed_model := Blur(channel_count)), image)
    assert packed_model.shapes == [(1, channel_count, 9, 9)]


def test_a_model_for_another_channel_count_is_refused():
    with pytest.raises(ValueError, match="model takes 5 channels, got an image with 3"):
        denoise(create_pixels(9, 9, 3), Blur(5))
