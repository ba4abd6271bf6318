"""Raw sensor data: Bayer packing, unprocessing of sRGB images, and noise calibration."""

from fastdenoise.raw.bayer import BAYER_PATTERNS, pack_bayer, unpack_bayer
from fastdenoise.raw.calibration import NoiseLevels, estimate_noise_levels
from fastdenoise.raw.unprocessing import CameraParameters, process_raw, unprocess_srgb

__all__ = [
    "BAYER_PATTERNS",
    "CameraParameters",
    "NoiseLevels",
    "estimate_noise_levels",
    "pack_bayer",
    "process_raw",
    "unpack_bayer",
    "unprocess_srgb",
]
