"""Crop sampling from directories and lists."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastdenoise.data.collection import ImageCollection
from fastdenoise.data.crops import CropSampler
from fastdenoise.data.datasets import open_image_set

CPU = torch.device("cpu")


@given(
    st.integers(32, 50),
    st.integers(32, 50),
    st.sampled_from([1, 2, 3, 5]),
    st.sampled_from([(torch.uint8, 255), (torch.uint16, 4095), (torch.bfloat16, 1), (torch.float64, 1)]),
    st.booleans(),
    st.booleans(),
)
def test_crops_are_flipped_windows_of_both_shots_alike(height, width, channel_count, form, is_transposed, is_lazy):
    dtype, white = form
    shots = (torch.rand(2, channel_count, height, width) * white).to(dtype)
    shots = shots.mT if is_transposed else shots
    images = open_image_set(torch.utils.data.TensorDataset(*shots[:, None]) if is_lazy else [tuple(shots)])
    windows = (shots.double() / white).unfold(2, 30, 1).unfold(3, 30, 1).movedim((2, 3), (0, 1))
    for crop in CropSampler(images, 30).sample(3, CPU).unbind(1):
        flips = [crop.flip(dims) for dims in ((), (2,), (3,), (2, 3))]
        corners = (variant[..., :4, :4] for flip in flips for variant in (flip, flip.mT))
        assert min((windows[..., :4, :4] - corner).abs().amax((2, 3, 4, 5)).min() for corner in corners) < 1e-6


def test_scenes_are_sampled_by_area_and_grayscale_is_expanded_to_rgb():
    crops = CropSampler(open_image_set([torch.zeros(32, 32), torch.ones(3, 32, 96)]), 64).sample(2000, CPU)
    assert crops.shape == (1, 2000, 3, 32, 32)
    assert crops.mean() == pytest.approx(0.75, abs=0.04)


def test_an_array_has_its_channels_last_in_either_byte_order():
    array = np.random.default_rng(0).integers(4096, size=(32, 40, 5)).astype(">u2")[::-1]
    (scene,) = open_image_set([array]).scenes
    assert np.array_equal(scene.shots[0].numpy(), array.transpose(2, 0, 1))


def test_the_cache_stays_within_its_limit():
    images = ImageCollection([(torch.rand(1, 1024, 1024),)] * 4, max_bytes=2**22)
    for pixel_count in 0, 2**20:
        images.seek(pixel_count)
        assert sum(scene.shots.untyped_storage().nbytes() for scene in images.scenes) == 2**22


def test_each_image_of_a_large_collection_contributes_its_own_tiles():
    tile_indices = torch.arange(16, dtype=torch.uint8).view(4, 4).kron(torch.ones(256, 256, dtype=torch.uint8))
    scenes = ImageCollection([(tile_indices,)] * 100, max_bytes=100 * 256**2).scenes
    assert len(scenes) == 100
    assert {int(scene.shots.max()) for scene in scenes} == set(range(16))


def test_a_collection_larger_than_the_cache_is_covered_over_time_and_a_resume_sees_the_same_tiles():
    groups = [(torch.full((32, 32), index, dtype=torch.uint8),) for index in range(100)]

    def get_cached_values(images, refill_index):
        images.seek(refill_index * first_pixel_count)
        return [int(scene.shots.max()) for scene in images.scenes]

    images = ImageCollection(groups, max_bytes=20 * 32**2)
    first_pixel_count = images.pixel_count
    history = [get_cached_values(images, index) for index in range(40)]
    assert all(len(values) == pytest.approx(20, abs=12) for values in history)
    assert set().union(*history) == set(range(100))
    assert get_cached_values(ImageCollection(groups, max_bytes=20 * 32**2), 7) == history[7]


@pytest.mark.parametrize(
    ("images", "pairs", "message"),
    [
        ([], None, "no images"),
        ([torch.rand(3, 40, 40), torch.rand(3, 8, 40)], None, "image 1 is too small"),
        ([torch.rand(40, 40, 3)], None, r"image 0 is too small.*\(C, H, W\) = \(40, 40, 3\)"),
        ([torch.rand(1, 3, 40, 40)], None, "image 0 must have shape"),
        ([torch.full((40, 40), torch.nan)], None, "NaN"),
        ([torch.rand(40, 40)], [torch.rand(40, 41)], "differ in size"),
        ([torch.rand(40, 40)], [], "same length, got 1 and 0"),
        ([torch.rand(3, 40, 40), torch.rand(4, 40, 40)], None, "3 in image 0, 4 in image 1"),
        ([torch.rand(40, 40), tuple(torch.rand(2, 40, 40))], None, "image 1 has one, image 0 has none"),
        ([tuple(torch.rand(3, 40, 40))], None, "got 3 values"),
    ],
)
def test_invalid_images_are_named(images, pairs, message):
    with pytest.raises(ValueError, match=message):
        open_image_set(images, pairs)
