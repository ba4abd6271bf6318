"""The mixture of scenes and noise on which the built-in model is trained."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastdenoise.data.loading import Pair
from fastdenoise.data.synthetic import cameras, detectors
from fastdenoise.data.synthetic.parameters import ParameterSampler
from fastdenoise.data.synthetic.pool import ScenePool, SceneWeights
from fastdenoise.data.synthetic.storage import quantize_to_8_bits
from fastdenoise.devices import use_full_precision


class Source(NamedTuple):
    capture: Callable[[Tensor], Pair]
    images_per_16: int
    scene_weights: SceneWeights
    unscaled_ratio: float


# At full resolution, cameras show little detail the size of one pixel.
_PHOTO_SCENES = SceneWeights(leaves=0.8, textures=0.07, specimens=0.02, graphics=0.04, documents=0.03, patterns=0.04)
SOURCES = {
    "processed": Source(cameras.generate_processed_photo_pair, 6, _PHOTO_SCENES, 0.12),
    "developed": Source(cameras.generate_developed_raw_pair, 2, _PHOTO_SCENES, 0.08),
    "additive": Source(
        detectors.generate_additive_noise_pair, 3, SceneWeights(0.46, 0.08, 0.04, 0.12, 0.18, 0.12), 0.6
    ),
    "microscope": Source(detectors.generate_microscope_pair, 3, SceneWeights(0.14, 0.02, 0.8, 0, 0, 0.04), 0.6),
    "clean": Source(detectors.generate_clean_pair, 2, SceneWeights(0.28, 0.32, 0.02, 0.16, 0.1, 0.12), 0.7),
}


def _add_borders(noisy: Tensor, clean: Tensor) -> Pair:
    """Gives a few images a constant border, which says nothing about their noise."""
    sampler = ParameterSampler.for_batch(noisy)
    position = torch.linspace(0, 1, noisy.shape[-1], device=noisy.device)
    width = sampler.uniform(0, 0.5) * sampler.bernoulli(0.06)
    is_border = torch.where(sampler.bernoulli(0.5), position, position[:, None]) < width
    shade = quantize_to_8_bits(sampler.uniform(-1, 2)) * torch.where(sampler.bernoulli(0.2), 100, 1)
    return torch.where(is_border, shade, noisy), torch.where(is_border, shade, clean)


def generate_source_pairs(pool: ScenePool, source: Source, count: int) -> Pair:
    with use_full_precision(pool.images.device):
        return _add_borders(*source.capture(pool.sample_collages(count, source.scene_weights, source.unscaled_ratio)))


def generate_pairs(pool: ScenePool, count: int) -> Pair:
    """`count` is a multiple of 16."""
    pairs = [generate_source_pairs(pool, source, source.images_per_16 * count // 16) for source in SOURCES.values()]
    noisy, clean = zip(*pairs, strict=True)
    return torch.cat(noisy), torch.cat(clean)
