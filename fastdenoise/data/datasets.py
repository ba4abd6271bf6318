"""A `Dataset`, a `DataLoader` or another iterable, read as training needs its items."""

import contextlib
import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from fastdenoise.data.collection import ImageCollection
from fastdenoise.data.image_set import FormatDetector, ImageSet
from fastdenoise.data.loading import (
    Group,
    Scene,
    Source,
    compute_checksum,
    convert_to_group,
    create_scene,
    get_group_name,
    is_path,
    list_groups,
    pack_mosaic,
    read_shots,
)
from fastdenoise.data.seeding import use_seed
from fastdenoise.inference.tiling import select_evenly
from fastdenoise.inference.value_range import estimate_value_range

type Images = str | Path | Sequence[Any] | Dataset[Any] | Iterable[Any]
"""A directory, or a list, `Dataset` or `DataLoader` of images or of (source, target) pairs."""

_PROBE_COUNT = 16
# An item whose values exceed the set's range by this many times its span gets a range of its own.
_MAX_OVERSHOOT = 2


def is_lazy(images: Images) -> bool:
    return not (is_path(images) or isinstance(images, (list, tuple, Tensor, np.ndarray)))


def _is_map_style(images: object) -> bool:
    return not isinstance(images, IterableDataset) and hasattr(images, "__getitem__") and hasattr(images, "__len__")


def _split_batch(batch: Any, loader: DataLoader[Any]) -> Iterable[Any]:
    if loader.batch_sampler is None:
        return [batch]
    if isinstance(batch, (tuple, list)) and (loader.collate_fn is default_collate or getattr(batch[0], "ndim", 0) == 4):
        return batch if is_path(batch[0]) else zip(*batch, strict=True)
    return batch if isinstance(batch, (Tensor, np.ndarray, tuple, list)) else [batch]


def _iterate_epoch(images: Any, epoch: int) -> Iterator[tuple[int, Group]]:
    items = images
    if isinstance(images, DataLoader):
        if hasattr(images.sampler, "set_epoch"):  # otherwise a DistributedSampler repeats its order
            images.sampler.set_epoch(epoch)
        items = (item for batch in images for item in _split_batch(batch, images))
    elif not isinstance(images, Iterable):
        raise TypeError(
            f"images must be a directory, a list, a Dataset with __len__ or an iterable, got {type(images).__name__}"
        )
    return ((index, convert_to_group(item, index)) for index, item in enumerate(items))


def _read_evenly_spaced(dataset: Any, max_count: int) -> list[tuple[int, Group]]:
    indices = select_evenly(range(len(dataset)), max_count)
    return [(index, convert_to_group(dataset[index], index)) for index in indices]


def take_groups(images: Images, max_count: int) -> Sequence[Group]:
    """All of a directory or list; of a dataset up to `max_count` items, evenly spaced or else the first ones."""
    if not is_lazy(images):
        return list_groups(images)
    items = _read_evenly_spaced(images, max_count) if _is_map_style(images) else _iterate_epoch(images, 0)
    return [group for _, group in itertools.islice(items, max_count)]


def take_sources(images: Images, max_count: int) -> list[Source]:
    return [group[0] for group in take_groups(images, max_count)]


@contextlib.contextmanager
def _use_fixed_global_seeds() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        with use_seed(torch.device("cpu")):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _LazyImageSet(ImageSet):
    """Takes the format and the value range from a few probed items, which stay in `scenes`."""

    def __init__(self, probed: Sequence[tuple[int, Group]], mosaic: str) -> None:
        detector, scenes = FormatDetector(mosaic), []
        for index, group in probed:
            scenes.append(create_scene(read_shots(group, get_group_name(group, index))[0]))
            detector.add_scene(scenes[-1], group, index)
        self._format = detector.get_format()
        self.mosaic = self._format.mosaic
        # One range for the set: estimating each item's takes longer than a step, and would amplify dark patches.
        self._ranges = {
            dtype: estimate_value_range(*(scene.shots for scene in scenes if scene.shots.dtype is dtype))
            for dtype in {scene.shots.dtype for scene in scenes}
        }
        super().__init__([self._create_scene(scene.shots) for scene in scenes])
        self.settings = {}

    def _create_scene(self, shots: Tensor) -> Scene:
        scene = Scene(shots, *self._ranges[shots.dtype]) if shots.dtype in self._ranges else create_scene(shots)
        values, margin = shots.numpy()[..., ::8, :], _MAX_OVERSHOOT * (scene.white - scene.black)
        if float(values.min()) < scene.black - margin or float(values.max()) > scene.white + margin:
            scene = create_scene(shots)
        return pack_mosaic(scene, self.mosaic)

    def _read_scene(self, index: int, group: Group, min_side: int) -> Scene:
        name, expected = get_group_name(group, index), self._format
        pages = read_shots(group, name)
        shots = pages[int(torch.randint(len(pages), ()))] if len(pages) > 1 else pages[0]
        shot_count, channel_count = shots.shape[:2]
        if shot_count != expected.shot_count:
            raise ValueError(f"{name} has {shot_count} images, but the first items have {expected.shot_count}")
        if channel_count != expected.channel_count and (channel_count, expected.channel_count) != (1, 3):
            raise ValueError(f"{name} has {channel_count} channels, but the first items have {expected.channel_count}")
        scene = self._create_scene(shots)
        if min(scene.shots.shape[-2:]) < min_side:
            raise ValueError(
                f"{name} is too small for crops of {min_side}×{min_side}, got (C, H, W) = "
                f"{tuple(scene.shots.shape[1:])}; pass a smaller crop"
            )
        return scene


class _MapStyleImageSet(_LazyImageSet):
    """Reads one random item for each crop."""

    def __init__(self, dataset: Any, mosaic: str) -> None:
        self._dataset = dataset
        with _use_fixed_global_seeds():
            super().__init__(_read_evenly_spaced(dataset, _PROBE_COUNT), mosaic)
        with _use_fixed_global_seeds():
            reread = _LazyImageSet(_read_evenly_spaced(dataset, _PROBE_COUNT), self.mosaic)
        self.settings["image count"] = len(dataset)
        # Augmentations that have a generator of their own make the pixels useless as an identity.
        if (checksum := compute_checksum(self.scenes)) == compute_checksum(reread.scenes):
            self.settings["image checksum"] = checksum

    def select_scenes(self, count: int, min_side: int) -> list[Scene]:
        indices = torch.randint(len(self._dataset), (count,)).tolist()
        return [self._read_scene(index, convert_to_group(self._dataset[index], index), min_side) for index in indices]


class _IterableImageSet(_LazyImageSet):
    """Reads one item for each crop, in order, and starts a new epoch at the end."""

    def __init__(self, images: Iterable[Any], mosaic: str) -> None:
        self._images, self._epoch, self._iterator = images, 0, _iterate_epoch(images, 0)
        self._pending = deque(itertools.islice(self._iterator, _PROBE_COUNT))
        super().__init__(list(self._pending), mosaic)
        if isinstance(images, DataLoader) and _is_map_style(dataset := images.dataset):
            self.settings["image count"] = len(dataset)  # type: ignore[arg-type]
            if images.collate_fn is default_collate:  # another function may be what makes images of the items
                self.settings |= _MapStyleImageSet(dataset, self.mosaic).settings

    def _read_next_item(self) -> tuple[int, Group]:
        item = self._pending.popleft() if self._pending else next(self._iterator, None)
        if item is None:
            self._epoch += 1
            self._iterator = _iterate_epoch(self._images, self._epoch)
            item = next(self._iterator, None)
        if item is None:
            raise ValueError(f"images is exhausted: epoch {self._epoch} of the {type(self._images).__name__} is empty")
        return item

    def select_scenes(self, count: int, min_side: int) -> list[Scene]:
        return [self._read_scene(*self._read_next_item(), min_side) for _ in range(count)]


def open_image_set(images: Images, pairs: Images | None = None, mosaic: str = "none") -> ImageSet:
    """`mosaic` is as for `denoise`."""
    if pairs is not None and (is_lazy(images) or is_lazy(pairs)):
        # Read separately, two datasets would get different random augmentations, and no longer be aligned.
        raise ValueError("pairs cannot be combined with a dataset; pass one that yields (source, target) pairs")
    if not is_lazy(images):
        return ImageCollection(list_groups(images, pairs), mosaic)
    if _is_map_style(images):
        return _MapStyleImageSet(images, mosaic)
    return _IterableImageSet(images, mosaic)  # type: ignore[arg-type]
