import numpy as np
import pytest
import skimage.data
import torch

from fastdenoise.inference.value_range import estimate_value_range

PHOTO = torch.from_numpy(skimage.data.camera()[None, ::2, ::2] / 255)


@pytest.mark.parametrize("white", [255, 1023, 4095, 16383, 65535])
def test_integers_get_the_range_of_their_bits_despite_hot_pixels(white):
    frame = (PHOTO * white).round()
    frame[0, 5, :12] = 65535
    assert estimate_value_range(frame.to(torch.uint16)) == (0, white)


def test_dark_eight_bit_data_keeps_its_range():
    assert estimate_value_range((PHOTO * 9).byte()) == (0, 255)


@pytest.mark.parametrize("clean", [PHOTO, PHOTO * 0, PHOTO * 0 + 1, PHOTO * 0.3])
def test_noise_may_stick_out_of_a_unit_image(clean):
    assert estimate_value_range(clean + 0.2 * torch.randn_like(clean)) == (0, 1)


@pytest.mark.parametrize(("black", "white"), [(0, 255), (0, 4095), (-1, 1), (0, 2**-10), (0, 16)])
def test_floats_get_their_scale(black, white):
    assert estimate_value_range(black + (white - black) * (PHOTO + 0.1 * torch.randn_like(PHOTO))) == (black, white)


@pytest.mark.parametrize("offset", [2000, 32768, -20000])
def test_a_camera_offset_is_taken_off(offset):
    black, white = estimate_value_range((PHOTO * 200 + offset).int())
    assert offset <= black <= offset + 5
    assert white - black == 255


@pytest.mark.parametrize("value", [0, 1e-40, 0.5, 7, -3e38, np.nan, np.inf])
@pytest.mark.parametrize("side", [1, 40])
def test_flat_images_get_a_usable_range(value, side):
    black, white = estimate_value_range(torch.full((1, side, side), value, dtype=torch.float32))
    assert 0 < white - black < np.inf


def test_frames_share_a_range_and_large_ones_are_sampled():
    huge = torch.tensor(3000, dtype=torch.uint16).expand(3, 100_000, 100_000)
    assert estimate_value_range((PHOTO * 100).to(torch.uint16), huge) == (0, 4095)
