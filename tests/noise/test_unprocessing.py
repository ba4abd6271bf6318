import pytest
import scipy.ndimage
import torch
from torch.utils.data import default_collate

from fastdenoise import raw
from fastdenoise.raw.bayer import demosaic_bayer
from tests.noise.test_bayer import parametrize_patterns


def create_smooth_images(dtype=torch.float32):
    coarse = 0.2 + 0.7 * torch.rand(4, 3, 3, 4, dtype=dtype)
    return torch.nn.functional.interpolate(coarse, (96, 128), mode="bicubic").clamp(0.1, 0.95)


@parametrize_patterns
def test_process_inverts_unprocess(pattern):
    images = create_smooth_images()
    packed, cameras = raw.unprocess_srgb(images, pattern)
    assert packed.shape == (4, 4, 48, 64)
    assert (raw.process_raw(packed, cameras, pattern) - images)[..., 2:-2, 2:-2].abs().mean() < 1e-3


def test_uniform_colors_are_restored_exactly():
    colors = torch.cat([torch.rand(500, 3, 1, 1) * 0.97, torch.zeros(1, 3, 1, 1), torch.ones(1, 3, 1, 1)]).double()
    images = colors.expand(-1, -1, 2, 2)
    packed, cameras = raw.unprocess_srgb(images)
    is_unclipped = (packed > 0).flatten(1).all(1) | (colors.flatten(1).sum(1) == 0)
    assert is_unclipped.float().mean() > 0.98
    assert (raw.process_raw(packed, cameras) - images)[is_unclipped].abs().max() < 1e-5
    assert packed[-1].min() > 1 - 1e-6  # white stays saturated


def test_gray_follows_the_papers_formulas():
    linear = torch.linspace(0.01, 0.85, 200, dtype=torch.float64).view(-1, 1, 1, 1)
    encoded = linear ** (1 / 2.2)
    packed, (color_matrix, gains) = raw.unprocess_srgb((3 * encoded**2 - 2 * encoded**3).expand(-1, 3, 2, 2))
    torch.testing.assert_close(packed * gains[:, [0, 1, 1, 2], None, None], linear.expand_as(packed))
    torch.testing.assert_close(color_matrix.sum(-1), torch.ones(200, 3, dtype=torch.float64))
    red, green, blue = gains.T
    for ratios, (low, high) in (red / green, (1.9, 2.4)), (blue / green, (1.5, 1.9)):
        assert low <= ratios.min() < low + 0.05 < high - 0.05 < ratios.max() <= high
    assert ((1 / green).mean().item(), (1 / green).std().item()) == pytest.approx((0.8, 0.1), abs=0.02)


@parametrize_patterns
def test_demosaicing_matches_the_published_filters(pattern):
    green = [[0, 0, -1, 0, 0], [0, 0, 2, 0, 0], [-1, 2, 4, 2, -1], [0, 0, 2, 0, 0], [0, 0, -1, 0, 0]]
    row = [[0, 0, 0.5, 0, 0], [0, -1, 0, -1, 0], [-1, 4, 5, 4, -1], [0, -1, 0, -1, 0], [0, 0, 0.5, 0, 0]]
    diagonal = [[0, 0, -1.5, 0, 0], [0, 2, 0, 2, 0], [-1.5, 0, 6, 0, -1.5], [0, 2, 0, 2, 0], [0, 0, -1.5, 0, 0]]
    mosaic = torch.rand(1, 8, 10, dtype=torch.float64)
    actual = demosaic_bayer(raw.pack_bayer(mosaic, pattern), pattern)
    for index, own_color in enumerate(pattern):
        y, x = 2 + index // 2, 4 + index % 2
        for channel, color in enumerate("RGB"):
            kernel = green if color == "G" else diagonal
            if own_color == "G":
                kernel = row if pattern[index ^ 1] == color else list(zip(*row, strict=True))
            expected = mosaic[0] if color == own_color else scipy.ndimage.correlate(mosaic[0], kernel) / 8
            assert actual[channel, y, x].item() == pytest.approx(float(expected[y, x]))


def test_integer_input_generator_and_collation():
    images = (create_smooth_images() * 255).byte()
    samples = [raw.unprocess_srgb(image, generator=torch.Generator().manual_seed(1)) for image in images]
    expected, _ = raw.unprocess_srgb(images[0] / 255, generator=torch.Generator().manual_seed(1))
    torch.testing.assert_close(samples[0][0], expected)
    with torch.autocast("cpu", torch.bfloat16):
        restored = raw.process_raw(*default_collate(samples))
    torch.testing.assert_close(restored[1], raw.process_raw(*samples[1]))


def test_process_has_finite_gradients_on_noisy_black():
    packed, cameras = raw.unprocess_srgb(torch.zeros(3, 8, 8))
    noisy = (packed + 0.01 * torch.randn_like(packed)).requires_grad_()
    (gradient,) = torch.autograd.grad(raw.process_raw(noisy, cameras).sum(), noisy)
    assert gradient.isfinite().all()
    assert gradient.any()


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (3, 0, 4), (2, 2, 3, 2, 2)])
def test_shapes_are_restored(shape):
    assert raw.process_raw(*raw.unprocess_srgb(torch.rand(shape))).shape == shape


CAMERA = raw.CameraParameters(torch.eye(3), torch.ones(3))


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (raw.unprocess_srgb, (torch.zeros(3, 4, 5),), ValueError, "height=4, width=5"),
        (raw.unprocess_srgb, (torch.zeros(4, 4, 3),), ValueError, r"images .* got \(4, 4, 3\)"),
        (raw.unprocess_srgb, (torch.zeros(3, 4, 4), "rggb"), ValueError, "got 'rggb'"),
        (raw.unprocess_srgb, (torch.zeros(3, 4, 4).long(),), TypeError, "got torch.int64"),
        (raw.process_raw, (torch.zeros(4, 2, 2), None), TypeError, "cameras .* got NoneType"),
        (raw.process_raw, (torch.zeros(4, 2, 2), CAMERA[::-1]), ValueError, r"color_matrix .* got \(3,\)"),
        (raw.process_raw, (torch.zeros(4, 2, 2), (torch.eye(3), torch.ones(2, 3))), ValueError, "gains must broadcast"),
    ],
)
def test_invalid_argument_is_named(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)
