"""Converts files, tensors and arrays to validated scenes."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdenoise.images.discovery import find_images, match_by_name
from fastdenoise.inference.value_range import estimate_value_range
from fastdenoise.raw import pack_bayer

type Source = Tensor | np.ndarray | str | Path
"""An image file, a tensor (C, H, W) or (H, W), or an array (H, W, C) or (H, W)."""
type Group = Sequence[Source]
"""One image, or a source and a target."""
type Pair = tuple[Tensor, Tensor]
"""Batches of sources and of their targets."""

MIN_SIDE = 32


class Scene(NamedTuple):
    """One or two aligned images, and the stored values that map to 0 and 1."""

    shots: Tensor  # (1 or 2, C, H, W), in the stored dtype
    black: float
    white: float


def is_path(value: object) -> bool:
    return isinstance(value, (str, Path))


def get_group_name(group: Group, index: int) -> str:
    return str(group[0]) if is_path(group[0]) else f"image {index}"


def convert_to_group(item: Any, index: int) -> Group:
    """Accepts an image, (image,), (source, target) and (image, label), whose label it drops."""
    if not isinstance(item, (tuple, list)):
        return (item,)
    if len(item) not in (1, 2):
        raise ValueError(f"item {index} must be an image or a (source, target) pair, got {len(item)} values")
    is_pair = getattr(item[-1], "ndim", 0) >= 2 or all(map(is_path, item))
    return item if is_pair else item[:1]


def list_groups(images: Any, pairs: Any = None) -> Sequence[Group]:
    """`images` and `pairs` are directories, matched by name, or sequences, matched by index."""
    if is_path(images) and is_path(pairs):
        if Path(images).resolve() == Path(pairs).resolve():
            raise ValueError(f"images and pairs must be different directories, got {images} for both")
        return match_by_name(Path(images), Path(pairs))
    items = list(find_images(Path(images)).values() if is_path(images) else images)
    if pairs is None:
        return [convert_to_group(item, index) for index, item in enumerate(items)]
    targets = list(find_images(Path(pairs)).values() if is_path(pairs) else pairs)
    if len(items) != len(targets):
        raise ValueError(f"images and pairs must have the same length, got {len(items)} and {len(targets)}")
    return list(zip(items, targets, strict=True))


def _read_frames(source: Source, name: str) -> list[Tensor]:
    if isinstance(source, (str, Path)):
        from fastdenoise.images.reading import read_frames  # needs the images extra; tensors do not

        return read_frames(Path(source))
    if not isinstance(source, (Tensor, np.ndarray)):
        raise TypeError(f"{name} must be a tensor, a NumPy array or a path, got {type(source).__name__}")
    if source.ndim not in (2, 3) or 0 in source.shape:
        layout = "(C, H, W)" if isinstance(source, Tensor) else "(H, W, C)"
        raise ValueError(f"{name} must have shape (H, W) or {layout}, got {tuple(source.shape)}")
    if isinstance(source, np.ndarray):
        source = torch.from_numpy(np.atleast_3d(source).astype(source.dtype.newbyteorder("="))).movedim(2, 0)
    if source.is_complex() or source.dtype is torch.bool:
        raise TypeError(f"{name} must hold integers or floats, got {source.dtype}")
    frame = source.detach().cpu().reshape(-1, *source.shape[-2:])
    return [frame.float() if frame.dtype is torch.bfloat16 else frame]  # NumPy has no bfloat16


def read_shots(group: Group, name: str) -> list[Tensor]:
    """One validated tensor (len(group), C, H, W) for each page."""
    stacks = [_read_frames(source, name) for source in group]
    if len({tuple((frame.shape, frame.dtype) for frame in frames) for frames in stacks}) > 1:
        forms = (f"{len(frames)} × {tuple(frames[0].shape)} {frames[0].dtype}" for frames in stacks)
        raise ValueError(f"{name} and its target differ in size or dtype: {' and '.join(forms)}")
    pages = [frames[0][None] if len(frames) == 1 else torch.stack(frames) for frames in zip(*stacks, strict=True)]
    for shots in pages:
        if min(shots.shape[-2:]) < MIN_SIDE:
            raise ValueError(
                f"{name} is too small: H and W must be at least {MIN_SIDE}, got (C, H, W) = {tuple(shots.shape[1:])}"
            )
        if shots.is_floating_point() and not np.isfinite(shots.numpy()).all():
            raise ValueError(f"{name} has pixels that are NaN or infinite")
    return pages


def create_scene(shots: Tensor) -> Scene:
    return Scene(shots, *estimate_value_range(*shots))


def read_scenes(groups: Sequence[Group], skip_bad: bool = False) -> Iterator[tuple[int, list[Scene]]]:
    """Yields the index and the scenes of each valid group. At the end, one ValueError names all invalid ones."""
    errors = []
    for index, group in enumerate(groups):
        try:
            yield index, list(map(create_scene, read_shots(group, get_group_name(group, index))))
        except ValueError as error:
            errors.append(str(error))
    if errors and not skip_bad:
        raise ValueError("; ".join(errors))


def read_mosaic_period(path: Path) -> tuple[int, int] | None:
    """The size of the color filter cell that the file declares for its first image."""
    from fastdenoise.images.reading import open_image

    with open_image(path) as image:
        return next(iter(image.read_pages(previews=False))).mosaic_period


def pack_mosaic(scene: Scene, pattern: str) -> Scene:
    """Splits a Bayer mosaic into its four color sites, unless `pattern` is "none". Drops an odd last row or column."""
    if pattern == "none":
        return scene
    height, width = (size // 2 * 2 for size in scene.shots.shape[-2:])
    return scene._replace(shots=pack_bayer(scene.shots[..., :height, :width], pattern))


def compute_checksum(scenes: Iterable[Scene], checksum: int = 0) -> int:
    """Continues a CRC-32 over the scenes' shapes and pixels."""
    for scene in scenes:
        checksum = zlib.crc32(repr(tuple(scene.shots.shape)).encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(scene.shots.numpy()).data, checksum)
    return checksum
