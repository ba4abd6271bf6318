"""Chooses the tiles and grids of the patch kernels."""

import math
from typing import Any, NamedTuple

from triton import cdiv, next_power_of_2

from fastdenoise._runtime.layouts import compute_dense_strides
from fastdenoise._runtime.plan import PlanBuilder
from fastdenoise._runtime.specs import TensorSpec
from fastdenoise.ohem.constants import Axis, PatchGradients, PatchGrids, PatchProblem, Upstream

from ..common import VECTOR_BYTES, add_kernel, get_index_type, limit_registers, round_down_to_power_of_2
from .patch import (
    BY_ELEMENT,
    BY_VECTOR,
    BY_VECTOR_WITH_TAIL,
    average_patches_kernel,
    patch_gradients_kernel,
    sum_cells_kernel,
)

TILE_VECTORS = 512  # four for each thread
WIDE_LANES, NARROW_LANES = 128, 32
PATCHES_PER_PROGRAM = 128
# With fewer programs than this, the lines of a cell are divided into parts. It is a few for each multiprocessor.
TARGET_PROGRAM_COUNT = 512
# Dividing the forward pass costs a second launch, which only this many consecutive steps make up for.
MIN_STEPS_TO_DIVIDE = 16
MAX_PART_COUNT = 64


class _Cells(NamedTuple):
    per_stride: int
    per_patch: int
    total: int
    min_size: int
    max_size: int


def _describe_cells(axis: Axis) -> _Cells:
    rest = axis.patch_size % axis.stride
    sizes = (rest, axis.stride - rest) if rest else (axis.stride,)
    per_patch = axis.patch_size // axis.stride * len(sizes) + len(sizes) - 1
    return _Cells(len(sizes), per_patch, (axis.patch_count - 1) * len(sizes) + per_patch, min(sizes), max(sizes))


def _select_access(spec: TensorSpec, is_channels_last: bool, vector_size: int) -> int:
    dense_strides = compute_dense_strides(spec.shape, (0, 2, 3, 4, 1) if is_channels_last else None)
    line_axes = (1, 4) if is_channels_last else (4,)
    for axis, (size, stride, dense_stride) in enumerate(zip(spec.shape, spec.strides, dense_strides, strict=True)):
        if size > 1 and (stride != dense_stride if axis in line_axes else (stride - dense_stride) % vector_size):
            return BY_ELEMENT.value
    return BY_VECTOR_WITH_TAIL.value if spec.get_extent() % vector_size else BY_VECTOR.value


def _describe_strides(name: str, spec: TensorSpec | None, axes: str) -> dict[str, int]:
    return {f"{name}_{axis}": spec.strides[index] if spec else 0 for index, axis in enumerate(axes)}


def _describe_problem(problem: PatchProblem, *grids: TensorSpec | None) -> dict[str, Any]:
    _, channel_count, *_ = problem.input.shape
    inner = channel_count if problem.is_channels_last else 1
    vertical, horizontal = problem.vertical, problem.horizontal
    lengths = horizontal.size * inner, horizontal.patch_size * inner, horizontal.stride * inner
    max_size = VECTOR_BYTES // min(problem.input.dtype.itemsize, problem.target.dtype.itemsize)
    aligned_size = math.gcd(*lengths, max_size)
    unaligned_size = min(max_size, round_down_to_power_of_2(_describe_cells(horizontal).min_size * inner))
    # Vectors of half the size cost less than masks and selections do.
    is_unaligned = unaligned_size > 2 * aligned_size
    vector_size = unaligned_size if is_unaligned else aligned_size

    images = {"input": problem.input, "target": problem.target, "mask": problem.mask}
    accesses = tuple(spec and _select_access(spec, problem.is_channels_last, vector_size) for spec in images.values())
    arguments = problem._asdict()
    for name, spec in images.items():
        arguments |= _describe_strides(name, spec, "ncdhw") | {f"{name}_extent": spec.get_extent() if spec else 0}
    arguments |= zip(("width", "patch_w", "stride_w"), lengths, strict=True)
    arguments |= zip(("height", "patch_h", "stride_h", "row_count"), vertical, strict=True)
    arguments |= zip(("depth", "patch_d", "stride_d", "layer_count"), problem.depth, strict=True)
    extents = [spec.get_extent() for spec in (*images.values(), *grids) if spec]
    # The cells of the last tile may lie past the end of a line.
    max_column = (_describe_cells(horizontal).total + WIDE_LANES) * horizontal.stride * inner
    return arguments | {
        "column_count": horizontal.patch_count,
        "plane_count": channel_count // inner,
        "cell_layer_count": _describe_cells(problem.depth).total,
        "HAS_DEPTH": problem.depth.size > 1,
        "WEIGHTED": problem.mask is not None and problem.mask.dtype.is_floating_point,
        "cell_row_count": _describe_cells(vertical).total,
        "ACCESSES": accesses,
        "INNER": inner if BY_ELEMENT.value in accesses else 1,
        "VECTOR": vector_size,
        "UNALIGNED": is_unaligned,
        "INDEX": get_index_type(max(problem.input.numel(), max_column, *extents)),
        "LOSS": problem.loss,
    }


def _select_tile(problem: PatchProblem, line_vectors: int) -> tuple[int, int]:
    """ROWS and LANES: wide tiles for long lines and for low cells."""
    is_low = _describe_cells(problem.vertical).max_size < TILE_VECTORS // NARROW_LANES
    lane_count = WIDE_LANES if line_vectors > WIDE_LANES // 2 or is_low else NARROW_LANES
    tile_vectors = TILE_VECTORS // 2 if problem.input.dtype.itemsize != problem.target.dtype.itemsize else TILE_VECTORS
    return tile_vectors // lane_count, lane_count


def _count_parts(program_count: int, step_count: int) -> int:
    return min(cdiv(TARGET_PROGRAM_COUNT, program_count), step_count)


def plan_patch_losses(builder: PlanBuilder, problem: PatchProblem, grids: PatchGrids) -> None:
    arguments = _describe_problem(problem, *grids) | grids._asdict()
    arguments |= _describe_strides("grid", grids.losses, "ndhw") | _describe_strides(
        "offset", grids.score_offset, "ndhw"
    )
    image_count, channel_count, *_ = problem.input.shape
    depth, vertical, horizontal = map(_describe_cells, (problem.depth, problem.vertical, problem.horizontal))
    max_lead = arguments["VECTOR"] - 1 if arguments["UNALIGNED"] else 0
    cell_vectors = cdiv(horizontal.max_size * channel_count // arguments["plane_count"] + max_lead, arguments["VECTOR"])
    rows, lanes = _select_tile(problem, horizontal.total * next_power_of_2(cell_vectors))
    run = min(next_power_of_2(cell_vectors), lanes)
    tile_count, run_count = cdiv(horizontal.total, lanes // run), cdiv(cell_vectors, run)
    step_count = cdiv(vertical.max_size, rows) * arguments["plane_count"] * depth.max_size * run_count
    program_count = image_count * depth.total * vertical.total * tile_count
    part_count = min(_count_parts(program_count, step_count), MAX_PART_COUNT) if step_count > MIN_STEPS_TO_DIVIDE else 1
    has_whole_patches = part_count * depth.per_patch * vertical.per_patch * horizontal.per_patch == 1
    for name in "cell_sums", "cell_counts":
        shape = image_count, depth.total, vertical.total, part_count, horizontal.total
        arguments[name] = None if has_whole_patches else builder.add_temporary(shape, grids.losses.dtype)
    arguments |= {"cell_column_count": horizontal.total, "part_count": part_count, "tile_count": tile_count}
    arguments |= {"run_count": run_count, "ROWS": rows, "LANES": lanes, "RUN": run}
    add_kernel(builder, sum_cells_kernel, program_count * part_count, arguments)
    if has_whole_patches:
        return
    arguments |= {
        "patch_count": grids.losses.numel(),
        "layers_per_stride": depth.per_stride,
        "layers_per_patch": depth.per_patch,
        "band_count": vertical.total * part_count,
        "bands_per_stride": vertical.per_stride * part_count,
        "bands_per_patch": vertical.per_patch * part_count,
        "cells_per_stride": horizontal.per_stride,
        "cells_per_patch": horizontal.per_patch,
        "BLOCK": PATCHES_PER_PROGRAM,
    }
    add_kernel(builder, average_patches_kernel, cdiv(grids.losses.numel(), PATCHES_PER_PROGRAM), arguments)


def plan_patch_gradients(
    builder: PlanBuilder, problem: PatchProblem, upstream: Upstream, gradients: PatchGradients[TensorSpec]
) -> None:
    arguments = _describe_problem(problem, *upstream) | upstream._asdict() | gradients._asdict()
    for name in "grad_output", "counts", "kept":
        arguments |= _describe_strides(name, arguments[name], "ndhw")
    max_lead = arguments["VECTOR"] - 1 if arguments["UNALIGNED"] else 0
    line_vectors = cdiv(arguments["width"] + max_lead, arguments["VECTOR"])
    rows, lanes = _select_tile(problem, line_vectors)
    tile_count = cdiv(line_vectors, lanes)
    program_count = problem.input.shape[0] * arguments["cell_layer_count"] * arguments["cell_row_count"] * tile_count
    step_count = cdiv(_describe_cells(problem.vertical).max_size, rows) * arguments["plane_count"]
    step_count *= _describe_cells(problem.depth).max_size
    part_count = _count_parts(program_count, step_count)
    arguments |= {"part_count": part_count, "tile_count": tile_count, "ROWS": rows, "LANES": lanes}
    arguments["max_overlap"] = cdiv(problem.horizontal.patch_size, problem.horizontal.stride)
    if arguments["INDEX"].primitive_bitwidth == 64:
        arguments |= limit_registers(255)
    add_kernel(builder, patch_gradients_kernel, program_count * part_count, arguments)
