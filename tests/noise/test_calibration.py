"""`estimate_noise_levels` on frames from NumPy's samplers."""

import functools

import numpy as np
import pytest
import torch
from skimage import data

from fastdenoise.raw import estimate_noise_levels, unprocess_srgb

pytestmark = pytest.mark.filterwarnings("error")
RAMP = torch.linspace(0, 0.9, 192).expand(4, 192, 192)


@functools.cache
def get_scene(name):
    generator = torch.Generator().manual_seed(0)
    if name == "photo":
        return unprocess_srgb(torch.from_numpy(data.astronaut()).movedim(2, 0), generator=generator)[0]
    return {"ramp": RAMP, "random": torch.rand(4, 192, 192, generator=generator).square(), "gray": RAMP[:1].tile(2, 2)}[
        name
    ]


def capture_frames(scene, frame_count, shot=4e-3, read_var=1e-4):
    generator, shape = np.random.default_rng(0), (frame_count, *scene.shape)
    signal = shot * generator.poisson(scene.numpy() / shot, shape) if shot else scene.numpy()
    return torch.from_numpy(signal + generator.normal(0, read_var**0.5, shape))


@pytest.mark.parametrize("scene", ["ramp", "photo", "random"])
@pytest.mark.parametrize(("shot", "read_var"), [(1e-2, 2e-4), (1e-3, 1e-5), (1e-3, 1e-3)])
def test_four_frames(scene, shot, read_var):
    levels = estimate_noise_levels(capture_frames(get_scene(scene), 4, shot, read_var))
    assert levels.shot == pytest.approx(shot, rel=0.05)
    assert levels.read_var == pytest.approx(read_var, rel=0.1)


@pytest.mark.parametrize("scene", ["ramp", "photo", "gray"])
@pytest.mark.parametrize("frame_count", [1, 2])
def test_one_or_two_frames(scene, frame_count):
    levels = estimate_noise_levels(capture_frames(get_scene(scene), frame_count))
    assert levels == pytest.approx((4e-3, 1e-4), rel=0.2)


@pytest.mark.parametrize("frame_count", [1, 4])
def test_stored_integers_with_black_level_saturation_and_stuck_pixels(frame_count):
    stored = (capture_frames(1.5 * RAMP, frame_count) * 3839 + 256).round().clamp(0, 4095)
    stored[..., 5::41, 7::37] = 4095
    levels = estimate_noise_levels(stored.to(torch.uint16), black_level=256, white_level=4095)
    assert levels == pytest.approx((4e-3, 1e-4), rel=0.15 if frame_count == 1 else 0.05)


def test_frames_that_are_clipped_at_black():
    levels = estimate_noise_levels(capture_frames(RAMP, 4, 2e-3, 4e-4).clamp(0, 1))
    assert levels == pytest.approx((2e-3, 4e-4), rel=0.05)


def test_gaussian_noise_has_no_shot_noise_and_the_input_is_unchanged():
    frames = capture_frames(RAMP, 3, 0, 1e-3).float()
    original, (shot, read_var) = frames.clone(), estimate_noise_levels(frames, white_level=2.0)
    assert 0 <= shot < 1e-5
    assert read_var == pytest.approx(1e-3 / 4, rel=0.02)
    assert torch.equal(frames, original)


def test_imprecise_estimate_warns():
    with pytest.warns(UserWarning, match=r"imprecise: .* read_var=\S+ ± "):
        estimate_noise_levels(capture_frames(0.4 + RAMP / 2, 2, 1e-2, 1e-6))


@pytest.mark.parametrize("frame_count", [1, 2, 4])
@pytest.mark.parametrize("value", [0.0, 0.5])
def test_uniform_scene_is_an_error(frame_count, value):
    with pytest.raises(ValueError, match=r"range of brightness .* got local means from"):
        estimate_noise_levels(capture_frames(torch.full((4, 96, 96), value), frame_count))


@pytest.mark.parametrize(
    ("create_frames", "message"),
    [
        (lambda: torch.full((4, 1, 32, 32), 0.25), "range of brightness, got the constant 0.25"),
        (lambda: RAMP.expand(2, -1, -1, -1), "must contain noise"),
        (lambda: capture_frames(RAMP, 4) + 0.2, "black_level=0"),
        (lambda: capture_frames(RAMP, 2) * torch.tensor([1, 1.1]).view(2, 1, 1, 1), "the exposure changed"),
        (lambda: capture_frames(RAMP, 1)[0], r"shape \(K, C, H, W\) .* got \(4, 192, 192\)"),
        (lambda: torch.zeros(0, 4, 32, 32), r"got \(0, 4, 32, 32\)"),
        (lambda: torch.rand(1, 1, 16, 16), "3 or more brightness bins"),
        (lambda: torch.rand(1, 1, 32, 32).round(), "unclipped regions"),
        (lambda: torch.full((1, 1, 16, 16), torch.nan), "256 values that are NaN"),
    ],
)
def test_unusable_frames_are_an_error(create_frames, message):
    with pytest.raises(ValueError, match=message):
        estimate_noise_levels(create_frames())


def test_white_level_must_be_above_black_level():
    with pytest.raises(ValueError, match=r"got 1\.0 and 512"):
        estimate_noise_levels(RAMP[None], black_level=512)
