"""The interface between training images and the crop sampler."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastdenoise.data.loading import Group, Scene, get_group_name, read_mosaic_period
from fastdenoise.inference.mosaics import BAYER_PERIOD, is_mosaic, validate_mosaic_option


class ImageSet:
    """Scenes in memory. Subclasses read further ones during training."""

    mosaic = "none"
    """The Bayer pattern with which the scenes were packed into 4 channels, or "none"."""

    def __init__(self, scenes: Sequence[Scene]) -> None:
        self.set_scenes(scenes)
        self.settings: dict[str, Any] = {"pixels": self.pixel_count}
        """Identifies the images in a checkpoint."""

    def set_scenes(self, scenes: Sequence[Scene]) -> None:
        self.scenes = scenes
        self._areas = torch.tensor([math.prod(scene.shots.shape[-2:]) for scene in scenes], dtype=torch.float64)
        self.pixel_count = int(self._areas.sum())

    def seek(self, pixel_count: int) -> None:
        """Tells the set how many pixels the run has sampled so far."""

    def select_scenes(self, count: int, min_side: int) -> list[Scene]:
        """Random scenes, weighted by area. `min_side` is at most the shortest side in `scenes`."""
        return [self.scenes[index] for index in self._areas.multinomial(count, replacement=True).tolist()]


class SceneFormat(NamedTuple):
    shot_count: int
    channel_count: int
    mosaic: str


class FormatDetector:
    """Finds the format that a set's scenes have in common. `mosaic` is as for `denoise`."""

    def __init__(self, mosaic: str) -> None:
        validate_mosaic_option(mosaic)
        self._mosaic = mosaic
        self._mosaic_name: str | None = None
        self._names_by_shot_count: dict[int, str] = {}
        self._names_by_channel_count: dict[int, str] = {}

    def add_scene(self, scene: Scene, group: Group, index: int) -> None:
        name, (shot_count, channel_count) = get_group_name(group, index), scene.shots.shape[:2]
        # Only the first single-channel file is read again for its declaration.
        is_first = channel_count == 1 and 1 not in self._names_by_channel_count
        if self._mosaic == "auto" and is_first and isinstance(group[0], (str, Path)):
            period = read_mosaic_period(Path(group[0]))
            if period == BAYER_PERIOD:
                self._mosaic, self._mosaic_name = "RGGB", name
            elif period is not None:
                raise ValueError(
                    f"{name} has a filter array of {period[0]}×{period[1]}, but training supports only 2×2"
                )
        self._names_by_shot_count.setdefault(shot_count, name)
        self._names_by_channel_count.setdefault(channel_count, name)
        if self._mosaic == "auto" and is_mosaic(scene.shots[0]):
            self._mosaic, self._mosaic_name = "RGGB", name

    def get_format(self) -> SceneFormat:
        """Grayscale images may be mixed with RGB ones, and with mosaics, since a mosaic of a gray scene is one."""
        shot_counts, channel_counts = self._names_by_shot_count, self._names_by_channel_count
        if not shot_counts:
            raise ValueError("there are no images to train on")
        if len(shot_counts) > 1:
            raise ValueError(
                f"all or no images must have a target: {shot_counts[2]} has one, {shot_counts[1]} has none"
            )
        if len(channel_counts) > 1 and channel_counts.keys() != {1, 3}:
            counts = ", ".join(f"{count} in {name}" for count, name in channel_counts.items())
            raise ValueError(f"images must have the same number of channels, or 1 and 3, got {counts}")
        channel_count, mosaic = max(channel_counts), "none" if self._mosaic == "auto" else self._mosaic
        if mosaic != "none" and channel_count > 1:
            cause = f"{self._mosaic_name} is a Bayer mosaic" if self._mosaic_name else f"mosaic is {mosaic!r}"
            raise ValueError(f"{cause}, but {channel_counts[channel_count]} has {channel_count} channels")
        return SceneFormat(max(shot_counts), channel_count, mosaic)
