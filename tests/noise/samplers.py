"""Each noise model behind one signature, for tests of what they have in common."""

from fastdenoise import noise

# A name maps to a function of x, one level in [0, 1] and the shared options.
SAMPLERS = {
    "gaussian": noise.gaussian_noise,
    "heteroscedastic": lambda x, level, **options: noise.poisson_gaussian_noise(x, level, 0.01, exact=False, **options),
    "poisson": lambda x, level, **options: noise.poisson_gaussian_noise(x, level, 0.01, **options),
    "sensor": lambda x, level, **options: noise.sensor_noise(x, level, 0.05, -0.1, 0.05, 0.02, **options),
    "bernoulli": noise.bernoulli_noise,
    "impulse": noise.impulse_noise,
}
DIFFERENTIABLE = ["gaussian", "heteroscedastic", "poisson"]


def agrees(ours, expected, tolerance=1e-5, flips=0.0):
    """Equal up to rounding, apart from a fraction `flips` of Poisson acceptances that rounding turned."""
    ours, expected = ours.detach().cpu().double(), expected.detach().cpu().double()
    close = (ours - expected).abs() <= tolerance * (1 + expected.abs())
    return ours.shape == expected.shape and ours.isfinite().all() and (~close).sum() <= flips * close.numel()
