"""Fused convolutions for the package's own U-Nets."""

from fastdenoise.conv.modules import Conv3x3
from fastdenoise.conv.ops import conv3x3, conv3x3_glu, downsample, upsample
from fastdenoise.conv.reference import pixel_shuffle, pixel_unshuffle

__all__ = ["Conv3x3", "conv3x3", "conv3x3_glu", "downsample", "pixel_shuffle", "pixel_unshuffle", "upsample"]
