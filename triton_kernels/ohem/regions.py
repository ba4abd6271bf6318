"""Greedy suppression of boxes, which torch has sorted by image and by loss.

The number of images is known only on the device, so there is a program for each region. The one at the start of an
image's regions handles that image, and the others exit at once. It stops at the image's last kept region.
"""

import torch
import triton
import triton.language as tl

from fastdenoise._runtime.plan import PlanBuilder
from fastdenoise.ohem.constants import RegionProblem

from ..common import add_kernel, convert_number, jit_for_any_size

BLOCK = tl.constexpr(128)


@triton.jit
def _load_boxes(boxes_ptr: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """A box that is not finite becomes an empty one, which overlaps nothing."""
    left, top = tl.load(boxes_ptr + 4 * index, mask, 0), tl.load(boxes_ptr + 4 * index + 1, mask, 0)
    right, bottom = tl.load(boxes_ptr + 4 * index + 2, mask, 0), tl.load(boxes_ptr + 4 * index + 3, mask, 0)
    is_finite = (left - left) + (top - top) + (right - right) + (bottom - bottom) == 0
    left, top = tl.where(is_finite, left, 0.0), tl.where(is_finite, top, 0.0)
    return left, top, tl.where(is_finite, right, 0.0), tl.where(is_finite, bottom, 0.0)


@triton.jit
def _find_overlaps(boxes: tl.tuple, boxes_ptr: tl.tensor, survivor: tl.tensor, iou: tl.tensor) -> tl.tensor:
    """The arithmetic is torchvision's, so that an IoU at the threshold falls the same way."""
    left, top, right, bottom = boxes
    own_left, own_top, own_right, own_bottom = _load_boxes(boxes_ptr, survivor, survivor >= 0)
    width = tl.maximum(tl.minimum(right, own_right) - tl.maximum(left, own_left), 0.0)
    shared = width * tl.maximum(tl.minimum(bottom, own_bottom) - tl.maximum(top, own_top), 0.0)
    union = (right - left) * (bottom - top) + (own_right - own_left) * (own_bottom - own_top) - shared
    return (tl.div_rn(shared, union) if shared.dtype == tl.float32 else shared / union) > iou


@jit_for_any_size
def select_regions_kernel(
    boxes_ptr: tl.tensor,  # (R, 4)
    image_indices_ptr: tl.tensor, order_ptr: tl.tensor, survivors_ptr: tl.tensor, kept_ptr: tl.tensor,  # (R,)
    region_count: tl.tensor, max_kept: tl.tensor, iou: tl.float64,
) -> None:  # fmt: skip
    """`kept_ptr` holds False at the start."""
    start = tl.program_id(0).to(tl.int64)
    image = tl.load(image_indices_ptr + tl.load(order_ptr + start))
    previous_image = tl.load(image_indices_ptr + tl.load(order_ptr + tl.maximum(start - 1, 0)))
    threshold = convert_number(iou, boxes_ptr.dtype.element_ty)
    has_regions = (start == 0) | (image != previous_image)
    first, kept_count, lane = start, tl.zeros((), tl.int32), tl.arange(0, BLOCK)
    while has_regions & (kept_count < max_kept):
        in_range = first + lane < region_count
        index = tl.load(order_ptr + first + lane, in_range, 0)
        is_remaining = in_range & (tl.load(image_indices_ptr + index) == image)
        has_regions = tl.min(is_remaining.to(tl.int32)) != 0
        boxes = _load_boxes(boxes_ptr, index, is_remaining)
        for rank in range(kept_count):
            is_remaining &= ~_find_overlaps(boxes, boxes_ptr, tl.load(survivors_ptr + start + rank), threshold)
        hardest = tl.min(tl.where(is_remaining, lane, BLOCK))
        while (hardest < BLOCK) & (kept_count < max_kept):
            survivor = tl.load(order_ptr + first + hardest)
            tl.store(survivors_ptr + start + kept_count, survivor)
            tl.store(kept_ptr + survivor, True)
            kept_count += 1
            is_remaining &= (lane > hardest) & ~_find_overlaps(boxes, boxes_ptr, survivor, threshold)
            hardest = tl.min(tl.where(is_remaining, lane, BLOCK))
        first += BLOCK
        tl.debug_barrier()  # the next block reads these survivors


def plan_region_selection(builder: PlanBuilder, problem: RegionProblem) -> None:
    arguments = problem._asdict() | {"survivors": builder.add_temporary(problem.kept.shape, torch.int64)}
    arguments |= {"num_warps": 1, "enable_fp_fusion": False}
    add_kernel(builder, select_regions_kernel, problem.region_count, arguments)
