"""Mining of a detector's region proposals (Shrivastava et al., 2016): the public function and its private op."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdenoise._checks import check_device, check_float_tensor, get_accumulation_dtype, validate_integer
from fastdenoise._runtime.entry_points import Bound, bind_converted, create_entry_point, overridable
from fastdenoise._runtime.op import Op
from fastdenoise._runtime.plan import PlanBuilder
from fastdenoise._runtime.specs import TensorSpec
from fastdenoise.backends import get_launcher_module
from fastdenoise.ohem import checks, reference
from fastdenoise.ohem import constants as types
from fastdenoise.ohem.fused import select_mining_backend


@overridable
def select_hard_rois(
    losses: Tensor, boxes: Tensor, image_indices: Tensor, *, rois_per_image: int = 64, nms_iou: float | None = 0.7
) -> Tensor:
    """Marks the hardest regions of each image that survive greedy non-maximum suppression.

    The result is that of `torchvision.ops.batched_nms` by loss, followed by the first `rois_per_image` of each image.
    A NaN loss ranks first, and ties go to the lower index. Nothing waits for the GPU.

    Args:
        losses: (R,), floating-point. They get no gradient.
        boxes: (R, 4), floating-point, as x1, y1, x2, y2. A box that is empty or not finite overlaps no other.
        image_indices: (R,), integers in any order. Each distinct value is one image, a negative one too.
        rois_per_image: keep at most this many in each image.
        nms_iou: a region is dropped if its IoU with a harder survivor is above this. None turns suppression off.

    Returns:
        Bool, (R,).

    Raises:
        TypeError: if a tensor has an unsupported dtype.
        ValueError: if the shapes or devices disagree, or a number is out of range.
    """
    return _call_select_hard_rois((losses, boxes, image_indices), (rois_per_image, nms_iou))


def _convert_operands(losses: Tensor, boxes: Tensor, image_indices: Tensor) -> tuple[Tensor, ...]:
    dtype = get_accumulation_dtype(torch.promote_types(losses.dtype, boxes.dtype))
    return *((t.detach() if t.requires_grad else t).to(dtype) for t in (losses, boxes)), image_indices.long()


def _round_threshold(iou: float | None, dtype: torch.dtype) -> float:
    """Rounds down to `dtype`, so that comparing in it gives what torchvision's comparison in float64 gives."""
    if iou is None or dtype is torch.float64:
        return math.inf if iou is None else float(iou)
    nearest = np.float32(float(iou))
    return float(nearest if float(nearest) <= iou else np.nextafter(nearest, np.float32(0)))


def _bind_select_hard_rois(
    losses: Tensor, boxes: Tensor, image_indices: Tensor, rois_per_image: int, nms_iou: float | None,
    requested: str | None,
) -> Bound:  # fmt: skip
    def bind(operands: Sequence[Any]) -> Bound:
        iou = _round_threshold(nms_iou, types.RegionOperands(*operands).boxes.dtype)
        settings = types.RegionSettings(backend, max_kept, iou)
        if backend == "reference":
            return functools.partial(reference.select_regions, settings=settings)
        return select_regions.bind(operands, settings, None, "kept")

    check_float_tensor("losses", losses)
    check_float_tensor("boxes", boxes)
    check_device("boxes", boxes, losses.device)
    checks.check_indices("image_indices", image_indices, losses)
    if losses.dim() != 1:
        raise ValueError(f"losses must have shape (R,), got {tuple(losses.shape)}")
    for name, tensor, shape in ("boxes", boxes, (*losses.shape, 4)), ("image_indices", image_indices, losses.shape):
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
    max_kept = validate_integer("rois_per_image", rois_per_image)
    checks.check_iou(nms_iou)
    operands = losses, boxes, image_indices
    backend = select_mining_backend("select_hard_rois", operands, requested, math.inf)
    return bind_converted(_convert_operands, operands, bind)


_call_select_hard_rois = create_entry_point(_bind_select_hard_rois)


def _create_selected_regions(operands: types.RegionOperands[Tensor], _: Any) -> types.SelectedRegions[Tensor]:
    return types.SelectedRegions(operands.losses.new_empty(operands.losses.shape, dtype=torch.bool))


def _sort_and_clear(losses: Tensor, image_indices: Tensor, order: Tensor, kept: Tensor) -> None:
    order.copy_(reference.compute_region_order(losses, image_indices))
    kept.zero_()


def _plan_region_selection(
    builder: PlanBuilder,
    operands: types.RegionOperands[TensorSpec],
    results: types.SelectedRegions[TensorSpec],
    settings: types.RegionSettings,
) -> None:
    losses, boxes, image_indices = map(builder.make_dense, operands)
    order, count = None, results.kept.numel()
    if settings.backend != "cpu":
        order = builder.add_temporary((count,), torch.int64)
        builder.add_torch_step(_sort_and_clear, losses, image_indices, order, results.kept)
    problem = types.RegionProblem(
        losses, boxes, image_indices, order, results.kept, count, min(settings.max_kept, count), settings.iou
    )
    get_launcher_module("ohem", settings.backend).plan_region_selection(builder, problem)


select_regions = Op(
    "select_regions",
    (types.RegionOperands, types.RegionSettings, types.SelectedRegions),
    _create_selected_regions,
    _plan_region_selection,
)
