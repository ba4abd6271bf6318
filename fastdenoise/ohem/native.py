"""Plans the C++ kernels. The Triton launchers have the same functions, but for `plan_crops`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from fastdenoise._runtime.layouts import get_memory_order, merge_axes
from fastdenoise._runtime.plan import PlanBuilder
from fastdenoise._runtime.specs import TensorSpec, Values
from fastdenoise.ohem import constants as types
from fastdenoise.ohem.checks import raise_for_bad_label

# Logits whose rows of pixels are shorter than this are faster to copy than to read in place.
_MIN_PLANAR_ROW_LENGTH, _MIN_INTERLEAVED_ROW_LENGTH = 64, 16


def insert_depth_axis(spec: TensorSpec) -> TensorSpec:
    """Before the last two axes, with size 1."""
    shape, strides = (*spec.shape[:-2], 1, *spec.shape[-2:]), (*spec.strides[:-2], 0, *spec.strides[-2:])
    return dataclasses.replace(spec, shape=shape, strides=strides)


def _describe_strided(spec: TensorSpec | None, rank: int) -> dict[str, Any]:
    if spec is None:
        return {"data": None, "dtype": torch.bool, "strides": (0,) * rank}
    return {"data": spec, "dtype": spec.dtype, "strides": spec.strides}


def _describe_patch_problem(problem: types.PatchProblem) -> dict[str, Any]:
    image_count, channel_count, *_ = problem.input.shape
    images = {name: _describe_strided(getattr(problem, name), 5) for name in ("input", "target", "mask")}
    return problem._asdict() | images | {"image_count": image_count, "channel_count": channel_count}


def plan_patch_losses(builder: PlanBuilder, problem: types.PatchProblem, grids: types.PatchGrids) -> None:
    fields = {name: _describe_strided(grid, 4) for name, grid in grids._asdict().items()}
    builder.add_cpu_kernel("ohem", "compute_patch_losses", problem=_describe_patch_problem(problem), **fields)


def plan_patch_gradients(
    builder: PlanBuilder,
    problem: types.PatchProblem,
    upstream: types.Upstream,
    gradients: types.PatchGradients[TensorSpec],
) -> None:
    fields = {name: _describe_strided(getattr(upstream, name), 4) for name in ("grad_output", "counts", "kept")}
    builder.add_cpu_kernel(
        "ohem", "compute_patch_gradients",
        problem=_describe_patch_problem(problem), kept_count=upstream.kept_count, **fields, **gradients._asdict(),
    )  # fmt: skip


def plan_suppression(
    builder: PlanBuilder, scores: TensorSpec, validity: TensorSpec, axes: Sequence[types.Axis], radii: Sequence[int],
    iou: float,
) -> None:  # fmt: skip
    builder.add_cpu_kernel(
        "ohem", "suppress_overlaps", dtype=scores.dtype, scores=scores, validity=validity,
        image_count=scores.shape[0], axes=axes, radii=radii, iou=iou,
    )  # fmt: skip


def plan_selection(builder: PlanBuilder, problem: types.SelectionProblem) -> None:
    dtypes = {"dtype": problem.losses.dtype, "validity_dtype": (problem.validity or problem.kept).dtype}
    builder.add_cpu_kernel("ohem", "select_hardest", **dtypes, **problem._asdict())


def plan_loss_gradients(
    builder: PlanBuilder, operands: types.LossBackwardOperands[TensorSpec], grad_losses: TensorSpec
) -> None:
    builder.add_cpu_kernel(
        "ohem", "compute_loss_gradients",
        dtype=grad_losses.dtype, grad_losses=grad_losses, size=grad_losses.numel(), **operands._asdict(),
    )  # fmt: skip


def plan_region_selection(builder: PlanBuilder, problem: types.RegionProblem) -> None:
    fields = {name: value for name, value in problem._asdict().items() if name != "order"}
    builder.add_cpu_kernel("ohem", "select_regions", dtype=problem.boxes.dtype, **fields)


def _describe_logit_layout(logits: TensorSpec, is_interleaved: bool) -> dict[str, int] | None:
    """`LogitLayout` in csrc/ohem/kernels.h, or None if the logits are to be copied."""
    spatial_axes = range(2, len(logits.shape))
    if is_interleaved:
        groups, rows = [], merge_axes(logits, (0, *spatial_axes))
        is_readable, min_length = logits.stride(1) == 1 or logits.shape[1] == 1, _MIN_INTERLEAVED_ROW_LENGTH
    else:  # a row stays within one image
        groups, rows = merge_axes(logits, (0,)), merge_axes(logits, spatial_axes)
        is_readable, min_length = rows[-1][1] <= 2, _MIN_PLANAR_ROW_LENGTH
    axes = [(1, 0)] * (3 - len(groups) - len(rows)) + groups + rows
    if not is_readable or len(axes) > 3 or (len(rows) > 1 and rows[-1][0] < min_length):
        return None
    sizes, strides = zip(*axes, strict=True)
    names = "group_count", "row_count", "row_length", "group_stride", "row_stride", "pixel_stride", "class_stride"
    return dict(zip(names, (*sizes, *strides, logits.stride(1)), strict=True))


def _describe_pixel_problem(builder: PlanBuilder, problem: types.PixelProblem) -> dict[str, Any]:
    logits, is_interleaved = problem.logits, problem.pixel_count == 1
    if _describe_logit_layout(logits, is_interleaved) is None:
        logits = builder.make_dense(logits, get_memory_order(logits))
    return problem._asdict() | {"logits": logits, "layout": _describe_logit_layout(logits, is_interleaved)}


def plan_pixel_losses(builder: PlanBuilder, problem: types.PixelProblem, ignore_index: int, losses: TensorSpec) -> None:
    kernel = builder.bind_cpu_kernel(
        "ohem", "compute_pixel_losses",
        problem=_describe_pixel_problem(builder, problem), ignore_index=ignore_index, losses=losses,
    )  # fmt: skip

    def compute_losses(values: Values) -> None:
        if not kernel(values):
            raise_for_bad_label(problem.labels.resolve(values), problem.class_count, ignore_index)

    builder.add_step(compute_losses)


def plan_pixel_gradients(
    builder: PlanBuilder, problem: types.PixelProblem,
    grad_output: TensorSpec, kept: TensorSpec, kept_count: TensorSpec, grad_logits: TensorSpec,
) -> None:  # fmt: skip
    builder.add_cpu_kernel(
        "ohem", "compute_pixel_gradients", problem=_describe_pixel_problem(builder, problem),
        grad_output=grad_output, kept=kept, kept_count=kept_count, grad_logits=grad_logits,
    )  # fmt: skip


def plan_crops(
    builder: PlanBuilder,
    operands: types.CropOperands[TensorSpec],
    results: types.CropResults[TensorSpec],
    settings: types.CropSettings,
) -> None:
    def describe_operand(images: TensorSpec | None, crops: TensorSpec) -> dict[str, Any]:
        if len(crops.shape) == 4:
            images, crops = images and insert_depth_axis(images), insert_depth_axis(crops)
        return {
            "images": images,
            "crops": crops,
            "item_size": crops.dtype.itemsize,
            "channel_count": crops.shape[1],
            "image_strides": images.strides if images else (0,) * 5,
            "crop_strides": crops.strides,
        }

    shape = operands.target.shape
    builder.add_cpu_kernel(
        "ohem",
        "extract_crops",
        source=describe_operand(operands.source, results.source),
        target=describe_operand(operands.target, results.target),
        mask=describe_operand(operands.mask and operands.mask.expand(shape), results.mask),
        image_count=shape[0],
        crop_count=settings.crop_count,
        axes=settings.get_axes(shape),
        spatial_rank=len(shape) - 2,
        kept=builder.make_dense(operands.kept),
        origins=results.origins,
    )
