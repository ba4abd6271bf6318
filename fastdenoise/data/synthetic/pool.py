"""A pool of synthetic scenes, generated once, and random crops of them."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdenoise.data.synthetic import graphics, scenes
from fastdenoise.data.synthetic.parameters import ParameterSampler
from fastdenoise.devices import copy_to_device, use_full_precision

_SCENE_GENERATORS = (
    scenes.generate_dead_leaves,
    scenes.generate_textures,
    scenes.generate_specimens,
    graphics.generate_graphics,
    graphics.generate_documents,
    graphics.generate_patterns,
)
_SCENES_PER_16 = 7, 2, 3, 1, 1, 2
_COLLAGE_RATIO = 0.5


class SceneWeights(NamedTuple):
    """The probability of each of `_SCENE_GENERATORS`."""

    leaves: float
    textures: float
    specimens: float
    graphics: float
    documents: float
    patterns: float


class ScenePool:
    """`count` scenes, a multiple of 16, for crops with a side of `crop`."""

    def __init__(self, count: int, crop: int, device: torch.device) -> None:
        self.crop, self.side = crop, max(crop + 48, 160)
        self.counts = torch.tensor(_SCENES_PER_16) * (count // 16)
        batch_size = 4 if device.type == "cpu" else 128
        with use_full_precision(device):
            batches = [
                generate(ParameterSampler(min(batch_size, total - start), device), self.side).half()
                for generate, total in zip(_SCENE_GENERATORS, self.counts.tolist(), strict=True)
                for start in range(0, total, batch_size)
            ]
            self.images = torch.cat(batches)

    def sample_crops(self, count: int, scene_weights: SceneWeights, unscaled_ratio: float) -> Tensor:
        """Rotated and enlarged crops. `unscaled_ratio` of them keep their pixels, since resampling blurs."""
        indices = (
            (torch.tensor(scene_weights) / self.counts)
            .repeat_interleave(self.counts)
            .multinomial(count, replacement=True)
        )
        sampler, crop = ParameterSampler(count, self.images.device), self.crop
        exact = sampler.bernoulli(unscaled_ratio)
        span = torch.where(exact, 1.0, sampler.log_uniform(0.25, 0.9)) * (crop / self.side)
        angle = torch.randint_like(span, 4) * (math.pi / 2) + sampler.normal(0.15) * ~exact
        shift = (sampler.uniform(-1, 1, 2) * (self.side - crop) / 2).round() * (2 / self.side) * (0.5 + 0.5 * exact)
        cos, sin, mirror = span * angle.cos(), span * angle.sin(), 2.0 * sampler.bernoulli(0.5) - 1
        affine = torch.cat([cos * mirror, sin, shift[:, :1], -sin * mirror, cos, shift[:, 1:]], dim=1).view(-1, 2, 3)
        grid = F.affine_grid(affine, [count, 3, crop, crop], align_corners=False)
        images = F.grid_sample(
            self.images[copy_to_device(indices, self.images.device)].float(),
            grid,
            "bicubic",
            "reflection",
            align_corners=False,
        )
        return images[:, copy_to_device(torch.randperm(3), images.device)].clamp(0, 1)

    def sample_collages(self, count: int, scene_weights: SceneWeights, unscaled_ratio: float) -> Tensor:
        """Crops, some with a part of the next one: a large image has both flat and textured areas."""
        images = self.sample_crops(count, scene_weights, unscaled_ratio)
        sampler = ParameterSampler.for_batch(images)
        boundary = sampler.fractal_noise(1, self.crop, 2.5, 3.5) * sampler.log_uniform(10, 100)
        return torch.lerp(images, images.roll(1, 0).flip(2), boundary.clamp(0, 1) * sampler.bernoulli(_COLLAGE_RATIO))
