"""Signal-dependent noise, sampled in one pass."""

from fastdenoise.noise.modules import BernoulliNoise, GaussianNoise, ImpulseNoise, PoissonGaussianNoise, SensorNoise
from fastdenoise.noise.ops import (
    bernoulli_noise,
    gaussian_noise,
    impulse_noise,
    poisson_gaussian_noise,
    sensor_noise,
)

__all__ = [
    "BernoulliNoise",
    "GaussianNoise",
    "ImpulseNoise",
    "PoissonGaussianNoise",
    "SensorNoise",
    "bernoulli_noise",
    "gaussian_noise",
    "impulse_noise",
    "poisson_gaussian_noise",
    "sensor_noise",
]
