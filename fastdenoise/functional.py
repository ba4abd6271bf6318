"""The ops as functions. By convention: `import fastdenoise.functional as FD`."""

from fastdenoise.noise import bernoulli_noise, gaussian_noise, impulse_noise, poisson_gaussian_noise, sensor_noise
from fastdenoise.norm import switch_norm
from fastdenoise.ohem import hardest_crops, ohem_cross_entropy, ohem_loss, patch_loss, patch_ohem_loss, select_hard_rois

__all__ = [
    "bernoulli_noise",
    "gaussian_noise",
    "hardest_crops",
    "impulse_noise",
    "ohem_cross_entropy",
    "ohem_loss",
    "patch_loss",
    "patch_ohem_loss",
    "poisson_gaussian_noise",
    "select_hard_rois",
    "sensor_noise",
    "switch_norm",
]
