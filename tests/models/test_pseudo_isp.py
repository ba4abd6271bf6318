import functools
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastdenoise import PseudoISP, fit_pseudo_isp, load_model, save_model
from tests.recipes.support import held_out_photo, quiet, write_png
from tests.recipes.test_adaptation import with_correlated_noise

RAMP = torch.linspace(0.1, 0.8, 256).expand(3, 256, 256)


@functools.cache
def fitted():
    """To an estimate that has lost only half of the noise."""
    noisy = with_correlated_noise(RAMP)
    return fit_pseudo_isp(noisy, (noisy + RAMP) / 2, quiet())


def correlation(first, second):
    return torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1].item()


def test_the_noise_has_the_photos_level_grain_and_color_although_the_estimate_is_weak():
    true, made = with_correlated_noise(RAMP, seed=1) - RAMP, fitted().noise(RAMP.expand(8, -1, -1, -1)).transpose(0, 1)
    for part in slice(0, 64), slice(192, 256):
        assert made[..., part].std().item() == pytest.approx(true[..., part].std().item(), rel=0.15)
    for lag in 1, 2, 3:
        across = [correlation(noise[..., lag:], noise[..., :-lag]) for noise in (made, true)]
        assert across[0] == pytest.approx(across[1], abs=0.08)
    assert correlation(made[0], made[1]) == pytest.approx(correlation(true[0], true[1]), abs=0.08)


def test_every_image_and_call_gets_a_fresh_draw():
    first, second = fitted().noise(RAMP.expand(2, -1, -1, -1))
    assert abs(correlation(first, second)) < 0.05
    assert abs(correlation(first, fitted().noise(RAMP))) < 0.05


@given(
    st.sampled_from([(), (0,), (2,), (2, 1)]),
    st.sampled_from([1, 3]),
    st.integers(1, 45),
    st.integers(1, 45),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
)
def test_any_size_keeps_its_form_and_passes_gradients_on(batch, channels, height, width, dtype):
    clean = torch.rand(*batch, channels, width, height, dtype=dtype).mT.requires_grad_()
    noisy = fitted()(clean)
    assert (noisy.shape, noisy.dtype) == (clean.shape, dtype)
    assert ((noisy - clean).abs() < 1).all()
    assert (torch.autograd.grad(noisy.sum(), clean)[0] == 1).all()


def test_a_saved_one_makes_the_same_noise(tmp_path):
    save_model(fitted(), tmp_path / "camera")
    draws = []
    for model in fitted(), load_model(tmp_path / "camera"):
        torch.manual_seed(1)
        draws.append(model(held_out_photo()))
    torch.testing.assert_close(*draws)


def test_draws_are_independent_and_share_the_gain_of_their_image():
    first, second = fitted().noise(RAMP[:, :128].expand(6, -1, -1, -1), draws=2)
    assert abs(correlation(first, second)) < 0.02
    deviations = torch.stack([first, second]).std((2, 3, 4))
    assert (deviations[0] / deviations[1] - 1).abs().max() < 0.04 < deviations[0].max() / deviations[0].min() - 1


def test_draws_are_saved_with_the_model(tmp_path):
    save_model(fit_pseudo_isp(RAMP[:, :32, :32], training=quiet(1), draws=3), tmp_path / "camera")
    camera, clean = load_model(tmp_path / "camera"), torch.rand(2, 1, 5, 7)
    assert (camera(clean).shape, camera(clean, draws=1).shape) == ((3, 2, 1, 5, 7), clean.shape)
    assert camera(clean[:0]).shape == (3, 0, 1, 5, 7)


def test_texture_in_the_flattest_regions_is_not_taken_for_noise():
    clean = held_out_photo()[:, 20:148, 40:168]  # fur
    noisy = clean + 0.04 * torch.randn(clean.shape)
    calibrated, uncalibrated = (
        fit_pseudo_isp(noisy, training=quiet(20), calibrate=calibrate).noise(clean.expand(8, -1, -1, -1)).std()
        for calibrate in (True, False)
    )
    assert calibrated.item() == pytest.approx((noisy - clean).std().item(), rel=0.15)
    assert uncalibrated > 1.25 * (noisy - clean).std()


def test_each_photo_contributes_the_level_of_its_brightness():
    cleans = [torch.full((3, 96, 96), 0.15), torch.full((3, 80, 112), 0.7)]
    photos = list(map(with_correlated_noise, cleans))
    camera = fit_pseudo_isp(photos, cleans, quiet())
    for clean, photo in zip(cleans, photos, strict=True):
        actual = camera.noise(clean.expand(8, -1, -1, -1)).std().item()
        assert actual == pytest.approx((photo - clean).std().item(), rel=0.15)


def test_directory_and_file_give_the_model_of_their_pixels(tmp_path):
    photos = [(with_correlated_noise(RAMP[:, :40, ::step]).clamp(0, 1) * 255).round().byte() for step in (5, 7)]
    for index, photo in enumerate(photos):
        write_png(tmp_path / f"{index}.png", photo / 255)
    for sources, tensors in (tmp_path, photos), (tmp_path / "0.png", photos[0]):
        first, second = (fit_pseudo_isp(noisy, training=quiet(1)).shaping for noisy in (sources, tensors))
        torch.testing.assert_close(first, second, atol=1e-3, rtol=0)


def test_photos_with_different_levels_warn():
    clean = torch.full((3, 64, 64), 0.5)
    photos = [clean + gain * (with_correlated_noise(clean) - clean) for gain in (0.2, 1)]
    with pytest.warns(UserWarning, match="one for each camera and ISO"):
        fit_pseudo_isp(photos, training=quiet(5))


def test_a_photo_from_which_nothing_was_removed_gives_no_noise():
    for photo in held_out_photo(), torch.ones(1, 33, 33):
        assert not fit_pseudo_isp(photo, photo, quiet(5)).noise(RAMP).any()


def test_the_papers_size_has_the_papers_layers_and_learns():
    def count(widths, taps):
        return sum(before * after * taps + after for before, after in itertools.pairwise(widths))

    noisy = with_correlated_noise(RAMP[:, :33, :35])
    untrained = PseudoISP("paper")
    expected = count([3, *[128] * 5, 3], 9) + count([4, *[128] * 5, 12], 9) + count([4, *[128] * 4, 4], 1)
    assert sum(parameter.numel() for parameter in untrained.parameters()) == expected
    model, pair = (
        fit_pseudo_isp(noisy, RAMP[:, :33, :35], quiet(3), size="paper"),
        (noisy[None, :, :32, :32], RAMP[None, :, :32, :32]),
    )
    assert model.to_srgb_net[-1].weight.any()
    assert model.loss(*pair).isfinite()


@pytest.mark.parametrize(
    ("noisy", "estimate", "error", "message"),
    [
        (torch.rand(3, 20, 64), None, ValueError, "sides of 32"),
        (torch.rand(3, 40, 40), torch.rand(3, 40, 41), ValueError, "the photo's shape"),
        (torch.zeros(3, 40, 40, dtype=torch.int32), None, TypeError, "noisy must be float"),
        (torch.full((3, 40, 40), torch.nan), None, ValueError, "NaN"),
        ([], None, ValueError, "at least one photo"),
        ([torch.rand(3, 40, 40), torch.rand(2, 40, 40)], None, ValueError, r"noisy\[1\] must be"),
        (torch.rand(2, 3, 40, 40), [torch.rand(3, 40, 40)], ValueError, "same length, got 2 and 1"),
        ("photos", torch.rand(3, 40, 40), TypeError, "got str and Tensor"),
    ],
)
def test_bad_photos_are_named(noisy, estimate, error, message):
    with pytest.raises(error, match=message):
        fit_pseudo_isp(noisy, estimate)
