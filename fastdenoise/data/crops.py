"""Batches of random crops."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fastdenoise.data.image_set import ImageSet
from fastdenoise.data.loading import Scene
from fastdenoise.devices import copy_to_device


class CropSampler:
    """Random square crops with random flips and, if `transposes`, transpositions.

    `size` is reduced to the shortest side of the images. Grayscale images among RGB ones get three equal channels.
    """

    def __init__(self, images: ImageSet | Sequence[Scene], size: int, transposes: bool = True) -> None:
        self.images = images if isinstance(images, ImageSet) else ImageSet(images)
        scenes = self.images.scenes
        self.size = min(size, *(min(scene.shots.shape[-2:]) // 2 * 2 for scene in scenes))
        self.shot_count = len(scenes[0].shots)
        self.channel_count = max(scene.shots.shape[1] for scene in scenes)
        self.is_8_bit = all(scene.shots.dtype is torch.uint8 for scene in scenes)
        self.transposes = transposes

    @property
    def settings(self) -> dict[str, Any]:
        return {"crop": self.size, "channels": self.channel_count, **self.images.settings}

    def restrict_to_memory(self) -> Self:
        """A sampler of the scenes that are in memory, which consumes no items of a dataset."""
        sampler = copy.copy(self)
        sampler.images = ImageSet(self.images.scenes)
        return sampler

    def seek(self, crop_count: int) -> None:
        """Tells the image set how many crops the run has sampled so far."""
        self.images.seek(crop_count * self.size**2)

    def sample(self, count: int, device: torch.device) -> Tensor:
        """(shot_count, count, channel_count, size, size), with black at 0 and white at 1."""
        size, scenes = self.size, self.images.select_scenes(count, self.size)
        batch = np.empty((self.shot_count, count, self.channel_count, size, size), np.float32)
        for index, (y, x, flip_y, flip_x, transpose) in enumerate(torch.rand(count, 5, dtype=torch.float64).tolist()):
            # NumPy slices and flips without copying, and in a tenth of torch's time.
            shots = scenes[index].shots.numpy()
            top, left = int(y * (shots.shape[2] - size + 1)), int(x * (shots.shape[3] - size + 1))
            crop = shots[..., top : top + size, left : left + size]
            crop = crop[..., :: 1 if flip_y < 0.5 else -1, :: 1 if flip_x < 0.5 else -1]
            batch[:, index] = crop.mT if self.transposes and transpose < 0.5 else crop
        ranges = torch.tensor([(scene.black, scene.white - scene.black) for scene in scenes], dtype=torch.float32)
        black, span = copy_to_device(ranges, device).T[..., None, None, None]
        return copy_to_device(torch.from_numpy(batch), device).sub_(black).div_(span)
