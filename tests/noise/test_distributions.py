"""Each sampler against scipy's distributions, with fixed seeds."""

import numpy as np
import pytest
import torch
from scipy import stats

from fastdenoise.noise import bernoulli_noise, gaussian_noise, impulse_noise, poisson_gaussian_noise, sensor_noise

SIGNIFICANCE = 1e-4
# The outermost bins lie beyond 4 sigma.
QUANTILES = np.concatenate([[1e-5, 1e-4, 1e-3], np.linspace(0.01, 0.99, 99), [1 - 1e-3, 1 - 1e-4, 1 - 1e-5]])


def filled(backend, value, dtype=torch.float32):
    count = 2**15 if backend.interpreted else 2**21 if backend.name != "reference" and not backend.emulated else 2**19
    return torch.full((count,), value, dtype=dtype, device=backend.device)


def p_value(values, distribution, spacing=None):
    """The least p-value of chi-square, Kolmogorov-Smirnov and the tails. `spacing` is that of a lattice."""
    values = np.sort(values.cpu().numpy().ravel()).astype(np.float64)
    assert np.isfinite(values[[0, -1]]).all()

    def cut_at(quantiles):
        edges = distribution.ppf(quantiles)
        return np.unique(edges if spacing is None else (edges // spacing + 0.5) * spacing)

    edges = cut_at(QUANTILES)
    below = distribution.cdf(edges)
    edges = edges[np.minimum(below, 1 - below) * values.size > 5]
    observed = np.diff(np.searchsorted(values, edges), prepend=0, append=values.size)
    chi_square = stats.chisquare(observed, np.diff(distribution.cdf(edges), prepend=0, append=1) * values.size)
    points = cut_at(np.linspace(0.0005, 0.9995, 300))
    distance = np.abs(np.searchsorted(values, points) / values.size - distribution.cdf(points)).max()
    # Among a hundred bins, chi-square would overlook the outermost two.
    tails = [(observed[0], distribution.cdf(edges[0])), (observed[-1], distribution.sf(edges[-1]))]
    tail_p_values = [stats.binomtest(hits, values.size, probability).pvalue for hits, probability in tails]
    return min(chi_square.pvalue, *tail_p_values, stats.kstwobign.sf(distance * values.size**0.5))


def is_plausible(hits, trials, probability):
    return stats.binomtest(int(hits), trials, probability).pvalue > SIGNIFICANCE


def test_gaussian(backend):
    assert p_value(gaussian_noise(filled(backend, 3.0), 2.0, seed=1), stats.norm(3, 2)) > SIGNIFICANCE


# The sampler switches from inversion to rejection at 10; near 14 the published hat is too low.
@pytest.mark.parametrize("rate", [0.01, 0.5, 4, 9.999, 10, 14.05, 30, 150, 3000, 1e5, 1e7])
def test_poisson(backend, rate):
    if backend.interpreted and rate not in (0.01, 9.999, 10, 1e7):
        pytest.skip("the interpreter is slow, and test_stream.py ties it to the other backends")
    counts = poisson_gaussian_noise(filled(backend, rate), 1.0, 0.0, seed=2)
    assert torch.equal(counts, counts.floor())
    assert p_value(counts, stats.poisson(rate), spacing=1) > SIGNIFICANCE


@pytest.mark.parametrize(
    ("dtype", "rate", "spacing"),
    [(torch.float32, 1e9, 64), (torch.float64, 1e9, 1), (torch.float64, 3, 1), (torch.float64, 12, 1)],
)
def test_poisson_at_the_limits_of_precision(backend, dtype, rate, spacing):
    counts = poisson_gaussian_noise(filled(backend, rate, dtype), 1.0, 0.0, seed=3)
    assert p_value(counts, stats.poisson(rate), spacing) > SIGNIFICANCE
    assert spacing > 1 or rate < 100 or is_plausible((counts % 2).sum(), counts.numel(), 0.5)


@pytest.mark.parametrize("rate", [30, 3000])
def test_a_rounded_gaussian_is_caught(rate):
    impostor = (rate + rate**0.5 * torch.randn(2**21)).round()
    assert p_value(impostor, stats.poisson(rate), spacing=1) < SIGNIFICANCE


def test_a_slightly_wrong_normal_is_caught():
    assert p_value(torch.randn(2**21) * 1.01, stats.norm()) < SIGNIFICANCE
    assert p_value(torch.randn(2**21).clamp(-4, 4), stats.norm()) < SIGNIFICANCE


def test_rates_that_differ_from_pixel_to_pixel(backend):
    rates = [0.3, 7, 11, 2, 500, 25, 9]
    x = filled(backend, 0)
    for offset, rate in enumerate(rates):
        x[offset :: len(rates)] = rate / 4
    counts = poisson_gaussian_noise(x, 0.25, 0.0, seed=4) * 4
    for offset, rate in enumerate(rates):
        assert p_value(counts[offset :: len(rates)], stats.poisson(rate), spacing=1) > SIGNIFICANCE


@pytest.mark.parametrize("rate", [None, 1e-6, 9.5, 40, 1e6])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_far_tails(device, rate):
    x = torch.full((), float(rate or 0), device=device).expand(2**25)
    y = poisson_gaussian_noise(x, 1.0, 0.0, seed=5) if rate else gaussian_noise(x, 1.0, seed=5)
    distribution = stats.poisson(rate) if rate else stats.norm()
    for tail in stats.norm.sf([4, 4.5, 5, 6.5]):
        low, high = distribution.ppf(tail), distribution.isf(tail)
        assert is_plausible((y > high).count_nonzero(), y.numel(), distribution.sf(high))
        assert is_plausible((y < low).count_nonzero(), y.numel(), distribution.cdf(low - bool(rate)))


@pytest.mark.parametrize(("x", "exact", "variance"), [(-2.0, True, 0.25), (-2.0, False, 0.25), (3.0, False, 1.75)])
def test_normal_forms_of_shot_and_read_noise(backend, x, exact, variance):
    y = poisson_gaussian_noise(filled(backend, x), 0.5, 0.25, exact=exact, seed=6)
    assert p_value(y, stats.norm(x, variance**0.5)) > SIGNIFICANCE


def test_shot_and_read_noise_are_independent(backend):
    counts = np.arange(40)
    parts = [stats.Normal(mu=0.5 * count, sigma=0.1) for count in counts]
    mixture = stats.Mixture(parts, weights=stats.poisson.pmf(counts, 3))
    y = poisson_gaussian_noise(filled(backend, 1.5), 0.5, 0.01, seed=7)
    assert stats.kstest(y[:50_000].cpu().double().numpy(), mixture.cdf).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(("x", "shot"), [(0.0, 0.1), (-1.5, 0.1), (0.7, 0.0), (1e30, 1e-30), (float("inf"), 0.1)])
def test_without_shot_noise_the_signal_comes_back(backend, x, shot):
    x = filled(backend, x)[:1024]
    assert torch.equal(poisson_gaussian_noise(x, shot, 0.0), x)


def test_every_magnitude_of_rate_ends_near_its_mean(backend):
    x = torch.logspace(-44, 38, 1024, dtype=torch.float64).float().to(backend.device)
    assert ((poisson_gaussian_noise(x, 1.0, 0.0, seed=8) - x).abs() <= 7 * x.sqrt() + 1e-6 * x + 1).all()


@pytest.mark.parametrize("shape", [-1.0, -0.24, 0.0, 1e-6, 0.2])
def test_tukey_lambda(backend, shape):
    y = sensor_noise(filled(backend, 0), 0.0, 2.0, shape, seed=9)
    assert p_value(y, stats.tukeylambda(round(shape, 4), scale=2)) > SIGNIFICANCE


def test_the_sensors_shot_and_quantization_noise(backend):
    y = sensor_noise(filled(backend, 12), 1.0, quant_step=0.5, seed=10)
    assert p_value(y.round(), stats.poisson(12), spacing=1) > SIGNIFICANCE
    assert p_value(y - y.round(), stats.uniform(-0.25, 0.5)) > SIGNIFICANCE


@pytest.mark.parametrize("planes", [1, 2])
def test_row_noise(backend, planes):
    x = torch.zeros(8, 4, 256, 5, device=backend.device)
    y = sensor_noise(x, 0.0, row_sigma=2.0, planes_per_row=planes, seed=11)
    rows = y[:, ::planes, :, :1]
    assert torch.equal(y, rows.repeat_interleave(planes, 1).expand_as(y))
    assert rows.unique().numel() > 0.99 * rows.numel()
    assert p_value(rows, stats.norm(0, 2)) > SIGNIFICANCE


@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
def test_bernoulli_drops_whole_pixels(backend, p):
    x = torch.rand(2, 3, 150, 151, device=backend.device) - 0.5
    x[:, :, 0] = 0
    y, kept = bernoulli_noise(x, p, return_mask=True, draws=2, seed=12)
    assert (kept.shape, kept.dtype) == ((2, 2, 1, 150, 151), torch.bool)
    assert torch.equal(y, x * kept)
    assert is_plausible((~kept).sum(), kept.numel(), p)


def test_impulses_are_whole_pixels_of_independent_colors(backend):
    y = impulse_noise(torch.full((2, 3, 150, 151), 2.0, device=backend.device), 0.7, seed=13)
    replaced = y[:, 0] != 2
    assert torch.equal(y != 2, replaced[:, None].expand_as(y))
    assert is_plausible(replaced.sum(), replaced.numel(), 0.7)
    colors = y.transpose(0, 1)[:, replaced]
    assert p_value(colors, stats.uniform()) > SIGNIFICANCE
    assert torch.corrcoef(colors).triu(1).abs().max() < 4.5 / colors.shape[1] ** 0.5


def test_each_image_and_channel_gets_its_own_level(backend):
    shot = torch.tensor([0.002, 0.05], device=backend.device).view(2, 1, 1, 1)
    read_var = torch.tensor([0.0, 0.01, 0.1], device=backend.device).view(3, 1, 1)
    y = poisson_gaussian_noise(torch.full((2, 3, 128, 128), 0.5, device=backend.device), shot, read_var, seed=14)
    ratio = (y - 0.5).square().mean((2, 3), keepdim=True) / (shot * 0.5 + read_var)
    assert (ratio - 1).abs().max() < 4.5 * (2.1 / 128**2) ** 0.5
