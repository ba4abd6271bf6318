"""The two-pass form of mining: score everything without a graph, then train on the hardest crops."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdenoise._checks import check_device, check_tensor
from fastdenoise._runtime.entry_points import Bound, create_entry_point, overridable, select_backend
from fastdenoise._runtime.layouts import is_channels_last
from fastdenoise._runtime.op import requires_gradient
from fastdenoise.ohem import checks, fused
from fastdenoise.ohem.constants import CropAxis, CropSettings, Sides
from fastdenoise.ohem.ops import bind_patch_ohem_loss, split_parameter


class Crops(NamedTuple):
    """K crops, in the order of their patches. Those of volumes have a depth axis too."""

    source: Tensor
    """(K, C, h / scale, w / scale): what to run the network on."""
    target: Tensor
    """(K, C, h, w)"""
    mask: Tensor
    """(K, 1 or C, h, w): True, or the weight, on the valid values of the mined patch; False or 0 on the margin."""
    origins: Tensor
    """(K, 3 or 4): the image of each crop, then its origin along each spatial axis of the target."""


@overridable
def hardest_crops(
    source: Tensor,
    prediction: Tensor,
    target: Tensor,
    patch_size: Sides = 32,
    ratio: float = 0.25,
    *,
    margin: Sides = 8,
    stride: Sides | None = None,
    min_kept: int = 1,
    per_image: bool = False,
    mask: Tensor | None = None,
    loss: str = "l1",
    loss_parameter: float | Tensor | None = None,
    nms_iou: float | None = None,
    score_offset: Tensor | None = None,
) -> Crops:
    """Cuts out the patches that `patch_ohem_loss` would keep, each with a margin of context.

    A crop at the border moves inwards, so none is padded. K depends only on shapes, so that nothing waits
    for the GPU: where a mask or suppression leaves fewer patches, the spare crops have an empty mask.
    The other arguments are those of `patch_ohem_loss`.

    Args:
        source: the network's input, (N, any channels, H, W). For super-resolution, each side may divide the target's.
        prediction: its output, (N, C, H, W) or (N, C, D, H, W). Only scored, so compute it under `torch.no_grad()`.
        target: the prediction's shape.
        margin: context on each side; one number, or one for each spatial axis. It counts the target's pixels, as
            `patch_size` and `stride` do. A crop grows as needed to cover whole pixels of the source.

    Raises:
        TypeError, ValueError: as for `patch_ohem_loss`, and if the sides of `source` do not divide those of `target`.
    """
    tensor_parameter, number = split_parameter(loss_parameter)
    crops = _call_hardest_crops(
        (prediction, target, mask, tensor_parameter, score_offset, source),
        (patch_size, stride, loss, number, ratio, min_kept, nms_iou, per_image, margin),
    )
    return Crops(*crops)


def _gather_crops(images: Tensor, image: Tensor, lines: Sequence[Tensor]) -> Tensor:
    """`lines` holds (K, size) indices for each spatial axis."""
    image, *indices = _spread_over_axes([image[:, None], *lines])
    if is_channels_last(images):
        return images.movedim(1, -1)[tuple(index[:, 0] for index in (image, *indices))].movedim(-1, 1)
    channel = torch.arange(images.shape[1], device=images.device).view(-1, *[1] * len(lines))
    return images[image, channel, *indices]


def _spread_over_axes(tables: Sequence[Tensor]) -> list[Tensor]:
    """Moves the last axis of table i, which is (K, size), to axis 1 + i of a shape that they all broadcast to."""
    return [table[:, *(slice(None) if i == j else None for j in range(len(tables)))] for i, table in enumerate(tables)]


def _locate_crops(patch_indices: Tensor, axis: CropAxis) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Along one axis, each crop's origin, its lines in the target and in the source, and which are its patch's."""
    start, positions = (
        patch_indices[:, None] * axis.patches.stride,
        torch.arange(axis.crop_size, device=patch_indices.device),
    )
    source_origin = (start - axis.margin).clamp(0, axis.patches.size - axis.crop_size) // axis.scale
    lines = source_origin * axis.scale + positions
    is_in_patch = (lines >= start) & (lines < start + axis.patches.patch_size)
    return (
        source_origin[:, 0] * axis.scale,
        lines,
        source_origin + positions[: axis.crop_size // axis.scale],
        is_in_patch,
    )


def _extract_by_indexing(
    source: Tensor, target: Tensor, mask: Tensor | None, kept: Tensor, settings: CropSettings
) -> tuple[Tensor, ...]:
    """The fields of `Crops`, in plain torch."""
    # nonzero() would wait for the GPU. A search past the last kept patch ends past the grid.
    ordinals = torch.arange(1, settings.crop_count + 1, device=kept.device)
    found = torch.searchsorted(kept.flatten().cumsum(0), ordinals)
    is_kept = found < kept.numel()

    located, image = [], torch.where(is_kept, found, 0)
    for axis in reversed(settings.get_axes(target.shape)[2 - target.dim() :]):
        located.append(_locate_crops(image % axis.patches.patch_count, axis))
        image = image // axis.patches.patch_count
    origins, lines, source_lines, in_patch = zip(*reversed(located), strict=True)
    inside = functools.reduce(operator.and_, _spread_over_axes([is_kept[:, None], *in_patch]))
    if mask is not None:
        inside = _gather_crops(mask.expand(target.shape), image, lines).masked_fill(~inside, 0)
    crops = _gather_crops(source, image, source_lines), _gather_crops(target, image, lines)
    return *crops, inside, torch.stack([image, *origins], 1)


def _compute_scales(source: Tensor, target: Tensor) -> list[int]:
    """Depth, vertical and horizontal: the target's size over the source's."""
    sides = list(zip(source.shape[2:], target.shape[2:], strict=False))
    if source.dim() == target.dim() and source.shape[0] == target.shape[0]:
        scales = [1 if own == size or own == 0 else max(int(size // own), 1) for own, size in sides]
        if all(own * scale == size for (own, size), scale in zip(sides, scales, strict=True)):
            return [1, *scales][-3:]
    raise ValueError(
        f"source must have {target.shape[0]} images with sides that divide the target's, {tuple(target.shape[2:])}, "
        f"got shape {tuple(source.shape)}"
    )


def _bind_hardest_crops(
    prediction: Tensor, target: Tensor, mask: Any, tensor_parameter: Any, score_offset: Any, source: Tensor,
    patch_size: Sides, stride: Sides | None, loss: str, number: float | None,
    ratio: float, min_kept: int, nms_iou: float | None, per_image: bool, margin: Sides, requested: str | None,
) -> Bound:  # fmt: skip
    if isinstance(ratio, torch.SymFloat):  # a size cannot depend on a symbolic float
        ratio = float(ratio)
    with torch.no_grad():
        mine = bind_patch_ohem_loss(
            prediction, target, mask, tensor_parameter, score_offset,
            patch_size, stride, loss, number, ratio, min_kept, None, nms_iou, per_image, True, requested,
        )  # fmt: skip
    check_tensor("source", source)
    check_device("source", source, prediction.device)
    scales, spatial_rank = _compute_scales(source, prediction), prediction.dim() - 2
    margins = checks.validate_sides("margin", margin, 0, spatial_rank)
    window, rule = checks.validate_window(patch_size, stride, spatial_rank), checks.validate_rule(ratio, min_kept, None)

    image_count, *patch_counts = window.compute_grid_shape(prediction.shape)
    group_size = math.prod(patch_counts) * (1 if per_image else image_count)
    crop_count = min(group_size, max(math.ceil(rule.ratio * group_size), rule.min_kept))
    crop_count *= image_count if per_image else 1
    backend = select_backend("hardest_crops", (prediction, source, target), requested)
    settings = CropSettings._make((*window, *margins, *scales, crop_count, backend))
    # On a GPU, and for autograd, torch's indexing serves.
    is_empty = crop_count == 0 or source.numel() * target.numel() == 0
    is_fused = backend == "cpu" and not is_empty and not requires_gradient((source, target, mask))

    def mine_and_crop(
        prediction: Tensor, target: Tensor, mask: Any, parameter: Any, offset: Any, source: Tensor
    ) -> Any:
        with torch.no_grad():
            _, kept, _ = mine(prediction, target, mask, parameter, offset)
        if is_fused:
            return fused.extract_crops((source, target, mask, kept), settings)
        return _extract_by_indexing(source, target, mask, kept, settings)

    return mine_and_crop


_call_hardest_crops = create_entry_point(_bind_hardest_crops)
