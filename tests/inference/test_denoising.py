import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastdenoise import denoise
from fastdenoise.inference.denoising import denoise_normalized
from fastdenoise.inference.sampling import extract_sample
from fastdenoise.models.unet import FastUNet
from tests.images.support import Blur, compute_blur, create_pixels

sides = st.integers(1, 24)
DTYPES = ["u1", "i1", "u2", ">u2", "i2", "u4", "i4", "i8", "f2", "f4", "f8"]


@pytest.fixture
def network():
    network = FastUNet(widths=(8, 8), norm="switch")
    torch.nn.init.normal_(network.tail.weight, std=0.05)
    return network


@pytest.mark.parametrize("dtype", DTYPES)
@given(sides, sides, st.integers(1, 4), st.sampled_from([1, 3]), st.sampled_from([None, 8]), st.sampled_from([1, -2]))
def test_arrays_of_any_shape_and_stride(dtype, height, width, channels, model_channels, tile, step):
    image = create_pixels(height, width, channels, dtype=dtype, white=100)[::step, ::step]
    image.flags.writeable = False
    original, color_count = image.copy(), 3 if channels > 2 else 1
    result = denoise(image, Blur(model_channels), tile=tile)
    assert (result.shape, result.dtype) == (image.shape, image.dtype)
    tolerance = 0.05 if image.dtype.kind == "f" else 0.5
    np.testing.assert_allclose(result[..., :color_count], compute_blur(image[..., :color_count]), atol=tolerance)
    np.testing.assert_array_equal(result[..., color_count:], image[..., color_count:])
    np.testing.assert_array_equal(image, original)


@pytest.mark.parametrize("shape", [(9, 7), (3, 9, 7), (2, 2, 1, 9, 7), (0, 3, 9, 7), (3, 0, 7)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_keep_their_form(shape, dtype):
    image = torch.rand(shape, dtype=dtype).requires_grad_()
    original = image.detach().clone()
    result = denoise(image, Blur())
    assert (result.shape, result.dtype, result.requires_grad, result.is_inference()) == (shape, dtype, False, False)
    assert torch.equal(image, original)
    for ours, plane in zip(result.reshape(-1, 9, 7), original.reshape(-1, 9, 7), strict=True):
        np.testing.assert_allclose(ours.float(), compute_blur(plane.float().numpy()), atol=0.005)


def test_each_image_of_a_batch_is_treated_as_if_alone(network):
    batch = np.stack([create_pixels(20, 20, 3, dtype="u2", white=white) for white in (255, 60000)])
    np.testing.assert_array_equal(denoise(batch, network), [denoise(image, network) for image in batch])


def test_tiles_leave_no_seam(network):
    image = torch.rand(3, 171, 150) * torch.linspace(0, 1, 150)
    image[:, 60:90:2, 40:110:3] = torch.nan
    whole = denoise(image, network, check=False)
    assert (whole - image).abs().nanmean() > 0.01
    torch.testing.assert_close(denoise(image, network, tile=90, check=False), whole, equal_nan=True, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("dtype", "white"), [("u2", 4095), ("u2", 65535), ("f4", 255), ("f4", 2**-10), ("f8", 4095)])
def test_other_scales_are_denoised_like_unit_floats(network, dtype, white):
    stored = (np.linspace(0, 0.8 * white, 64) + create_pixels(64, 64, dtype="f8", white=0.2 * white)).astype(dtype)
    expected = denoise(stored / white, network)
    expected = expected.clip(0, 1) if dtype == "u2" else expected
    np.testing.assert_allclose(denoise(stored, network) / white, expected, atol=0.003)


def test_the_sample_is_taken_once_whatever_the_tiles():
    image, whole, tiled = create_pixels(1100, 1030), Blur(1), Blur(1)
    np.testing.assert_array_equal(denoise(image, whole), denoise(image, tiled, tile=400))
    assert whole.shapes == [(1, 1, 1100, 1030)]
    assert max(height * width for *_, height, width in tiled.shapes) <= 400**2
    (sample,) = tiled.samples
    assert sample.shape == (16, 1, 256, 256)
    assert torch.equal(sample, whole.samples[0])
    assert torch.equal(sample, extract_sample(torch.from_numpy(image)[None]))


def test_hungry_networks_get_smaller_tiles():
    model = Blur()
    model.bytes_per_pixel = 2**20
    denoise(create_pixels(50, 50), model)
    assert max(height * width for *_, height, width in model.shapes) <= 600


def test_a_normalized_image_is_not_rescaled_however_dim():
    model, dim = Blur(), torch.rand(3, 20, 30) / 100
    np.testing.assert_allclose(denoise_normalized(dim, model)[0], compute_blur(dim[0].numpy()), atol=1e-6)
    assert torch.equal(model.samples[0][0], dim)


def test_nan_and_infinity_stay_and_do_not_spread():
    image = np.full((20, 20), 0.7, "f4")
    image[3, 3], image[9, 9], image[0, 19], image[12:, :9] = np.inf, -np.inf, np.nan, np.nan
    np.testing.assert_allclose(denoise(image, Blur(), tile=12), image, atol=1e-6)


def test_missing_regions_are_left_out_of_the_sample():
    image, model = create_pixels(128, 200, dtype="f4", white=1), Blur(1)
    image[:, :130] = np.nan
    denoise(image, model)
    assert model.samples[0].std() == pytest.approx(12**-0.5, rel=0.05)


def test_a_highlight_keeps_its_energy():
    image = np.full((40, 40), 0.5, "f4")
    image[20, 20] = 5000
    result = denoise(image, Blur())
    assert result[20, 20] > 4998
    assert result[20, 21] < 0.7


@pytest.mark.parametrize("strength", [0, 0.25])
def test_strength_scales_what_is_removed(strength):
    image = create_pixels(9, 9, dtype="f8", white=1)
    removed = image - denoise(image, Blur(), strength=strength)
    np.testing.assert_allclose(removed, strength * (image - compute_blur(image)), atol=strength * 1e-6)


def test_integers_are_clamped_and_floats_are_not():
    sharpen = torch.nn.Conv2d(1, 1, 1)
    sharpen.weight.data[:], sharpen.bias.data[:] = 4, -2
    ramp = np.linspace(0, 1, 64)[None]
    assert denoise((ramp * 255).astype("u1"), sharpen, check=False)[0, [0, -1]].tolist() == [0, 255]
    assert denoise((ramp * 4095).astype("u2"), sharpen, check=False)[0, [0, -1]].tolist() == [0, 4095]
    assert denoise(ramp, sharpen, check=False)[0, [0, -1]].tolist() == [-2, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_plain_module_runs_in_evaluation_mode_and_comes_back_as_it_was(dtype):
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.BatchNorm2d(3, eps=1e-12).eval()).to(dtype)
    image = create_pixels(8, 8, 3)
    np.testing.assert_array_equal(denoise(image, model), image)
    assert [module.training for module in model.modules()] == [True, True, False]
    assert model[1].weight.dtype is dtype


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"image": [[1]]}, TypeError, "got list"),
        ({"image": np.zeros((4, 4), bool)}, TypeError, "got bool"),
        ({"image": torch.zeros(4, 4, dtype=torch.cfloat)}, TypeError, "complex64"),
        ({"image": np.zeros((3, 8, 8))}, ValueError, r"\(H, W, C\).*got \(3, 8, 8\)"),
        ({"image": torch.zeros(8)}, ValueError, r"got \(8,\)"),
        ({"strength": 1.5}, ValueError, "strength"),
        ({"strength": np.nan}, ValueError, "strength"),
        ({"tile": 0}, ValueError, "tile"),
        ({"device": "abacus"}, ValueError, "abacus"),
        ({"model": 3}, TypeError, "got int"),
        ({"model": __file__}, ValueError, "test_denoising"),
        ({"mosaic": "RGB"}, ValueError, "mosaic must be one of"),
        ({"alpha": 3}, TypeError, "alpha must be a bool"),
        ({"alpha": True}, ValueError, "alpha=True"),
        ({"model": torch.nn.MaxPool2d(2)}, ValueError, "its input's shape"),
        ({"model": torch.nn.Threshold(2, np.nan)}, ValueError, "returned NaN"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        denoise(**{"image": create_pixels(8, 8), "model": Blur()} | arguments)
