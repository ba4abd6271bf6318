"""What `denoise` promises with default settings, on generated images whose clean version is known."""

import numpy as np
import pytest
import scipy.ndimage
import skimage.data
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from fastdenoise import denoise, load_model

SIDE = 160
ROWS, COLUMNS = np.mgrid[:SIDE, :SIDE]
WAVES = 0.5 + 0.5 * np.sin(COLUMNS / 20) * np.cos(ROWS / 25)
MODEL = load_model()


def crop_photo(photo, rng, blur=0.7):
    top, left = rng.integers(0, np.array(photo.shape[:2]) - SIDE)
    # The blur removes the photo's own noise, which would count as signal.
    return scipy.ndimage.gaussian_filter(photo[top : top + SIDE, left : left + SIDE] / 255, blur)


def draw_text(rng):
    page, size = Image.new("L", (SIDE, SIDE), 230), int(rng.integers(9, 24))
    for top in range(0, SIDE, size + 3):
        ImageDraw.Draw(page).text((0, top), "".join(rng.choice(list("abcdefgh KLMN 0123"), 40)), 30, font_size=size)
    return np.array(page) / 255


def draw_lines(rng):
    page = Image.new("L", (SIDE, SIDE), 240)
    for points in rng.integers(0, SIDE, (int(rng.integers(10, 120)), 4)):
        ImageDraw.Draw(page).line(points.tolist(), 20)
    return np.array(page) / 255


def sample_mosaic(rng):
    return (
        crop_photo(skimage.data.coffee()[..., 0], rng, blur=1.4) * np.array([[0.5, 1], [1, 0.7]])[ROWS % 2, COLUMNS % 2]
    )


SCENES = {
    "waves": lambda rng: WAVES,
    "ramp": lambda rng: (ROWS + 2 * COLUMNS) / (3 * SIDE),
    "squares": lambda rng: np.kron(rng.random((8, 8)), np.ones((SIDE // 8,) * 2)),
    "stars": lambda rng: 0.05 + 3 * scipy.ndimage.gaussian_filter(1.0 * (rng.random(WAVES.shape) < 0.003), 0.7),
    "grating": lambda rng: 0.5 + 0.2 * np.sin(COLUMNS * rng.uniform(0.5, 2.5) + ROWS * rng.uniform(0, 2)),
    "strokes": lambda rng: 0.9 - 0.8 * scipy.ndimage.binary_dilation(rng.random(WAVES.shape) < 0.01, np.eye(9)),
    "portrait": lambda rng: crop_photo(skimage.data.astronaut()[..., 1], rng),
    "grass": lambda rng: crop_photo(skimage.data.grass(), rng),
    "gravel": lambda rng: crop_photo(skimage.data.gravel(), rng, blur=0.4),
    "bricks": lambda rng: crop_photo(skimage.data.brick(), rng, blur=0.5),
    "text": draw_text,
    "lines": draw_lines,
    "mosaic": sample_mosaic,
    "chirp": lambda rng: 0.5 + 0.3 * np.cos((ROWS**2 + COLUMNS**2) * rng.uniform(0.002, 0.009)),
    "modules": lambda rng: 0.1 + 0.8 * np.kron(rng.integers(0, 2, (SIDE // 4,) * 2), np.ones((4, 4))),
    "terrain": lambda rng: 0.5 + rng.normal(0, 0.15 / SIDE, WAVES.shape).cumsum(0).cumsum(1).clip(-0.4, 0.4),
    "decades": lambda rng: 1000 ** (WAVES - 1),
}
NOISES = {
    "white": lambda rng, clean, sigma: rng.normal(0, sigma, clean.shape),
    "shot": lambda rng, clean, sigma: rng.poisson(clean / (2 * sigma**2)) * 2 * sigma**2 - clean,
    "correlated": lambda rng, clean, sigma: scipy.ndimage.gaussian_filter(rng.normal(0, 2.5 * sigma, clean.shape), 0.7),
    "heavy-tailed": lambda rng, clean, sigma: rng.standard_t(4, clean.shape) * sigma,
    "uneven": lambda rng, clean, sigma: rng.normal(0, sigma * 10 ** (COLUMNS / SIDE - 0.5)),
    "speckle": lambda rng, clean, sigma: clean * rng.normal(0, 2 * sigma, clean.shape),
    "rows": lambda rng, clean, sigma: rng.normal(0, sigma, clean.shape) + rng.normal(0, sigma / 2, (SIDE, 1)),
    "impulses": lambda rng, clean, sigma: (
        sigma * (rng.normal(size=clean.shape) + 20 * (rng.random(clean.shape) < 0.002))
    ),
}
RANGES = [("f4", 1, 0), ("f4", 1e-6, -1e-6), ("f8", 300, 1e9), ("u1", 150, 50), ("u2", 4000, 20000), ("i2", 9000, -900)]


def compute_rmse(image, clean):
    return np.sqrt(np.mean((image.astype(float) - clean) ** 2))


def compute_gain_db(noisy, clean, region=...):
    return 20 * np.log10(
        compute_rmse(noisy[region], clean[region]) / compute_rmse(denoise(noisy, MODEL)[region], clean[region])
    )


def add_noise(clean, sigma=0.03):
    return np.random.default_rng(0).normal(clean, sigma)


def create_pair(scene, noise, sigma, value_range, channel_gains, seed):
    rng, (dtype, gain, offset) = np.random.default_rng(seed), value_range
    plane = SCENES[scene](rng)
    clean = np.stack([plane * factor for factor in channel_gains], -1)
    noisy = np.stack([factor * (plane + NOISES[noise](rng, plane, sigma)) for factor in channel_gains], -1)
    clean, noisy = clean * gain + offset, noisy * gain + offset
    if np.dtype(dtype).kind != "f":
        noisy = noisy.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return noisy.astype(dtype), clean


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.sampled_from(list(SCENES)),
    st.sampled_from(list(NOISES)),
    st.sampled_from([0.001, 0.003, 0.01, 0.03, 0.1]),
    st.sampled_from(RANGES),
    st.sampled_from([(1,), (1, 1, 1), (0, 1, 0), (1, 0.2, 0.7)]),
    st.integers(0, 99),
)
@example("modules", "correlated", 0.001, RANGES[4], (1, 1, 1), 269)  # cells that an edge halves
@example("strokes", "uneven", 0.003, RANGES[3], (1,), 311)  # an edge in most cells
@example("lines", "correlated", 0.001, RANGES[2], (1, 0.2, 0.7), 113)
@example("lines", "rows", 0.001, RANGES[3], (1, 1, 1), 385)  # drawings with noise below one step
@example("stars", "uneven", 0.001, RANGES[3], (1,), 173)
def test_no_image_loses_over_a_fifth_of_a_decibel(scene, noise, sigma, value_range, channel_gains, seed):
    assert compute_gain_db(*create_pair(scene, noise, sigma, value_range, channel_gains, seed)) > -0.2


@pytest.mark.parametrize(("gain", "offset"), [(1e-12, 0), (255, -3), (7.3, 1e6), (1e30, 1e30)])
def test_result_follows_gain_and_offset(gain, offset):
    noisy = add_noise(skimage.data.astronaut()[:SIDE, 150 : 150 + SIDE] / 255)
    expected = denoise(noisy, MODEL)
    assert compute_rmse(expected, noisy) > 0.02
    np.testing.assert_allclose((denoise(gain * noisy + offset, MODEL) - offset) / gain, expected, atol=1e-4)


@pytest.mark.parametrize("value", [-9999, 5000, np.nan])
@pytest.mark.parametrize(
    "region", [np.s_[:50, :50], np.s_[:, :4], np.s_[:60:9, ::13]], ids=["area", "border", "pixels"]
)
def test_extreme_values_stay_and_do_not_affect_the_rest(value, region):
    noisy, is_other = add_noise(WAVES), np.ones(WAVES.shape, bool)
    expected = denoise(noisy, MODEL)
    noisy[region], is_other[region] = value, False
    result = denoise(noisy, MODEL)
    np.testing.assert_allclose(result[region], value, rtol=1e-5)
    assert compute_rmse(result[is_other], expected[is_other]) < 0.003  # a tenth of the noise


def test_channels_with_different_levels_are_all_denoised_and_an_empty_one_stays_empty():
    clean = WAVES[..., None] * [1000, 0, 1]
    result = denoise(add_noise(clean, [30, 0, 0.03]), MODEL)
    assert (np.sqrt(np.mean((result - clean) ** 2, (0, 1))) <= [10, 0, 0.01]).all()


def test_gray_stored_as_rgb_stays_gray():
    result = denoise(np.repeat(add_noise(WAVES)[..., None], 3, 2), MODEL)
    assert compute_rmse(result[..., 0], WAVES) < 0.01
    assert np.ptp(result, axis=2).max() == 0


def test_a_lawn_under_a_clean_sky_is_not_taken_for_noise():
    rng = np.random.default_rng(0)
    lawn = 0.35 + scipy.ndimage.gaussian_filter(rng.normal(0, 0.15, (2 * SIDE, 2 * SIDE)), 0.6)
    clean = np.concatenate([np.tile(0.55 + 0.4 * WAVES, (1, 2)), lawn])
    noisy = clean + NOISES["correlated"](rng, clean, 0.004)
    blur = torch.nn.AvgPool2d(5, 1, 2, count_include_pad=False)
    assert compute_gain_db(noisy, clean) > -0.2
    assert compute_rmse(denoise(noisy, blur), clean) < compute_rmse(denoise(noisy, blur, check=False), clean) / 4


def test_noise_level_may_vary_across_the_image():
    clean = 0.2 * WAVES
    noisy = add_noise(clean, 0.01 * 10 ** (COLUMNS / SIDE))
    assert compute_gain_db(noisy, clean, np.s_[:, :40]) > 3
    assert compute_gain_db(noisy, clean, np.s_[:, -40:]) > 8


@pytest.mark.parametrize("rate", [0.1, 0.45, 3.3])
def test_rounding_keeps_the_local_mean_of_photon_counts(rate):
    counts = np.random.default_rng(0).poisson(rate * (0.3 + 1.4 * WAVES)).astype(np.uint16)
    result = denoise(counts, MODEL)
    assert (result != counts).any()
    for half in np.s_[: SIDE // 2], np.s_[SIDE // 2 :]:
        assert int(result[half].sum()) == pytest.approx(int(counts[half].sum()), rel=0.02)


def test_a_page_full_of_text_is_denoised():
    clean = np.tile(draw_text(np.random.default_rng(0)), (2, 2))
    assert compute_gain_db(add_noise(clean, 0.04), clean) > 2.5


@pytest.mark.parametrize(("width", "peak_sigmas"), [(0.4, 12), (0.7, 7), (1.1, 5)])
def test_stars_keep_their_flux(width, peak_sigmas):
    down, across = ROWS % 27 - 13, COLUMNS % 23 - 11.3
    stars = peak_sigmas * np.exp(-(down**2 + across**2) / (2 * width**2))
    noisy, is_aperture = add_noise(stars, 1), (abs(down) < 4) & (abs(across) < 4)
    assert denoise(noisy, MODEL)[is_aperture].sum() > 0.85 * noisy[is_aperture].sum()
    assert compute_gain_db(noisy, stars) > 10


def test_sparse_photon_counts_keep_their_exact_total():
    counts = np.random.default_rng(0).poisson(0.1 + WAVES[:150, :133]).astype(np.uint16)
    result = denoise(counts, MODEL)
    assert compute_rmse(result, 0.1 + WAVES[:150, :133]) < 0.7 * compute_rmse(counts, 0.1 + WAVES[:150, :133])
    assert int(result.sum()) == int(counts.sum())


def test_tiles_give_the_result_of_the_whole_image():
    rows, columns = np.mgrid[:600, :70]
    clean = 10 * 1000 ** (rows / 600) + 300 * (rows % 50 + columns % 30 == 0)
    noisy = np.random.default_rng(0).poisson(clean).astype(float)
    noisy[300:310, 20:30], noisy[222, 40] = np.nan, 1e6
    for image in noisy, noisy.T:
        whole = denoise(image, MODEL)
        assert np.nanstd(whole - image) > 10
        np.testing.assert_allclose(
            denoise(np.tile(image, (3, 1)), MODEL, tile=1), denoise(np.tile(image, (3, 1)), MODEL), atol=0.02
        )
