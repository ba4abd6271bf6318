"""Inference: value ranges, normalization, tiling and mosaics around a denoising network."""
