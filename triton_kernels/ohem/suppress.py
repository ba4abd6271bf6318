"""Greedy non-maximum suppression on a grid of patches, without sorting.

A patch is suppressed once a harder one that overlaps it survives, and survives once all of those are suppressed. Its
validity holds the state: 0 if suppressed, -1 if it survives, and else it is undecided. A decision never changes, so
reading a neighbor's too early only defers a patch to the next round. Blocks first decide what they can in parallel;
then one program for each image decides the rest.
"""

from collections.abc import Sequence

import triton
import triton.language as tl

from fastdenoise._runtime.plan import PlanBuilder
from fastdenoise._runtime.specs import TensorSpec
from fastdenoise.ohem.constants import Axis

from ..common import add_kernel, jit_for_any_size

BLOCK = tl.constexpr(512)
WARP_COUNT = 16
PARALLEL_LAUNCH_COUNT = 3  # few chains of decisions cross blocks more than twice
SUPPRESSED, UNDECIDED, SURVIVES = map(tl.constexpr, range(3))


@triton.jit
def _compute_overlap(a: tl.tensor, b: tl.tensor, axis: tl.tuple) -> tl.tensor:
    """The length that two patches have in common along an axis."""
    size, patch_size, stride = axis
    return tl.minimum(tl.minimum(a, b) * stride + patch_size, size) - tl.maximum(a, b) * stride


@triton.jit
def _compute_shared_volume(a: tl.tuple, b: tl.tuple, axes: tl.tuple) -> tl.tensor:
    """Of two patches, each given as (layer, row, column)."""
    volume = _compute_overlap(a[0], b[0], axes[0])
    for axis in tl.static_range(1, 3):
        volume *= _compute_overlap(a[axis], b[axis], axes[axis])
    return volume


@triton.jit
def _load_state(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    validity = tl.load(pointer, mask, 0, volatile=True)
    return tl.where(validity == 0, SUPPRESSED, tl.where(validity < 0, SURVIVES, UNDECIDED))


@jit_for_any_size
def suppress_overlaps_kernel(
    scores_ptr: tl.tensor, validity_ptr: tl.tensor,  # (N, layers, rows, columns)
    iou: tl.float64,
    depth: tl.tensor, patch_d: tl.tensor, stride_d: tl.tensor, layer_count: tl.tensor, radius_d: tl.tensor,
    height: tl.tensor, patch_h: tl.tensor, stride_h: tl.tensor, row_count: tl.tensor, radius_h: tl.tensor,
    width: tl.tensor, patch_w: tl.tensor, stride_w: tl.tensor, column_count: tl.tensor, radius_w: tl.tensor,
    span_size: tl.tensor, span_count: tl.tensor,
) -> None:  # fmt: skip
    """Sweeps one of an image's runs of `span_size` patches until a sweep decides nothing."""
    program = tl.program_id(0).to(tl.int64)
    origin = program // span_count * layer_count * row_count * column_count
    begin = program % span_count * span_size
    end = tl.minimum(begin + span_size, tl.cast(layer_count, tl.int64) * row_count * column_count)
    axes = (depth, patch_d, stride_d), (height, patch_h, stride_h), (width, patch_w, stride_w)
    has_progressed = tl.full((), 1, tl.int32)
    while has_progressed != 0:
        has_progressed = tl.zeros((), tl.int32)
        for first in range(begin, end, BLOCK):
            patch = first + tl.arange(0, BLOCK).to(tl.int64)
            is_undecided = _load_state(validity_ptr + origin + patch, patch < end) == UNDECIDED
            if tl.max(is_undecided.to(tl.int32)) != 0:
                layer, row = patch // column_count // row_count, patch // column_count % row_count
                column = patch % column_count
                score = tl.load(scores_ptr + origin + patch, is_undecided, 0)
                volume = _compute_shared_volume((layer, row, column), (layer, row, column), axes)
                max_state = tl.zeros((BLOCK,), tl.int32)  # among the harder neighbors
                for step in range((2 * radius_d + 1) * (2 * radius_h + 1) * (2 * radius_w + 1)):
                    k = layer + step // (2 * radius_w + 1) // (2 * radius_h + 1) - radius_d
                    i = row + step // (2 * radius_w + 1) % (2 * radius_h + 1) - radius_h
                    j = column + step % (2 * radius_w + 1) - radius_w
                    intersection = _compute_shared_volume((layer, row, column), (k, i, j), axes)
                    union = volume + _compute_shared_volume((k, i, j), (k, i, j), axes) - intersection
                    overlaps = intersection.to(tl.float64) / tl.maximum(union, 1).to(tl.float64) > iou
                    overlaps &= is_undecided & (i >= 0) & (i < row_count) & (j >= 0) & (j < column_count)
                    overlaps &= (k >= 0) & (k < layer_count)
                    other = (k * row_count + i) * column_count + j
                    other_score = tl.load(scores_ptr + origin + other, overlaps, 0)
                    state = _load_state(validity_ptr + origin + other, overlaps)
                    is_harder = (other_score > score) | (other_score != other_score)
                    is_harder |= (other_score == score) & (other < patch)
                    max_state = tl.maximum(max_state, tl.where(is_harder & (score == score), state, SUPPRESSED))
                is_decided = is_undecided & (max_state != UNDECIDED)
                tl.store(validity_ptr + origin + patch, tl.where(max_state == SURVIVES, 0.0, -1.0), is_decided)
                has_progressed += tl.max(is_decided.to(tl.int32))
            tl.debug_barrier()  # the next block and the next sweep see these decisions


def plan_suppression(
    builder: PlanBuilder, scores: TensorSpec, validity: TensorSpec, axes: Sequence[Axis], radii: Sequence[int],
    iou: float,
) -> None:  # fmt: skip
    depth, vertical, horizontal = axes
    arguments = {"scores": scores, "validity": validity, "iou": iou}
    arguments |= zip(("radius_d", "radius_h", "radius_w"), radii, strict=True)
    arguments |= zip(("depth", "patch_d", "stride_d", "layer_count"), depth, strict=True)
    arguments |= zip(("height", "patch_h", "stride_h", "row_count"), vertical, strict=True)
    arguments |= zip(("width", "patch_w", "stride_w", "column_count"), horizontal, strict=True)
    patch_count = depth.patch_count * vertical.patch_count * horizontal.patch_count
    for span_size in [BLOCK.value] * (PARALLEL_LAUNCH_COUNT if patch_count > BLOCK.value else 0) + [patch_count]:
        span_count = triton.cdiv(patch_count, span_size)
        spans = {"span_size": span_size, "span_count": span_count, "num_warps": WARP_COUNT}
        add_kernel(builder, suppress_overlaps_kernel, scores.shape[0] * span_count, arguments | spans)
